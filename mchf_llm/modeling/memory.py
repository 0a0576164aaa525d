"""Default batch sizes, in tokens, from the memory that the device has left."""

from typing import Any

import torch

CPU_TOKENS_PER_PASS = 1024
CPU_CACHE_TOKENS = 8192
# Beyond the maxima a GPU is saturated, and larger batches only take memory.
GPU_TOKENS_PER_PASS_RANGE = (1024, 16_384)
GPU_CACHE_TOKENS_RANGE = (4096, 2**19)
# The remainder is for logits, optimizer state, a judge's activations and fragmentation.
MEMORY_FRACTION = 0.6


def get_head_dim(config: Any) -> int:
    """Return the first layer's head size. Those of later layers may differ, as in Gemma 4."""
    return _get_layer_head_dim(config.per_layer_config[0])


def _get_layer_head_dim(layer: Any) -> int:
    return int(getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads)


def estimate_cache_bytes(config: Any, dtype: torch.dtype) -> int:
    """Return the size of one token's keys and values in all layers."""
    key_size = sum(
        (getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads) * _get_layer_head_dim(layer)
        for layer in config.per_layer_config
    )
    return int(2 * key_size * dtype.itemsize)


def estimate_activation_bytes(config: Any, dtype: torch.dtype, activation_checkpointing: bool = False) -> int:
    """Return what training keeps of one token.

    A layer saves about four vectors of its intermediate size, eight of its hidden size, and two in float32 for norms.
    """
    hidden_size, layer_count = config.hidden_size, config.num_hidden_layers
    intermediate_size = getattr(config, "intermediate_size", None) or 4 * hidden_size
    layer_bytes = (4 * intermediate_size + 8 * hidden_size) * dtype.itemsize + 2 * hidden_size * 4
    return int(layer_bytes + layer_count * hidden_size * 4 if activation_checkpointing else layer_count * layer_bytes)


def measure_free_bytes(device: torch.device) -> int | None:
    """Return the accelerator's free memory, including the blocks that torch caches, or None for a CPU."""
    if device.type == "cpu":
        return None
    cached_bytes = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached_bytes


def choose_tokens_per_pass(config: Any, dtype: torch.dtype, free_bytes: int | None) -> int:
    if free_bytes is None:
        return CPU_TOKENS_PER_PASS
    return _fit_tokens(free_bytes, estimate_activation_bytes(config, dtype), *GPU_TOKENS_PER_PASS_RANGE)


def choose_cache_tokens(config: Any, dtype: torch.dtype, free_bytes: int | None) -> int:
    if free_bytes is None:
        return CPU_CACHE_TOKENS
    return _fit_tokens(free_bytes, estimate_cache_bytes(config, dtype), *GPU_CACHE_TOKENS_RANGE)


def _fit_tokens(free_bytes: int, token_bytes: int, minimum: int, maximum: int) -> int:
    """Round down to a multiple of `minimum`, so that small changes in free memory leave the batches as they are."""
    return min(maximum, max(1, int(MEMORY_FRACTION * free_bytes / token_bytes) // minimum) * minimum)
