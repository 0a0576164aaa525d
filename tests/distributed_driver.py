"""What each process of `test_distributed.py` runs: commands, with checks of the weights that it holds."""

import gc
import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

from mchf_llm.api import policy_setup
from mchf_llm.cli.main import main
from mchf_llm.optimization.sharding import apply_fsdp
from mchf_llm.training import kl_control
from mchf_llm.training.distiller import DistillationObjective
from tests.generation.fake_vllm import install_fake_vllm


def shrink_kl_measurements(monkeypatch):
    monkeypatch.setattr(kl_control, "PILOT_PROMPT_COUNT", 1)
    monkeypatch.setattr(kl_control, "MEASUREMENT_SAMPLE_RANGE", (3, 3))


def list_frozen_weights(backbone):
    return [weight for name, weight in backbone.layers.named_parameters() if "lora_" not in name]


def assert_weights_are_file_backed(weights):
    """Pages that map a checkpoint belong to the page cache, and are read only when they are accessed."""
    if sys.platform != "linux":
        return
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(".safetensors")]
    ranges = [range(*(int(address, 16) for address in line.split()[0].split("-"))) for line in lines]
    assert all(any(weight.data_ptr() in addresses for addresses in ranges) for weight in weights)


def shard_and_monitor(held_fractions, backbone, device):
    """Record the fraction of the frozen layers' bytes in this process's memory, at each layer of every pass."""
    total_bytes = sum(weight.nbytes for weight in list_frozen_weights(backbone))
    assert_weights_are_file_backed(list_frozen_weights(backbone))
    apply_fsdp(backbone, device)
    # FSDP2 frees a gathered weight by resizing its storage, so every weight that was ever visible is kept here.
    weights = {}

    def record_fraction(*_):
        weights.update({id(weight): weight for weight in list_frozen_weights(backbone)})
        tensors = [weight.to_local() if type(weight) is DTensor else weight for weight in weights.values()]
        held_fractions.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors) / total_bytes)

    def monitor_layer(layer, inputs, outputs):
        record_fraction()
        if outputs.requires_grad:
            outputs.register_hook(record_fraction)

    record_fraction()
    for layer in backbone.layers:
        layer.mlp.register_forward_hook(monitor_layer)


def run_commands(commands, config, monkeypatch):
    sharded_flags, held_fractions, accumulate_gradients = set(), [], DistillationObjective.accumulate_gradients

    def record_sharding(objective, *args):
        sharded_flags.add(type(objective.scorer.network.backbone.layers[0].input_layernorm.weight) is DTensor)
        return accumulate_gradients(objective, *args)

    monkeypatch.setattr(DistillationObjective, "accumulate_gradients", record_sharding)
    monkeypatch.setattr(policy_setup, "apply_fsdp", partial(shard_and_monitor, held_fractions))
    if config == "fsdp2":
        install_fake_vllm(monkeypatch)
        shrink_kl_measurements(monkeypatch)
    gc.freeze()
    for command in commands:
        held_fractions.clear()
        assert main(command) == 0
        assert torch.distributed.get_world_size() == 2
        if "--use_vllm" in command:
            # Half of each layer, and at most two complete layers of six.
            assert held_fractions[0] == 0.5
            assert 0.5 < max(held_fractions) < 0.84
    assert sharded_flags == {config == "fsdp2"}, "layers must be sharded if and only if FSDP2 is requested"


if __name__ == "__main__":
    run_commands(json.loads(sys.argv[1]), sys.argv[2], pytest.MonkeyPatch())
