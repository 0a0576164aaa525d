"""`torch.compile` for the output head and one decoder layer, reused by all layers and all batch shapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from mchf_llm.modeling.attention import Attend
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.patching import find_transformer_layers, override_attributes, replace_forwards
from mchf_llm.modeling.torch_internals import configure_compiler

# Decoding, scoring and training, with the adapter on or off, for each layer type.
MAX_GRAPH_COUNT = 32


def _run_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


class CompiledLayers:
    """The decoder layers of `network`, which must run with `use_custom_attention`, and its head's softmax."""

    def __init__(self, network: Network, backend: str = "inductor") -> None:
        self.layers, self.head = find_transformer_layers(network.backbone), network.head
        self._run_compiled = torch.compile(_run_layer, fullgraph=True, dynamic=True, backend=backend)
        self._update_softmax = torch.compile(self.head.update_softmax, fullgraph=True, dynamic=True, backend=backend)

    @contextmanager
    def patch(self) -> Iterator[None]:
        forwards = {layer: partial(self._forward_layer, index) for index, layer in enumerate(self.layers)}
        with (
            configure_compiler(MAX_GRAPH_COUNT),
            replace_forwards(forwards),
            override_attributes(self.head, update_softmax=self._update_softmax),
        ):
            yield

    def _forward_layer(self, index: int, hidden: torch.Tensor, *args: Any, attend: list[Attend], **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not hidden.requires_grad:
            # Otherwise the first layer, whose input has no gradient, would need a graph of its own.
            hidden = hidden.detach().requires_grad_()
        return self._run_compiled(self.layers[index], hidden, *args, attend=attend[index], **kwargs)
