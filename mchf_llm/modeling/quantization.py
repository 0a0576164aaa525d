"""Loading a language model in NF4. transformers quantizes `nn.Linear` layers only, so fused experts are done here."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from transformers import BitsAndBytesConfig, PreTrainedModel

from mchf_llm.errors import InputError
from mchf_llm.modeling.architecture import build_meta_model, is_experts_module, list_fused_experts


def require_bitsandbytes() -> None:
    if not find_spec("bitsandbytes"):
        raise InputError("load_in_4bit needs bitsandbytes; run `pip install bitsandbytes`")


@contextmanager
def silence_bitsandbytes() -> Iterator[None]:
    """PEFT imports bitsandbytes to add any adapter, and that import logs notices about kernels for quantization.

    A quantized model has imported it before, so its notices still appear.
    """
    logger = logging.getLogger("bitsandbytes")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def build_quantization_options(dtype: torch.dtype, device: torch.device, skipped_modules: list[str]) -> dict[str, Any]:
    """Return `from_pretrained` options that quantize all linear layers but `skipped_modules` and the output layer."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        # A list replaces the default, which is the output layer.
        llm_int8_skip_modules=[*skipped_modules, "lm_head"] if skipped_modules else None,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def quantize_experts(model: nn.Module, device: torch.device) -> None:
    """Move `model` to `device`, which never holds the unquantized experts of more than one layer."""
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    for experts, name in list_fused_experts(model):
        replace_parameter_4bit(experts.to(device), name, compress_statistics=True, quant_type="nf4")
    model.to(device)


def has_quantized_experts(model: nn.Module) -> bool:
    return any(is_experts_module(module) and is_parametrized(module) for module in model.modules())


def save_model(model: PreTrainedModel, directory: Path) -> None:
    """transformers cannot load quantized experts, so a model that has them is saved with its dequantized weights."""
    if not has_quantized_experts(model):
        model.save_pretrained(directory)
        return
    config = copy.deepcopy(model.config)
    del config.quantization_config
    meta_model = build_meta_model(config)
    meta_model.generation_config = model.generation_config
    meta_model.save_pretrained(
        directory, state_dict={key: _read_dequantized_weight(model, key) for key in meta_model.state_dict()}
    )


def _read_dequantized_weight(model: nn.Module, key: str) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    # Reading a parameter of quantized experts dequantizes it.
    weight = attrgetter(key)(model)
    quant_state = getattr(weight, "quant_state", None)
    return (weight.detach() if quant_state is None else dequantize_4bit(weight.data, quant_state)).cpu()
