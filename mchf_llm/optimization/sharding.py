"""FSDP2 for a policy's frozen layers, which hold nearly all of its memory.

A sharded layer's forward pass needs a matching one on all other processes. The local samplers cannot keep processes in
lockstep, so with them the layers are sharded only during optimization. With vLLM they stay sharded. The adapter, the
embeddings and the output layer are never sharded.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed
from torch import nn

from mchf_llm.errors import InputError
from mchf_llm.modeling.patching import find_transformer_layers


def apply_fsdp(backbone: nn.Module, device: torch.device) -> None:
    """Shard the frozen layers, moving one at a time to `device`. A later call makes each pass reshard them again."""
    from torch.distributed.fsdp import FSDPModule, fully_shard

    layers = find_transformer_layers(backbone)
    if not layers:
        raise InputError(f"cannot find the layers of a {type(backbone).__name__} to shard; launch without FSDP")
    if isinstance(backbone, FSDPModule):
        # This also clears the recorded order of this process's earlier passes, which FSDP would use to prefetch.
        backbone.reset_iter_state()
    else:
        mesh = torch.distributed.init_device_mesh(device.type, (torch.distributed.get_world_size(),))
        frozen_weights = {weight for layer in layers for weight in layer.parameters() if not weight.requires_grad}
        unsharded_weights = set(backbone.parameters()) - frozen_weights
        for module in (*layers, backbone):
            fully_shard(module, mesh=mesh, ignored_params=unsharded_weights)
    assert isinstance(backbone, FSDPModule)
    backbone.set_reshard_after_forward(True)


@contextmanager
def shard_frozen_layers(backbone: Any, device: torch.device, unshard_on_exit: bool) -> Iterator[None]:
    """Inside the block, every process must run the same sequence of forward and backward passes."""
    apply_fsdp(backbone, device)
    yield
    if unshard_on_exit:
        backbone.set_reshard_after_forward(False)
        layers: list[Any] = find_transformer_layers(backbone)
        for layer in layers:
            layer.unshard()
