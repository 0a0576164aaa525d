"""Describe a run from its config, dataset, tokenizer and model config, without loading weights or writing files."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import torch
import yaml
from peft import get_peft_model
from transformers import AutoModel, GenerationConfig, TrainingArguments
from transformers.utils import GENERATION_CONFIG_NAME

from mchf_llm.api.loading import resolve_model
from mchf_llm.cli.judge_check import check_judges
from mchf_llm.cli.memory_estimate import estimate_policy_memory, estimate_preference_memory
from mchf_llm.config.base import OptimizationConfig
from mchf_llm.data.chat import encode_prompts
from mchf_llm.data.reading import read_comparisons, read_pairs_if_any, read_prompts
from mchf_llm.data.records import extract_answer
from mchf_llm.data.sources import Source
from mchf_llm.data.splits import split_prompts
from mchf_llm.data.template_date import pin_template_date
from mchf_llm.modeling.architecture import build_meta_model
from mchf_llm.modeling.loading import is_decoder, load_config, wrap_load_errors
from mchf_llm.modeling.quantization import silence_bitsandbytes
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.policy.lora_targets import restrict_lora_targets
from mchf_llm.policy.stop_tokens import get_stop_ids, merge_adapter_stop_ids
from mchf_llm.preference.config import PreferenceConfig
from mchf_llm.preference.learned.continuation import InitialModel
from mchf_llm.preference.learned.encoding import TextEncoder
from mchf_llm.preference.learned.membership import build_membership
from mchf_llm.preference.tokenizer import load_judge_tokenizer
from mchf_llm.preference.truncation import get_context_length
from mchf_llm.report.console.text import format_table
from mchf_llm.training.config import MCHFConfig

MAX_SAMPLE_SIZE = 2000
ALWAYS_PRINTED = ("output_dir", "seed", "gradient_accumulation_steps", "activation_checkpointing", "lr_scheduler_type")


def estimate_training_run(
    inputs: dict[str, Any], args: MCHFConfig, dataset: Source, eval_dataset: Source | None
) -> Iterator[str]:
    """Yield the report, and then the judge's part of it, so that a missing judge does not hide the rest."""
    checkpoint = resolve_model(inputs["model_name_or_path"], args)
    accepts_pairs = inputs["method"] == "dpo" and getattr(args, "dpo_mode", "auto") != "iterated"
    prompts, pairs = read_pairs_if_any(dataset) if accepts_pairs else (read_prompts(dataset), [])
    eval_prompts = None if eval_dataset is None else read_prompts(eval_dataset, split="test")
    train_split, eval_split = split_prompts(prompts, eval_prompts, args.num_eval_prompts, args.seed)
    tokenizer = TemplateOptions.from_config(args).configure_tokenizer(checkpoint.load_tokenizer())
    base, tokenizer = checkpoint.base or checkpoint, pin_template_date(tokenizer, args.template_date)
    name, config = base.name, load_config(base.name, revision=base.revision)
    if base.find_file(GENERATION_CONFIG_NAME):
        generation_config = GenerationConfig.from_pretrained(name, revision=base.revision)
    else:
        generation_config = GenerationConfig.from_model_config(config)
    merge_adapter_stop_ids(generation_config, checkpoint)
    stop_ids = sorted(get_stop_ids(generation_config, tokenizer))
    stop_tokens = [f"{tokenizer.decode([token_id])!r} ({token_id})" for token_id in stop_ids]
    encoded = encode_prompts(tokenizer, prompts[:: -(-len(prompts) // MAX_SAMPLE_SIZE)])
    lengths = sorted(map(len, encoded))
    with wrap_load_errors("model", name), torch.device("meta"), silence_bitsandbytes():
        model = build_meta_model(config)
        model = get_peft_model(model, restrict_lora_targets(args.build_lora_config("CAUSAL_LM"), model))
    prompts_per_step = min(args.prompts_per_step or len(train_split), len(train_split))
    max_prompt_length = min(lengths[-1], args.max_prompt_length or lengths[-1])
    yield _format_report(
        inputs,
        args,
        f"{len(prompts):,} prompts. In a sample of {len(lengths):,}, the median length is "
        f"{lengths[len(lengths) // 2]:,} tokens and the maximum {lengths[-1]:,}. "
        f"The first prompt is rendered as\n{tokenizer.decode(encoded[0])!r}",
        f"A step has at most {prompts_per_step:,} prompts, and {len(eval_split):,} are held out.",
        f"Stop tokens: {', '.join(stop_tokens) or 'none'}",
        _format_memory(estimate_policy_memory(model, args, max_prompt_length), "the judge and the libraries"),
    )
    yield check_judges(inputs, args, train_split, eval_split, tokenizer, is_offline=bool(pairs))


def estimate_preference_run(inputs: dict[str, Any], args: PreferenceConfig, dataset: Source) -> str:
    name, pairs = inputs["model_name_or_path"], read_comparisons(dataset, voter_column=args.voter_column)
    config, tokenizer = load_config(name, revision=args.model_revision), load_judge_tokenizer(name, args.model_revision)
    if initial_model := InitialModel.find_model(name, args.model_revision, args):
        args = initial_model.inherit_options(args)
    build_membership(pairs, args, initial_model.group_weights if initial_model else None)  # This validates the groups.
    encoder = TextEncoder(tokenizer, is_decoder(config), get_context_length(config, tokenizer, args.max_length))
    encoder.configure_chat_template(TemplateOptions.from_config(args))
    sample = pairs[:: -(-len(pairs) // MAX_SAMPLE_SIZE)]
    texts = [
        encoder.encode(
            prompt, *map(str if args.include_reasoning else extract_answer, (a, b)[: 1 + args.cross_encoder])
        )
        for prompt, a, b, _ in sample
    ]
    mean_length = sum(len(text.ids) for text in texts) // len(texts)
    truncated_count = sum(text.is_truncated for text in texts)
    with wrap_load_errors("model", name), torch.device("meta"), silence_bitsandbytes():
        model = AutoModel.from_config(config, trust_remote_code=False)
        model = get_peft_model(model, args.build_lora_config()) if args.lora_r else model
    return _format_report(
        inputs,
        args,
        f"{len(pairs):,} pairs. In a sample of {len(texts):,} texts, the mean length is {mean_length:,} tokens and "
        f"{truncated_count:,} are truncated. The first text is rendered as\n{tokenizer.decode(texts[0].ids)!r}",
        _format_memory(estimate_preference_memory(model, args, mean_length), "the libraries"),
    )


def _format_report(inputs: dict[str, Any], args: OptimizationConfig, *paragraphs: str) -> str:
    """Format the config, omitting the `TrainingArguments` options that have their default values."""
    defaults, record = OptimizationConfig(args.output_dir, use_cpu=args.use_cpu).to_record(), args.to_record()
    inherited = {field.name: field.default for field in fields(TrainingArguments)}
    declared = [f.name for f in fields(args) if f.name not in inherited or f.default != inherited[f.name]]
    options = inputs | {
        name: value for name, value in record.items() if name in (*declared, *ALWAYS_PRINTED) or value != defaults[name]
    }
    config = {name: value for name, value in options.items() if value is not None and name != "dry_run"}
    hardware = f"The run would use {args.device.type}, in {args.world_size} process{'es' * (args.world_size > 1)}."
    config_text = yaml.safe_dump(config, sort_keys=False, default_flow_style=False).strip()
    return "\n\n".join([config_text, hardware, *paragraphs])


def _format_memory(breakdown: Sequence[tuple[str, float]], excluded: str) -> str:
    rows = [[f"  {name}", f"{size / 1e9:.1f} GB"] for name, size in breakdown]
    return f"Estimated memory per process, excluding {excluded}:\n{format_table(rows)}"
