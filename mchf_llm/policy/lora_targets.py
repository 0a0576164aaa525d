"""Restricts a LoRA config to the layers that every text token passes through."""

import re
from dataclasses import replace

from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel

from mchf_llm.modeling.architecture import get_module_name, get_text_decoder, list_fused_experts, list_non_text_modules


def restrict_lora_targets(config: LoraConfig, model: PreTrainedModel) -> LoraConfig:
    """Return `config` without a vision tower's layers, whose adapters would get no gradient and so break DDP.

    PEFT's "all-linear" also selects routers, which may return tuples, and the fused experts of some architectures. It
    adds their update to a copy of all experts in every pass, which is slow, and rounds it away in half precision.
    """
    non_text_modules = list_non_text_modules(model)
    if config.target_modules == "all-linear" and (non_text_modules or list_fused_experts(model)):
        config = replace(config, target_modules=_list_linear_suffixes(get_text_decoder(model)))
    if not non_text_modules:
        return config
    # A text-only class has other module names. With them excluded PEFT raises there, instead of loading no weights.
    decoder_name = get_module_name(model, get_text_decoder(model))
    patterns = [rf"(?!{re.escape(decoder_name)}\.|(.*\.)?lm_head$).*"]
    patterns += [rf"{re.escape(name)}\..*" for name in non_text_modules if name.startswith(f"{decoder_name}.")]
    if isinstance(excluded := config.exclude_modules or [], str):
        patterns.append(excluded)
    else:
        patterns += [rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded)]
    # Without a task type PEFT records the model's class, which `AutoPeftModelForCausalLM` then loads.
    return replace(config, exclude_modules="|".join(patterns), task_type=None)


def _list_linear_suffixes(decoder: nn.Module) -> set[str]:
    """Return names such as `mlp.up_proj`. PEFT would apply `up_proj` alone to the fused experts too."""
    modules = dict(decoder.named_modules())
    routers = tuple(f"{name}." for name, module in modules.items() if "Router" in type(module).__name__)
    # A model that an earlier trainer received still has that trainer's LoRA layers.
    linear_names = (name for name, module in modules.items() if isinstance(module, nn.Linear) and "lora_" not in name)
    names = (name.removesuffix(".base_layer") for name in linear_names)
    return {re.split(r"\.\d+\.", name, maxsplit=1)[-1] for name in names if not f"{name}.".startswith(routers)}
