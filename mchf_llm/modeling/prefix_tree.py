"""Many sequences packed into one row of tokens, in which every shared prefix occurs once.

A system prompt, a prompt with K completions and two completions with a common prefix are all prefix trees. Laid out
depth first, a tree runs through the model as one row without padding. Only attention depends on the tree, and its cost
follows the depth of the tree, not the length of the row.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from mchf_llm.modeling.attention import Attend
from mchf_llm.modeling.sequences import TokenIds, count_common_prefix
from mchf_llm.modeling.varlen_attention import attend_paths

CPU_BLOCK_SIZE = 128
GPU_BLOCK_SIZE = 1024

Windows = Sequence[int | None]


def copy_to_device(indices: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copy `indices` to `device` without waiting for the kernels that are queued there."""
    return torch.as_tensor(np.asarray(indices), dtype=dtype).to(device, non_blocking=True)


class PrefixTree:
    """`paths[i]` lists the indices of the tokens of `rows[i]` in the packed row.

    `windows` has each layer's sliding window. `use_varlen` selects variable-length attention over masked blocks.
    """

    def __init__(self, rows: Sequence[TokenIds], windows: Windows, device: torch.device, use_varlen: bool = False):
        tokens: list[int] = []
        positions: list[int] = []
        paths, query_offsets = {}, [0]
        previous: TokenIds = ()
        path = np.zeros(0, dtype=np.int64)
        for row in sorted(set(rows)):
            shared_count = count_common_prefix(previous, row)
            path = np.concatenate([path[:shared_count], len(tokens) + np.arange(len(row) - shared_count)])
            tokens += row[shared_count:]
            positions += range(shared_count, len(row))
            query_offsets.append(len(tokens))
            paths[row], previous = path, row

        self.paths = [paths[row] for row in rows]
        self.tokens, self.positions = copy_to_device(tokens, device), copy_to_device(positions, device)
        if use_varlen:
            self.attend = _build_varlen_attention(list(paths.values()), query_offsets, windows, device)
        else:
            self.attend = _build_block_attention(list(paths.values()), positions, windows, device)

    def compute_hidden_states(self, backbone: nn.Module, attend: list[Attend] | None = None) -> Tensor:
        """Run the row. This call and its backward pass must be inside `use_custom_attention`."""
        inputs = {"input_ids": self.tokens[None], "position_ids": self.positions[None]}
        return backbone(**inputs, use_cache=False, attend=attend or self.attend).last_hidden_state[0]


def _build_varlen_attention(
    paths: list[np.ndarray], query_offsets: list[int], windows: Windows, device: torch.device
) -> list[Attend]:
    """One causal segment per sequence: its queries are the tokens that it adds, and its keys are its path."""
    key_offsets = np.cumsum([0, *map(len, paths)])
    indices = (
        copy_to_device(part, device, torch.int32) for part in (np.concatenate(paths), query_offsets, key_offsets)
    )
    layout = (*indices, int(np.diff(query_offsets).max()), max(map(len, paths)))
    return [partial(_attend_varlen, layout, window) for window in windows]


def _attend_varlen(
    layout: tuple[Any, ...], window: int | None, module: Any, *states: Tensor, scaling: float | None = None, **_: Any
) -> Tensor:
    # With a float32 residual stream, rotary embeddings leave the query and the key in float32.
    query, key, value = (part[0].transpose(0, 1).to(states[2].dtype).contiguous() for part in states)
    return attend_paths(query, key, value, *layout, scaling, window)[0][None]


def _build_block_attention(
    paths: list[np.ndarray], positions: list[int], windows: Windows, device: torch.device
) -> list[Attend]:
    """Split the row into blocks. A block attends only to itself and to the ancestors of its first token."""
    ends = np.zeros(len(positions), dtype=np.int64)
    for path in paths:
        ends[path] = path[-1] + 1
    subtree_ends, depths = copy_to_device(ends, device), copy_to_device(positions, device)
    indices = torch.arange(len(positions), device=device)
    masks: dict[int | None, list[Tensor]] = {window: [] for window in windows}
    block_keys = []
    start = 0
    while start < len(positions):
        # Deep blocks are long, so that the copies of their ancestors at most double the number of keys.
        end = start + max(CPU_BLOCK_SIZE if indices.is_cpu else GPU_BLOCK_SIZE, positions[start])
        queries, keys = indices[start:end, None], indices[(indices < end) & (subtree_ends > start)]
        is_ancestor = (keys <= queries) & (queries < subtree_ends[keys])
        for window, block_masks in masks.items():
            is_in_window = depths[queries] - depths[keys] < (window or len(positions))
            block_masks.append((is_ancestor & is_in_window)[None, None])
        block_keys.append(keys)
        start = end
    key_indices = torch.cat(block_keys)
    return [partial(_attend_blocks, key_indices, masks[window]) for window in windows]


def _attend_blocks(
    key_indices: Tensor, masks: list[Tensor], module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    query_counts, key_counts = ([mask.shape[dim] for mask in masks] for dim in (2, 3))
    blocks = zip(
        query.split(query_counts, dim=2),
        key.index_select(2, key_indices).split(key_counts, dim=2),
        value.index_select(2, key_indices).split(key_counts, dim=2),
        masks,
        strict=True,
    )
    return torch.cat([sdpa_attention_forward(module, *block, **options)[0] for block in blocks], dim=1)
