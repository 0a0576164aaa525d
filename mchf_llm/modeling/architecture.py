"""The parts of a language model: its text decoder, the encoders of other modalities, and fused expert weights."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)


def get_auto_class(config: PreTrainedConfig) -> Any:
    """Return the auto class that loads every weight of the checkpoint, including a vision tower."""
    is_multimodal = "text_config" in config.sub_configs and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_multimodal and not config.is_encoder_decoder else AutoModelForCausalLM


def has_text_only_class(config: PreTrainedConfig) -> bool:
    """Return whether `AutoModelForCausalLM` loads only the text decoder of this checkpoint, under other names."""
    if get_auto_class(config) is AutoModelForCausalLM or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].config_class is not type(config)


def build_meta_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Return the checkpoint's modules on the meta device, which allocates no weights."""
    with torch.device("meta"):
        return get_auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=False)


def get_text_decoder(model: PreTrainedModel) -> nn.Module:
    """Return the module that maps token ids to the last hidden states, without the output layer or a vision tower."""
    config_class, head = type(model.config.get_text_config()), model.get_output_embeddings()
    # `base_model` is the entire model in Llama 4, and `get_decoder()` is the output layer in some BERT variants.
    candidates = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    decoders = (module for module in candidates if type(module.config) is config_class and head not in module.modules())
    return next(decoders, model.base_model)


def get_module_name(model: nn.Module, submodule: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is submodule)


def list_non_text_modules(model: PreTrainedModel) -> list[str]:
    """Return the names of the outermost modules that text never reaches, such as a vision tower and its projector."""
    text_config = model.config.get_text_config()
    if text_config is model.config:
        return []
    decoder_name, head = get_module_name(model, get_text_decoder(model)), model.get_output_embeddings()
    # Llama 3.2 Vision skips these decoder layers if there is no image.
    names = [f"{decoder_name}.layers.{index}" for index in getattr(text_config, "cross_attention_layers", None) or []]
    path = decoder_name.split(".")
    for depth, component in enumerate(path):
        for name, child in model.get_submodule(".".join(path[:depth])).named_children():
            if name != component and head not in child.modules():
                names.append(".".join([*path[:depth], name]))
    return names


def is_experts_module(module: nn.Module) -> bool:
    return "Experts" in type(module).__name__


def list_fused_experts(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the module and the name of each parameter that stacks the weight matrices of a layer's experts."""
    experts = filter(is_experts_module, model.modules())
    return [(module, name) for module in experts for name, w in module.named_parameters(recurse=False) if w.ndim == 3]
