"""Temporary replacements for the methods of a model's modules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from mchf_llm.modeling.quantization import has_quantized_experts

Forward = Callable[..., Any]


@contextmanager
def replace_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    originals = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in originals.items():
            del vars(module)["forward"]
            if original is not None:
                vars(module)["forward"] = original


@contextmanager
def override_attributes(instance: object, **attributes: Any) -> Iterator[None]:
    """Add `attributes` to `instance` alone, which must have none of their names in its own `__dict__`."""
    vars(instance).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(instance)[name]


@contextmanager
def replace_classes(modules: Sequence[nn.Module], subclass: type[nn.Module]) -> Iterator[None]:
    """For modules that may be compiled: `torch.compile` would compile each `replace_forwards` patch again."""
    originals = [type(module) for module in modules]
    for module in modules:
        module.__class__ = subclass
    try:
        yield
    finally:
        for module, original in zip(modules, originals, strict=True):
            module.__class__ = original


def find_transformer_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpoint_activations(model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
    """Recompute each layer in the backward pass. The switch in transformers needs training mode, and so dropout.

    A layer with quantized experts is always recomputed, or autograd would keep their dequantized weights.
    """
    layers = [layer for layer in find_transformer_layers(model) if enabled or has_quantized_experts(layer)]
    return replace_forwards({layer: partial(checkpoint, layer.forward, use_reentrant=False) for layer in layers})
