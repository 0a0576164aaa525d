"""Decoding independent rows on the model's own KV cache, which is forked once and then updated in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from mchf_llm.modeling.network import Network
from mchf_llm.modeling.sequences import TokenIds


class PreallocatedLayer(DynamicLayer):
    """Preallocates `max_new_tokens` positions. `DynamicLayer` copies its tensors for every token."""

    def __init__(self, prefilled: DynamicLayer, rows: Tensor, max_new_tokens: int) -> None:
        super().__init__()
        self.device, self.is_initialized = prefilled.device, True
        length = prefilled.get_seq_length()
        self._buffers = []
        for states in (prefilled.keys, prefilled.values):
            buffer = states.new_empty(len(rows), states.shape[1], length + max_new_tokens, states.shape[3])
            buffer[:, :, :length] = states[rows]
            self._buffers.append(buffer)
        self._update_views(len(rows), length)

    def _update_views(self, rows: int, length: int) -> None:
        self.keys, self.values = (buffer[:rows, :, :length] for buffer in self._buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        self._update_views(len(key_states), start + key_states.shape[2])
        self.keys[:, :, start:], self.values[:, :, start:] = key_states, value_states
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        """Retain only `rows`. A row whose index is unchanged is not copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for states in (self.keys, self.values):
            states[moved] = states[rows[moved]]
        self._update_views(len(rows), self.get_seq_length())


class RowDecoder:
    """Exact on every causal model. It pads nothing, so the prompts of `rows` must be of one length."""

    def __init__(self, network: Network, rows: Sequence[TokenIds], max_new_tokens: int) -> None:
        self.network, self.rows, self.max_new_tokens = network, rows, max_new_tokens
        self.cache = DynamicCache(config=network.config)

    def prefill_prompts(self) -> Tensor:
        """Process each distinct prompt once, copy its cache to its rows, and return their last hidden states."""
        prompts = {prompt: index for index, prompt in enumerate(dict.fromkeys(self.rows))}
        hidden = self._run_backbone(torch.tensor(list(prompts), device=self.network.device))
        source = torch.tensor([prompts[row] for row in self.rows], device=self.network.device)
        for index, layer in enumerate(self.cache.layers):
            if type(layer) is DynamicLayer and layer.is_initialized:
                self.cache.layers[index] = PreallocatedLayer(layer, source, self.max_new_tokens)
            else:
                layer.reorder_cache(source)
        return hidden[source]

    def select_rows(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)

    def decode_step(self, tokens: Tensor) -> Tensor:
        return self._run_backbone(tokens[:, None])

    def _run_backbone(self, ids: Tensor) -> Tensor:
        return self.network.backbone(input_ids=ids, cache=self.cache, use_cache=True).last_hidden_state[:, -1]


def compact_indices(is_active: Tensor) -> Tensor:
    """Return the indices where `is_active` is true. The last ones fill the gaps, so that most rows do not move."""
    count = int(is_active.sum())
    rows = torch.arange(len(is_active), device=is_active.device)
    indices = rows[:count].clone()
    indices[~is_active[:count]] = rows[count:][is_active[count:]]
    return indices
