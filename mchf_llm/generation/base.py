"""The interface between a policy and the engines that sample its completions."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

from mchf_llm.modeling.compilation import CompiledLayers
from mchf_llm.modeling.sequences import Completion, TokenIds


class StopCondition(NamedTuple):
    """A completion ends with one of `stop_ids`, or is truncated at `max_length` tokens."""

    stop_ids: frozenset[int]
    max_length: int


class PolicyWeights(Protocol):
    """The view of a policy that a backend needs to load its weights."""

    @property
    def is_reference(self) -> bool:
        """Whether the trained adapter is disabled."""

    def as_reference(self) -> AbstractContextManager[None]: ...

    def get_adapter_weights(self) -> dict[str, Tensor]: ...

    def save_adapter(self, directory: Path) -> None: ...


class GenerationBackend(Protocol):
    @property
    def has_exact_log_probs(self) -> bool:
        """Whether the log-probabilities of `generate` equal the scorer's up to float32 rounding."""

    def validate_sampling(self, weights: PolicyWeights, prompts: Sequence[TokenIds]) -> None:
        """Raise `InputError` if this backend would not sample `prompts` from the policy's distribution."""

    def compile_layers(self, layers: CompiledLayers) -> None:
        """Decode with `layers` from now on, if this backend can."""

    def sync_weights(self, weights: PolicyWeights) -> None:
        """Make later `generate` calls sample the current `weights`. Cheap if they have not changed."""

    def generate(self, prompts: Sequence[TokenIds], count: int, seeds: Sequence[int]) -> list[list[Completion]]:
        """Sample `count` completions of each prompt. They depend on the prompt's seed, and not on its batch."""

    def count_prompts_per_batch(self, prompts: Sequence[TokenIds], count: int) -> int:
        """Return how many such prompts one `generate` call should get to keep the backend busy."""

    def release_memory(self) -> None:
        """Free what the backend holds between `generate` calls. The next call allocates it again."""
