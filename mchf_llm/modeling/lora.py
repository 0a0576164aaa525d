"""Faster forward passes for linear and LoRA layers. No weight of the model is modified."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from mchf_llm.modeling.onednn import can_use_onednn, compute_linear
from mchf_llm.modeling.patching import Forward, replace_classes, replace_forwards
from mchf_llm.modeling.torch_internals import compute_onednn_linear, reorder_onednn_weight

MAX_MERGED_BYTES = 2 * 2**30


class _LowRankUpdate(NamedTuple):
    """The weight update `lora_b @ lora_a`. The adapter's scale is included in `lora_b`."""

    lora_a: Tensor
    lora_b: Tensor


class LinearLayers:
    """The standard linear and LoRA layers of `model`. Any other class, such as a quantized layer, is skipped."""

    def __init__(self, model: nn.Module) -> None:
        self.lora_layers: list[Any] = [layer for layer in model.modules() if _is_standard_lora(layer)]
        self.linear_layers: list[Any] = [layer for layer in model.modules() if _is_unmodified(layer, nn.Linear)]

    @contextmanager
    def patch_forwards(self) -> Iterator[None]:
        """Patch the layers for passes without dropout, with or without gradients."""
        onednn_layers = [layer for layer in self.linear_layers if can_use_onednn(layer.weight)]
        with (
            replace_forwards({layer: partial(_run_linear, layer) for layer in onednn_layers}),
            replace_classes(self.lora_layers, _FastLoraLinear),
        ):
            yield

    @contextmanager
    def patch_for_decoding(self, dtype: torch.dtype) -> Iterator[None]:
        """Patch the layers for many small passes without gradients, on copies of the current adapter's weights.

        oneDNN gets merged weights. In half precision a merge would round small updates away, so there the two
        factors stay apart, and are only cast once.
        """
        merged_layers = {layer: layer for layer in self.linear_layers if can_use_onednn(layer.weight)}
        for layer in self.lora_layers:
            if merged_layers.pop(layer.base_layer, None) is not None:
                merged_layers[layer] = layer.base_layer
        if sum(base.weight.nbytes for base in merged_layers.values()) > MAX_MERGED_BYTES:
            merged_layers = {}
        with torch.no_grad():
            forwards = {layer: _build_merged_forward(layer, base) for layer, base in merged_layers.items()}
            for layer in self.lora_layers if dtype.itemsize < 4 else []:
                layer.cast_update = _get_update(layer, dtype)
        try:
            with self.patch_forwards(), replace_forwards(forwards):
                yield
        finally:
            for layer in self.lora_layers:
                vars(layer).pop("cast_update", None)


class _FastLoraLinear(lora.Linear):
    cast_update: _LowRankUpdate | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        device_type = inputs.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else inputs.dtype
        return _run_updated_linear(self.base_layer, self.cast_update or _get_update(self, dtype), inputs)


def _is_unmodified(layer: nn.Module, layer_class: type) -> bool:
    return type(layer) is layer_class and "forward" not in vars(layer)


def _is_standard_lora(layer: Any) -> bool:
    if not (_is_unmodified(layer, lora.Linear) and _is_unmodified(layer.base_layer, nn.Linear)):
        return False
    return not (layer.lora_variant or layer.merged or any(layer.lora_bias.values())) and len(layer.scaling) == 1


def _get_update(layer: Any, dtype: torch.dtype) -> _LowRankUpdate | None:
    """Return None if `layer` has no enabled adapter."""
    if not isinstance(layer, lora.Linear) or layer.disable_adapters:
        return None
    [(name, scale)] = layer.scaling.items()
    if name not in layer.active_adapters:
        return None
    return _LowRankUpdate(layer.lora_A[name].weight.to(dtype), (layer.lora_B[name].weight * scale).to(dtype))


def _run_linear(layer: Any, inputs: Tensor) -> Tensor:
    return compute_linear(inputs, layer.weight, layer.bias)


def _run_updated_linear(base: Any, update: _LowRankUpdate | None, inputs: Tensor) -> Tensor:
    """Write the outputs once and accumulate into them once. PEFT's forward pass traverses them three times."""
    if update is None:
        return _run_linear(base, inputs)
    rows = inputs.reshape(-1, inputs.shape[-1]).to(update.lora_a.dtype)
    low_rank = rows @ update.lora_a.T
    if rows.dtype.itemsize < 4:
        is_compiled = torch.compiler.is_compiling()
        accumulate = _accumulate_base_opaque if is_compiled else _accumulate_base
        outputs = accumulate(low_rank, update.lora_b, rows, base.weight, base.bias)
    else:
        outputs = _run_linear(base, rows).addmm_(low_rank, update.lora_b.T)
    return outputs.view(*inputs.shape[:-1], -1)


def _accumulate_base(low_rank: Tensor, lora_b: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Add the base product to the update. In the other order, half precision would round a small update away."""
    outputs = nn.functional.linear(low_rank, lora_b, None if bias is None else bias.to(rows.dtype))
    return outputs.addmm_(rows, weight.to(rows.dtype).T)


# Traced, the in-place product would become a copy, or two separately rounded products. `weight` and `bias` are frozen.
_accumulate_base_opaque = torch.library.custom_op("mchf::accumulate_base", _accumulate_base, mutates_args=())
_accumulate_base_opaque.register_fake(lambda low_rank, lora_b, *_: low_rank.new_empty(low_rank.shape[0], len(lora_b)))


def _save_factors(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[1], inputs[3])


def _backward_factors(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    low_rank, lora_b, weight = ctx.saved_tensors
    return gradient @ lora_b, gradient.T @ low_rank, gradient @ weight.to(gradient.dtype), None, None


_accumulate_base_opaque.register_autograd(_backward_factors, setup_context=_save_factors)


def _build_merged_forward(layer: nn.Module, base: Any) -> Forward:
    update = _get_update(layer, base.weight.dtype)
    weight = base.weight if update is None else base.weight.addmm(update.lora_b, update.lora_a)
    return partial(compute_onednn_linear, weight=reorder_onednn_weight(weight), bias=base.bias)
