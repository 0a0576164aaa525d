"""What the backends that run the policy's own modules have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from mchf_llm.generation.base import PolicyWeights, StopCondition
from mchf_llm.modeling.compilation import CompiledLayers
from mchf_llm.modeling.memory import choose_cache_tokens, measure_free_bytes
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.sequences import Completion, TokenIds

logger = logging.getLogger(__name__)


class LocalBackend(ABC):
    """A `GenerationBackend` with no copy of the weights, whose KV cache lives for one `generate` call."""

    def __init__(self, network: Network, stop: StopCondition, cache_tokens: int | None) -> None:
        self.network = network
        self.stop_ids, self.max_length = stop
        free_bytes = measure_free_bytes(network.device)
        self.cache_tokens = cache_tokens or choose_cache_tokens(network.config, network.dtype, free_bytes)

    @property
    def has_exact_log_probs(self) -> bool:
        return not self.network.is_half_precision

    def validate_sampling(self, weights: PolicyWeights, prompts: Sequence[TokenIds]) -> None:  # noqa: B027
        """The start-up probe has already compared the decoder with the model's forward pass."""

    def sync_weights(self, weights: PolicyWeights) -> None:  # noqa: B027
        """`generate` reads the current weights."""

    def release_memory(self) -> None:  # noqa: B027
        """Nothing is held between calls."""

    def compile_layers(self, layers: CompiledLayers) -> None:  # noqa: B027
        """Only a decoder with static shapes can use compiled layers."""

    def generate(self, prompts: Sequence[TokenIds], count: int, seeds: Sequence[int]) -> list[list[Completion]]:
        """Halve `cache_tokens` and retry if the device runs out of memory. The seeds make the result the same."""
        if not prompts:
            return []
        while True:
            try:
                with (
                    torch.no_grad(),
                    self.network.autocast(),
                    self.network.linear.patch_for_decoding(self.network.dtype),
                ):
                    return self._generate_completions(prompts, count, seeds)
            except torch.OutOfMemoryError:
                row_tokens = max(map(len, prompts)) + self.max_length
                if self.cache_tokens <= row_tokens:
                    raise
            self.cache_tokens = min(self.cache_tokens, len(prompts) * count * row_tokens) // 2
            logger.warning("Out of memory while sampling; retrying with cache_tokens=%d.", self.cache_tokens)

    @abstractmethod
    def count_prompts_per_batch(self, prompts: Sequence[TokenIds], count: int) -> int: ...

    @abstractmethod
    def _generate_completions(
        self, prompts: Sequence[TokenIds], count: int, seeds: Sequence[int]
    ) -> list[list[Completion]]: ...
