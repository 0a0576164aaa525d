"""A decode step with fixed shapes and no host read, which a CUDA graph can replay.

Each row attends to two ranges of a flat KV cache: its group's prompt, which the group reads once, and its own tokens.
The two results are merged by their log-sum-exp. A row's first input is the last token of its prompt, so a prefill
samples nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mchf_llm.generation.scheduler import CacheShape, Group
from mchf_llm.generation.token_sampling import sample_tokens
from mchf_llm.modeling.attention import Attend, use_custom_attention
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.prefix_tree import PrefixTree, Windows, copy_to_device
from mchf_llm.modeling.varlen_attention import attend_ranges

MAX_PREFILL_TOKENS = 8192


class _AttentionInputs(NamedTuple):
    """For one step and one sliding window. The segments are the rows, and then the groups."""

    write_indices: Tensor
    has_prompt_keys: Tensor
    row_offsets: Tensor
    key_offsets: Tensor
    key_lengths: Tensor
    group_size: int
    max_key_length: int


class StaticDecoder:
    """The device state of one `generate` call. Every tensor that a step touches is allocated before the first step."""

    def __init__(self, network: Network, windows: Windows, shape: CacheShape) -> None:
        self.network, self.windows, self.shape = network, windows, shape
        self.cache: dict[int, tuple[Tensor, ...]] = {}
        self._token_count = shape.prompt_offsets[-1]
        device, buffer_shape = network.device, (shape.slot_count + 1, shape.max_length)
        # Indexed by slot and position. Column 0 of `token_ids` holds the last token of the prompt.
        self.token_ids = torch.zeros(shape.slot_count + 1, shape.max_length + 1, dtype=torch.long, device=device)
        self.log_probs, self.uniforms = torch.zeros(2, *buffer_shape, device=device)
        # Indexed by row: slot, completion length, prompt offset, and prompt length without the last token.
        self._rows = torch.zeros(4, shape.slot_count, dtype=torch.long, device=device)
        self._group_offsets = torch.zeros(len(shape.prompt_region_sizes) + 1, dtype=torch.long, device=device)

    def prefill_prompts(self, groups: Sequence[Group], uniforms: NDArray[np.float32]) -> None:
        """Write the prompts of `groups` into the cache. `uniforms` has a row for each of their slots, in order."""
        device = self.network.device
        slots = copy_to_device([slot for group in groups for slot in group.slots.values()], device)
        self.uniforms[slots] = copy_to_device(uniforms, device, torch.float32)
        self.token_ids[slots, 0] = copy_to_device([group.prompt[-1] for group in groups for _ in group.slots], device)
        batch_size = max(1, MAX_PREFILL_TOKENS // len(groups[0].prompt))
        for start in range(0, len(groups), batch_size):
            batch = groups[start : start + batch_size]
            tree = PrefixTree([group.prompt for group in batch], self.windows, device, use_varlen=True)
            destinations = [group.prompt_offset + np.arange(len(group.prompt)) for group in batch]
            indices = copy_to_device([np.concatenate(tree.paths), np.concatenate(destinations)], device)
            attend = [partial(self._store_prompts, layer, indices, inner) for layer, inner in enumerate(tree.attend)]
            with use_custom_attention(self.network.config):
                tree.compute_hidden_states(self.network.backbone, list(attend))

    def _store_prompts(
        self, layer: int, indices: Tensor, attend: Attend, module: Any, query: Tensor, *states: Tensor, **options: Any
    ) -> Tensor:
        key, value = (part[0].transpose(0, 1).to(states[1].dtype) for part in states)
        if layer not in self.cache:
            self.cache[layer] = tuple(part.new_zeros(self._token_count, *part.shape[1:]) for part in (key, value))
        sources, destinations = indices
        for cached, part in zip(self.cache[layer], (key, value), strict=True):
            cached[destinations] = part[sources]
        return attend(module, query, *states, **options)

    def set_batch(self, groups: Sequence[Group]) -> int:
        """Make the unfinished completions of `groups` the first rows of the batch, and return their number."""
        rows = [(slot, g.length, g.prompt_offset, len(g.prompt) - 1) for g in groups for slot in g.slots.values()]
        padding = [(self.shape.slot_count, 0, 0, 0)] * (self.shape.slot_count - len(rows))
        offsets = np.cumsum([0, *(len(group.slots) for group in groups)])
        offsets = np.pad(offsets, (0, len(self._group_offsets) - len(offsets)), mode="edge")
        self._rows.copy_(copy_to_device(rows + padding, self.network.device).T)
        self._group_offsets.copy_(copy_to_device(offsets, self.network.device))
        return len(rows)

    def decode_step(self, batch_size: int) -> None:
        """Sample one token for each of the first `batch_size` rows. This must run inside `use_custom_attention`.

        A row that has sampled a stop token continues until the host removes it, and its later tokens are discarded.
        """
        slots, lengths, _, prompt_lengths = self._rows[:, :batch_size]
        inputs = {window: self._build_attention_inputs(batch_size, window) for window in dict.fromkeys(self.windows)}
        attend = [partial(_attend_cache, self.cache[i], inputs[window]) for i, window in enumerate(self.windows)]
        hidden = self.network.backbone(
            input_ids=self.token_ids[slots, lengths][None],
            position_ids=(prompt_lengths + lengths)[None],
            use_cache=False,
            attend=attend,
        ).last_hidden_state[0]
        tokens, log_probs = sample_tokens(self.network.head.compute_log_probs(hidden), self.uniforms[slots, lengths])
        self.token_ids[slots, lengths + 1] = tokens
        self.log_probs[slots, lengths] = log_probs
        self._rows[1, :batch_size] += slots < self.shape.slot_count

    def _build_attention_inputs(self, batch_size: int, window: int | None) -> _AttentionInputs:
        slots, lengths, prompt_offsets, prompt_lengths = self._rows[:, :batch_size]
        write_indices = slots * self.shape.max_length + lengths
        own_counts, prompt_counts = lengths + 1, prompt_lengths
        if window:
            own_counts = own_counts.clamp(max=window)
            prompt_counts = torch.minimum(prompt_counts, window - own_counts)
        prompt_starts = prompt_offsets + prompt_lengths - prompt_counts
        # An unused group has no queries, so it may take its key range from any row.
        first_rows = self._group_offsets.clamp(max=batch_size - 1)
        row_offsets = torch.cat([torch.arange(batch_size, device=slots.device), batch_size + self._group_offsets])
        key_offsets = torch.cat([write_indices + 1 - own_counts, prompt_starts[first_rows]])
        key_lengths = torch.cat([own_counts, prompt_counts[first_rows[:-1]]])
        return _AttentionInputs(
            write_indices,
            prompt_counts > 0,
            row_offsets.int(),
            key_offsets.int(),
            key_lengths.int(),
            self.shape.group_size,
            max(self.shape.max_length, self.shape.prompt_region_sizes[0]),
        )


def _attend_cache(
    cache: tuple[Tensor, ...],
    inputs: _AttentionInputs,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scaling: float | None = None,
    **_: Any,
) -> Tensor:
    keys, values = cache
    keys[inputs.write_indices] = key[0].transpose(0, 1).to(keys.dtype)
    values[inputs.write_indices] = value[0].transpose(0, 1)
    # The query heads that share a key head become consecutive queries, so that the kernel reads each key once.
    key_head_count, repeats = key.shape[1], query.shape[1] // key.shape[1]
    queries = query[0].unflatten(0, (key_head_count, repeats)).permute(2, 1, 0, 3).to(keys.dtype)
    outputs, log_sum_exp = attend_ranges(
        queries.expand(2, *queries.shape).flatten(0, 2),
        keys,
        values,
        inputs.row_offsets * repeats,
        inputs.key_offsets,
        inputs.key_lengths,
        inputs.group_size * repeats,
        inputs.max_key_length,
        scaling,
    )
    own_output, prompt_output = outputs.view(2, *queries.shape).float()
    own_log_sum, prompt_log_sum = log_sum_exp.T.reshape(2, *queries.shape[:-1], 1)
    merged = own_output.lerp(prompt_output, (prompt_log_sum - own_log_sum).sigmoid())
    merged = torch.where(inputs.has_prompt_keys[:, None, None, None], merged, own_output)
    return merged.transpose(1, 2).to(value.dtype, memory_format=torch.contiguous_format).flatten(1, 2)[None]
