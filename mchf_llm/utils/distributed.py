"""Collective operations and work partitioning for the processes of `accelerate launch`.

With one process nothing calls accelerate, which would initialize its global state.
"""

from collections.abc import Iterator
from typing import Protocol, TypeVar

import accelerate.utils

from mchf_llm.utils.progress import ProgressConfig, create_progress_bar

Item = TypeVar("Item")


class Process(ProgressConfig, Protocol):
    @property
    def world_size(self) -> int: ...


def all_gather_objects(args: Process, items: list[Item]) -> list[Item]:
    """Return the `items` of all processes, concatenated in rank order."""
    return accelerate.utils.gather_object(items) if args.world_size > 1 else items


def wait_for_everyone(args: Process) -> None:
    if args.world_size > 1:
        accelerate.utils.wait_for_everyone()


def broadcast_object(args: Process, value: Item) -> Item:
    """Return rank 0's `value`. Use it for directory listings, which can differ between the nodes of an NFS mount.

    This is not a barrier: rank 0 may return before the other ranks have made the call.
    """
    return accelerate.utils.broadcast_object_list([value])[0] if args.world_size > 1 else value


def all_reduce_max(args: Process, *counts: int) -> list[int]:
    """Return the maximum of each count over all processes."""
    return [max(column) for column in zip(*all_gather_objects(args, [counts]), strict=True)]


def get_rank_indices(args: Process, prompt_count: int) -> range:
    """Return this rank's contiguous part of `range(prompt_count)`, which may be empty."""
    start, stop = (prompt_count * rank // args.world_size for rank in (args.process_index, args.process_index + 1))
    return range(start, stop)


def iterate_rank_shards(args: Process, description: str, prompt_count: int, shard_size: int) -> Iterator[range]:
    """Yield this rank's indices in shards of `shard_size`, with a progress bar."""
    indices = get_rank_indices(args, prompt_count)
    with create_progress_bar(args, description, len(indices), "prompt") as progress_bar:
        for start in range(0, len(indices), shard_size):
            shard = indices[start : start + shard_size]
            yield shard
            progress_bar.update(len(shard))
