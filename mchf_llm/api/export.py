"""Merges an adapter into its base model."""

from pathlib import Path
from typing import Any, Literal

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from mchf_llm.config.template_options import parse_template_kwargs
from mchf_llm.errors import InputError
from mchf_llm.evaluation.candidates import resolve_candidates
from mchf_llm.generation.config import build_generation_config
from mchf_llm.policy.base_model import BaseModelLoader, apply_adapter, copy_processor_files
from mchf_llm.policy.chat_template import TemplateOptions, read_template
from mchf_llm.policy.checkpoint import Checkpoint, reject_unused_options
from mchf_llm.policy.merging import merge_adapter
from mchf_llm.runs.directory import read_versioned_json, require_empty_directory
from mchf_llm.utils.atomic_io import write_into_directory

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def export(
    adapter: str | Path,
    output_dir: str | Path,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    model_revision: str | None = None,
    base_model: str | Path | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    chat_template_path: str | Path | None = None,
) -> Path:
    """Merge an adapter into its base model, and save a standard transformers model with its tokenizer.

    Args:
        adapter: A run, one of its steps, or an adapter's directory or Hub id.
        output_dir: A new or empty directory.
        dtype: The precision of the saved weights. Half precision loses part of the adapter's update to rounding.
        model_revision: The branch, tag or commit of an adapter on the Hub, such as `step-1`.
        base_model: The directory or Hub id of the adapter's base model, if it has moved.
        chat_template_kwargs: Defaults of the saved chat template's variables, in addition to the run's.
        chat_template_path: A Jinja file, or a tokenizer's directory or Hub id, whose template is saved instead.

    Returns:
        The output directory.
    """
    output_directory = Path(output_dir)
    if dtype not in DTYPES:
        raise InputError(f"dtype is {dtype!r}; it must be one of {', '.join(DTYPES)}")
    require_empty_directory(output_directory)
    [candidate] = resolve_candidates([adapter], False, model_revision, base_model)
    checkpoint = candidate.checkpoint
    if (base_checkpoint := checkpoint.base) is None:
        raise InputError(f"{adapter} is a full model, with no adapter to merge; pass a run, a step or an adapter")
    reject_unused_options([checkpoint], model_revision, base_model)
    options = TemplateOptions(read_template(chat_template_path), parse_template_kwargs(chat_template_kwargs))
    tokenizer = options.configure_tokenizer(checkpoint.load_tokenizer())
    if provenance := checkpoint.provenance:
        # The saved tokenizer has the template, and `evaluate` must not restore a variable that `options` replaced.
        kwargs = (provenance.chat_template_kwargs or {}) | (options.kwargs or {})
        provenance = provenance._replace(chat_template=None, chat_template_kwargs=kwargs or None)
        checkpoint = checkpoint._replace(provenance=provenance)
    loader = BaseModelLoader(base_checkpoint, torch.float32)
    base = loader.load_model()
    base = base.dequantize(torch.float32) if getattr(base, "is_quantized", False) else base
    model = loader.restore_non_text_modules(merge_adapter(apply_adapter(base, checkpoint))).to(DTYPES[dtype])
    model.generation_config = _load_generation_config(checkpoint, model)
    with write_into_directory(output_directory, last=CONFIG_NAME) as temporary_directory:
        model.save_pretrained(temporary_directory)
        tokenizer.save_pretrained(temporary_directory)
        copy_processor_files(base_checkpoint, model, temporary_directory)
    return output_directory


def _load_generation_config(adapter: Checkpoint, model: PreTrainedModel) -> GenerationConfig:
    """A run's config is rebuilt, because earlier releases stored `max_completion_length` as its length limit."""
    config = model.generation_config
    if adapter.find_file(GENERATION_CONFIG_NAME):
        config = GenerationConfig.from_pretrained(adapter.name, revision=adapter.revision)
    if not adapter.provenance:
        return config
    stop_ids = read_versioned_json(adapter.run.record_path)["stop_token_ids"] if adapter.run else config.eos_token_id
    context_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return build_generation_config(adapter.provenance._replace(base_model_digest=None), stop_ids or [], context_length)
