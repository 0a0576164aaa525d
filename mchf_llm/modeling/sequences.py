"""The token sequences that pass between the sampler, the scorer and their callers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TokenIds = tuple[int, ...]


class PromptCompletion(NamedTuple):
    """A completion with the prompt that precedes it."""

    prompt: TokenIds
    completion: TokenIds

    @property
    def inputs(self) -> TokenIds:
        """The input ids that predict every token of the completion."""
        return self.prompt + self.completion[:-1]


def flatten_groups(
    prompts: Sequence[Sequence[int]], completions: Sequence[Sequence[Sequence[int]]]
) -> list[PromptCompletion]:
    """Pair each prompt with each of its completions, in order."""
    groups = zip(map(tuple, prompts), completions, strict=True)
    return [PromptCompletion(prompt, tuple(completion)) for prompt, group in groups for completion in group]


class Completion(NamedTuple):
    """One sample. Unless it was truncated, the last of its `ids` is the stop token."""

    ids: TokenIds
    token_log_probs: NDArray[np.float32]

    @property
    def log_prob(self) -> float:
        return float(self.token_log_probs.sum(dtype=np.float64))


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the longest common prefix."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
