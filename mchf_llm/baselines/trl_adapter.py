"""Preparing the config and the policy for one of TRL's trainers, through public APIs only."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from inspect import signature
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig, TrainingArguments

from mchf_llm.baselines.transformers_internals import copy_device_config
from mchf_llm.modeling.patching import checkpoint_activations, override_attributes, replace_forwards
from mchf_llm.policy.policy import Policy
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.step import Step

# The run logs, evaluates and publishes for all of its steps, and `patch_for_trl` applies activation checkpointing.
TRAINER_OVERRIDES: dict[str, Any] = {
    "report_to": [],
    "push_to_hub": False,
    "load_best_model_at_end": False,
    "metric_for_best_model": None,
    "activation_checkpointing": False,
    "gradient_checkpointing": False,
}


def build_trl_config(config_class: type[TrainingArguments], args: MCHFConfig, step: Step, **overrides: Any) -> Any:
    inherited = {field.name: getattr(args, field.name) for field in fields(TrainingArguments) if field.init}
    step_values = {
        "beta": step.beta,
        "seed": step.derive_seed(args),
        "accelerator_config": {**args.accelerator_config.to_dict(), "use_configured_state": True},
    }
    config = config_class(**inherited | TRAINER_OVERRIDES | step_values | overrides)
    copy_device_config(args, config)
    return config


def compute_micro_batch_sizes(
    policy: Policy, args: MCHFConfig, rows_per_prompt: int, tokens_per_prompt: int
) -> dict[str, int]:
    """Return TRL's batch size and accumulation steps for the same update in micro-batches of `tokens_per_pass`."""
    batch_size = args.per_device_train_batch_size
    divisors = (size for size in range(1, batch_size + 1) if batch_size % size == 0)
    size = max((size for size in divisors if size * tokens_per_prompt <= policy.scorer.tokens_per_pass), default=1)
    return {
        "per_device_train_batch_size": size * rows_per_prompt,
        "gradient_accumulation_steps": args.gradient_accumulation_steps * batch_size // size,
    }


def _add_position_ids(backbone: nn.Module, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """TRL scores left-padded prompts without `position_ids`, which is wrong with absolute position embeddings."""
    mask = inputs.get("attention_mask")
    # A multimodal model may pass its decoder one prepared mask for each layer type.
    is_scoring = isinstance(mask, Tensor) and inputs.get("position_ids") is None and not inputs.get("use_cache")
    if is_scoring and "position_ids" in signature(backbone.forward).parameters:
        inputs = {**inputs, "position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}
    return args, inputs


@contextmanager
def patch_for_trl(policy: Policy, args: MCHFConfig) -> Iterator[None]:
    """Make TRL see the policy's distribution: no dropout, and none of the checkpoint's sampling parameters.

    TRL also gets the fast linear layers, so that timings compare methods and not matmul libraries. On exit, everything
    but the adapter's weights is restored.
    """
    model = policy.network.model
    generation_config, pad_id = model.generation_config, policy.network.config.pad_token_id
    stop_ids = sorted(policy.stop_ids)
    model.generation_config = GenerationConfig(bos_token_id=policy.tokenizer.bos_token_id, eos_token_id=stop_ids)
    attributes: dict[str, Any] = {"train": lambda mode=True: model}
    if model.base_model is model:
        # TRL takes the hidden states from `base_model`, and Llama 4 has no module of that name.
        attributes[model.base_model_prefix] = policy.network.backbone
    try:
        with (
            override_attributes(model, **attributes),
            policy.network.backbone.register_forward_pre_hook(_add_position_ids, with_kwargs=True),
            replace_forwards({module: module.forward for module in (policy.model, model)}),
            policy.network.linear.patch_forwards(),
            checkpoint_activations(policy.network.backbone, bool(args.activation_checkpointing)),
        ):
            yield
    finally:
        model.generation_config, policy.network.config.pad_token_id = generation_config, pad_id
        policy.model.eval()
