"""The sharding options that `accelerate launch` passes in environment variables."""

import os

from accelerate.utils import DeepSpeedPlugin

from mchf_llm.errors import InputError

FSDP_VARIABLE = "MCHF_USE_FSDP"


def _is_variable_true(name: str) -> bool:
    return os.environ.get(name, "").lower() == "true"


def get_launcher_sharding() -> str | None:
    """Return "deepspeed", "fsdp" or None."""
    if _is_variable_true("ACCELERATE_USE_DEEPSPEED"):
        return "deepspeed"
    is_fsdp_requested = _is_variable_true("ACCELERATE_USE_FSDP") or _is_variable_true(FSDP_VARIABLE)
    return "fsdp" if is_fsdp_requested and int(os.environ.get("WORLD_SIZE", "1")) > 1 else None


def disable_library_fsdp() -> None:
    """Move the launcher's FSDP request to a variable that accelerate and transformers do not act on."""
    if _is_variable_true("ACCELERATE_USE_FSDP"):
        os.environ |= {"ACCELERATE_USE_FSDP": "false", FSDP_VARIABLE: "true"}


def build_deepspeed_plugin() -> DeepSpeedPlugin:
    """Return the launcher's DeepSpeed config, validated and set to float32.

    In bfloat16 DeepSpeed would round the trainable weights. The models apply autocast themselves.
    """
    plugin = DeepSpeedPlugin()
    if plugin.zero_stage > 2:
        raise InputError(
            f"ZeRO stage {plugin.zero_stage} is not supported; launch with stage 2, or with FSDP2 to shard the weights"
        )
    for section, option in (("optimizer", "optim"), ("scheduler", "lr_scheduler_type")):
        if section in plugin.deepspeed_config:
            raise InputError(f"the DeepSpeed config has a section {section!r}; remove it and set {option} instead")
    plugin.deepspeed_config |= {"bf16": {"enabled": False}, "fp16": {"enabled": False}}
    return plugin
