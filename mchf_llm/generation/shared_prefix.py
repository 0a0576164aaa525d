"""Decoding in shared-prefix groups: rows of one prompt that share one copy of its keys and values.

A group is one sequence in the cache: the prompt, and then each step's tokens interleaved, one per slot. A mask
restricts every row to its own slot, so one attention call serves the group.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mchf_llm.generation.row_decoder import compact_indices
from mchf_llm.modeling.attention import Attend, use_custom_attention
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.prefix_tree import PrefixTree
from mchf_llm.modeling.sequences import TokenIds

MAX_GROUP_SIZE = 16
CPU_PREFILL_TOKENS = 1024
GPU_PREFILL_TOKENS = 8192


def choose_group_size(count: int, prompt_length: int, max_new_tokens: int) -> int:
    """Return a divisor of `count`. Larger groups reread fewer prompt keys but compute more masked attention scores."""
    limit = min(MAX_GROUP_SIZE, max(2, 4 * prompt_length // max_new_tokens))
    return max(group_size for group_size in range(1, limit + 1) if count % group_size == 0)


class SharedPrefixDecoder:
    """`group_size` rows for each left-padded prompt, with capacity for `max_new_tokens` tokens each."""

    def __init__(
        self,
        network: Network,
        windows: Sequence[int | None],
        prompts: Sequence[TokenIds],
        group_size: int,
        max_new_tokens: int,
    ) -> None:
        device = network.device
        self.network, self.windows, self.prompts, self.group_size = network, windows, prompts, group_size
        self.width, self.steps = max(map(len, prompts)), 0
        self.padding = torch.tensor([self.width - len(prompt) for prompt in prompts], device=device)
        rows, offsets = (
            torch.arange(len(prompts) * group_size, device=device),
            torch.arange(max_new_tokens * group_size, device=device),
        )
        self.group_indices, self.slot_indices = rows // group_size, rows % group_size
        self.depths = torch.cat([torch.arange(self.width, device=device), self.width + offsets // group_size])
        is_own_slot = offsets % group_size == torch.arange(group_size, device=device)[:, None]
        self.is_own_slot = torch.cat([is_own_slot.new_ones(group_size, self.width), is_own_slot], dim=1)
        self.states: dict[int, list[Tensor]] = {}
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def prefill_prompts(self) -> Tensor:
        """Return the hidden state from which each row samples its first token."""
        device = self.network.device
        size = max(1, (CPU_PREFILL_TOKENS if device.type == "cpu" else GPU_PREFILL_TOKENS) // self.width)
        hidden = []
        for start in range(0, len(self.prompts), size):
            tree = PrefixTree(self.prompts[start : start + size], self.windows, device)
            indices = np.zeros((len(tree.paths), self.width), dtype=np.int64)
            for row, path in zip(indices, tree.paths, strict=True):
                row[-len(path) :] = path
            store = partial(self._store_prompts, start, torch.from_numpy(indices).to(device))
            attend: list[Attend] = [partial(store, layer_attend) for layer_attend in tree.attend]
            with use_custom_attention(self.network.config):
                hidden.append(tree.compute_hidden_states(self.network.backbone, attend)[indices[:, -1]])
        return torch.cat(hidden)[self.group_indices]

    def _store_prompts(
        self,
        start: int,
        indices: Tensor,
        attend: Attend,
        module: Any,
        query: Tensor,
        *new_states: Tensor,
        **options: Any,
    ) -> Tensor:
        if start == 0:
            shapes = [(len(self.prompts), part.shape[1], len(self.depths), part.shape[3]) for part in new_states]
            self.states[module.layer_idx] = [new_states[1].new_zeros(shape) for shape in shapes]
        for states, part in zip(self.states[module.layer_idx], new_states, strict=True):
            states[start : start + len(indices), :, : self.width] = part[0][:, indices].transpose(0, 1)
        return attend(module, query, *new_states, **options)

    def select_rows(self, rows: Tensor) -> None:
        """Continue with `rows` only. The last groups move to the indices of the finished ones."""
        group_indices, self.slot_indices = self.group_indices[rows], self.slot_indices[rows]
        remaining = compact_indices(torch.bincount(group_indices, minlength=len(self.padding)) > 0)
        indices = torch.arange(len(remaining), device=remaining.device)
        if len(moved := indices[remaining != indices]):
            for states in (states for layer in self.states.values() for states in layer):
                states[moved, :, : self._cache_length] = states[remaining[moved], :, : self._cache_length]
        self.group_indices = torch.empty_like(self.padding).scatter_(0, remaining, indices)[group_indices]
        self.padding = self.padding[remaining]

    @property
    def _cache_length(self) -> int:
        return self.width + self.steps * self.group_size

    def decode_step(self, tokens: Tensor) -> Tensor:
        """Process one token per row, and return the hidden states."""
        positions = self.width + self.steps - self.padding[self.group_indices]
        self._write_indices = self._cache_length + self.slot_indices
        self.steps += 1
        self._masks.clear()
        attend = [self._attend_group] * len(self.windows)
        with use_custom_attention(self.network.config):
            inputs = {"input_ids": tokens[:, None], "position_ids": positions[:, None]}
            return self.network.backbone(**inputs, use_cache=False, attend=attend).last_hidden_state[:, 0]

    def _attend_group(
        self, module: Any, query: Tensor, *new_states: Tensor, scaling: float | None = None, **_: Any
    ) -> Tensor:
        keys, values = (
            states[: len(self.padding), :, : self._cache_length] for states in self.states[module.layer_idx]
        )
        for states, part in zip((keys, values), new_states, strict=True):
            states[self.group_indices, :, self._write_indices] = part[:, :, 0].to(states.dtype)
        # The query heads that share a key head, from all slots, are the queries of one attention call.
        (group_count, key_heads), heads = keys.shape[:2], query.shape[1]
        queries = query.new_zeros(group_count, key_heads, self.group_size, heads // key_heads, query.shape[3])
        queries[self.group_indices, :, self.slot_indices] = query[:, :, 0].unflatten(1, (key_heads, -1))
        mask = self._get_mask(self.windows[module.layer_idx], heads // key_heads, keys.dtype)
        outputs = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask, scale=scaling)
        return outputs.unflatten(2, (self.group_size, -1))[self.group_indices, :, self.slot_indices].flatten(1, 2)[
            :, None
        ]

    def _get_mask(self, window: int | None, heads_per_key: int, dtype: torch.dtype) -> Tensor:
        if (window, heads_per_key) not in self._masks:
            depths = self.depths[: self._cache_length]
            first_visible = self.padding.clamp(min=self.width + self.steps - window if window else 0)
            is_visible = (depths >= first_visible[:, None, None, None]) & self.is_own_slot[:, : self._cache_length]
            mask = torch.where(is_visible, 0.0, -torch.inf).to(dtype)
            self._masks[window, heads_per_key] = mask.repeat_interleave(heads_per_key, dim=2)
        return self._masks[window, heads_per_key]


@torch.no_grad()
def probe_shared_prefix_decoder(network: Network, windows: Sequence[int | None]) -> bool:
    """Return whether a decode step agrees with the model's forward pass. It does not if a layer attends twice."""
    rows = torch.tensor([[0, 1, 0, 0], [0, 1, 0, 1]], device=network.device)
    decoder = SharedPrefixDecoder(network, windows, [(0, 1, 0)], group_size=2, max_new_tokens=1)
    with network.autocast():
        decoder.prefill_prompts()
        actual = network.head.compute_log_probs(decoder.decode_step(rows[:, -1]))
        expected = network.head.compute_log_probs(
            network.backbone(input_ids=rows, use_cache=False).last_hidden_state[:, -1]
        )
    return float((actual - expected).abs().mean()) * network.head.temperature < network.tolerance
