"""Host-side bookkeeping for static-shape decoding: which completion occupies which slot of the KV cache.

The cache is one flat sequence of tokens: a slot of `max_length` tokens per row, one more for padding rows, and then
the prompt regions. The rows of a group share a prompt region, start together and so always have equal lengths.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from mchf_llm.modeling.sequences import TokenIds

# The queries of a larger group would not fit in one tile of the attention kernel.
MAX_GROUP_SIZE = 16
MAX_ROW_COUNT = 1024
# A group keeps its prompt region until its last row ends, so there are more regions than complete groups.
PROMPT_REGIONS_PER_GROUP = 2
# A prefill has a fixed overhead, so waiting groups are admitted once this fraction of the slots is free.
MIN_REFILL_FRACTION = 1 / 8


@dataclass(eq=False)
class Group:
    """The completions `completion_indices` of `prompts[prompt_index]`. `slots` maps each unfinished one to its slot."""

    prompt_index: int
    prompt: TokenIds
    completion_indices: range
    prompt_offset: int = 0
    length: int = 0
    slots: dict[int, int] = field(default_factory=dict)


class CacheShape(NamedTuple):
    slot_count: int
    max_length: int
    group_size: int
    prompt_region_sizes: Sequence[int]

    @property
    def prompt_offsets(self) -> list[int]:
        """The start of each prompt region, and then the total number of tokens."""
        return list(accumulate(self.prompt_region_sizes, initial=(self.slot_count + 1) * self.max_length))


def choose_group_size(count: int, prompt_length: int, max_length: int, cache_tokens: int) -> int:
    """Split `count` completions evenly into the fewest groups that each fit in the cache."""
    limit = max(1, min(MAX_GROUP_SIZE, (cache_tokens - prompt_length) // max_length))
    group_count = -(-count // limit)
    return -(-count // group_count)


def count_concurrent_groups(group_size: int, prompt_length: int, max_length: int, cache_tokens: int) -> int:
    group_tokens = group_size * max_length + PROMPT_REGIONS_PER_GROUP * prompt_length
    return max(1, min(MAX_ROW_COUNT // group_size, cache_tokens // group_tokens))


class Scheduler:
    """Admits groups, longest prompt first, so that any free prompt region is large enough for the next one."""

    def __init__(self, prompts: Sequence[TokenIds], count: int, max_length: int, cache_tokens: int) -> None:
        group_size = choose_group_size(count, max(map(len, prompts)), max_length, cache_tokens)
        order = sorted(range(len(prompts)), key=lambda index: (-len(prompts[index]), prompts[index]))
        groups = [
            Group(index, prompts[index], range(count)[start : start + group_size])
            for index in order
            for start in range(0, count, group_size)
        ]
        prompt_lengths = [len(group.prompt) for group in groups]
        concurrent_count = min(len(groups), MAX_ROW_COUNT // group_size)
        while concurrent_count > 1 and cache_tokens < (
            concurrent_count * group_size * max_length
            + sum(prompt_lengths[: PROMPT_REGIONS_PER_GROUP * concurrent_count])
        ):
            concurrent_count -= 1
        region_count = PROMPT_REGIONS_PER_GROUP * concurrent_count if concurrent_count > 1 else 1
        self.shape = CacheShape(concurrent_count * group_size, max_length, group_size, prompt_lengths[:region_count])
        self.waiting, self.running = deque(groups), list[Group]()
        self._free_slots = deque(range(self.shape.slot_count))
        self._free_prompt_offsets = deque(self.shape.prompt_offsets[:-1])

    def admit_groups(self) -> list[Group]:
        """Assign cache space to as many waiting groups as fit, and return them."""
        admitted: list[Group] = []
        if len(self._free_slots) < MIN_REFILL_FRACTION * self.shape.slot_count:
            return admitted
        while self.waiting and self._free_prompt_offsets and len(self._free_slots) >= self.shape.group_size:
            group = self.waiting.popleft()
            group.prompt_offset = self._free_prompt_offsets.popleft()
            group.slots = {index: self._free_slots.popleft() for index in group.completion_indices}
            admitted.append(group)
        self.running += admitted
        return admitted

    def finish_completion(self, group: Group, completion_index: int) -> None:
        self._free_slots.append(group.slots.pop(completion_index))
        if not group.slots:
            self.running.remove(group)
            self._free_prompt_offsets.append(group.prompt_offset)
