"""Resolves a command's model, and loads the inputs that `sample` and `diagnose` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mchf_llm.config.base import SamplerConfig
from mchf_llm.data.records import Prompt
from mchf_llm.evaluation.config import InferenceConfig
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.policy.checkpoint import Checkpoint, reject_unused_options, resolve_checkpoint
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt, encode_and_filter_prompts
from mchf_llm.policy.reference import ReferenceModel
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.registry import JudgeSource, load_preference_model
from mchf_llm.runs.provenance import get_recorded_revisions

ModelSource: TypeAlias = str | Path | PreTrainedModel | PeftModel


def resolve_model(
    model: ModelSource | Checkpoint, args: SamplerConfig, record: Mapping[str, Any] | None = None
) -> Checkpoint | PreTrainedModel | PeftModel:
    """Apply `args.model_revision` and `args.base_model` to a model's name. Return a loaded model unchanged.

    `record` is that of a job that resumes, whose commits are loaded again.
    """
    if isinstance(model, str | Path):
        recorded_revisions = get_recorded_revisions(record or {}, args.model_revision)
        model = resolve_checkpoint(model, args.model_revision, args.base_model, recorded_revisions)
    reject_unused_options([model] if isinstance(model, Checkpoint) else [], args.model_revision, args.base_model)
    return model


def load_inference_inputs(
    model: ModelSource,
    preference_model: JudgeSource,
    prompts: list[Prompt],
    args: InferenceConfig,
    tokenizer: PreTrainedTokenizerBase | None,
) -> tuple[Policy, PreferenceModel, list[EncodedPrompt]]:
    """Return the policy, the judge, and the encoded prompts that are within `max_prompt_length`."""
    template_options = TemplateOptions.from_config(args)
    judge = load_preference_model(preference_model, args.device, args.dtype)
    prompts = judge.column_request.select_columns(prompts)
    reference = ReferenceModel(resolve_model(model, args), args.dtype, tokenizer)
    provenance = reference.checkpoint.provenance if reference.checkpoint else None
    template_date = args.template_date or (provenance.template_date if provenance else None)
    reference.configure_chat_template(template_options, template_date)
    policy = Policy.from_config(reference.model.to(args.device), reference.tokenizer, args)
    return policy, judge, encode_and_filter_prompts(policy, prompts, args.max_prompt_length, "given")
