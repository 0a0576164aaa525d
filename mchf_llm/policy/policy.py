"""The policy and the reference model: one set of weights, with the trained adapter enabled or disabled."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mchf_llm.config.base import SamplerConfig
from mchf_llm.generation.base import GenerationBackend, StopCondition
from mchf_llm.generation.config import build_generation_config
from mchf_llm.generation.sampler import Sampler
from mchf_llm.generation.static_sampler import StaticSampler
from mchf_llm.modeling.compilation import CompiledLayers
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.scorer import Scorer
from mchf_llm.modeling.sequences import Completion, TokenIds, flatten_groups
from mchf_llm.policy.adapter import get_adapter_weights, save_adapter
from mchf_llm.policy.decoding import GroupDecoder
from mchf_llm.policy.stop_tokens import get_stop_ids
from mchf_llm.runs.provenance import Provenance
from mchf_llm.utils.lockstep import Lockstep

logger = logging.getLogger(__name__)

BackendFactory = Callable[[Scorer, StopCondition, Lockstep], GenerationBackend]


class Policy:
    """A distribution over completions: `model` at `temperature`, up to a stop token or `max_completion_length`."""

    def __init__(
        self,
        model: PeftModel | PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        temperature: float,
        max_completion_length: int,
        dtype: torch.dtype | None = None,
        tokens_per_pass: int | None = None,
        cache_tokens: int | None = None,
        create_backend: BackendFactory | None = None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.max_completion_length = max_completion_length
        language_model = model.get_base_model() if isinstance(model, PeftModel) else model
        self.network = Network(language_model, temperature, dtype)
        self.scorer = Scorer(self.network, tokens_per_pass)
        self.stop_ids = frozenset(get_stop_ids(language_model.generation_config, tokenizer))
        self.generation_config = build_generation_config(
            Provenance(temperature, max_completion_length), self.stop_ids, self.network.context_length
        )
        self.is_reference = False
        self.decoder = GroupDecoder(tokenizer, self.stop_ids, max_completion_length)
        self._stop = StopCondition(self.stop_ids, max_completion_length)
        # Ranks that sample or score different prompts must do so inside `lockstep.synchronize_ranks`.
        self.lockstep = Lockstep()
        self.backend = (
            create_backend(self.scorer, self._stop, self.lockstep)
            if create_backend
            else self._create_local_backend(cache_tokens)
        )

    @classmethod
    def from_config(
        cls,
        model: PeftModel | PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        args: SamplerConfig,
        tokens_per_pass: int | None = None,
        create_backend: BackendFactory | None = None,
    ) -> "Policy":
        return cls(
            model,
            tokenizer,
            temperature=args.temperature,
            max_completion_length=args.max_completion_length,
            dtype=args.dtype if args.bf16 else None,
            tokens_per_pass=tokens_per_pass,
            cache_tokens=args.cache_tokens,
            create_backend=create_backend,
        )

    def _create_local_backend(self, cache_tokens: int | None) -> GenerationBackend:
        windows = self.scorer.windows
        if windows is not None and self.scorer.uses_varlen:
            sampler = StaticSampler(self.network, self._stop, windows, cache_tokens)
            if sampler.run_probes():
                return sampler
        return Sampler(self.network, self._stop, windows, cache_tokens)

    def compile_layers(self, compiler_backend: str = "inductor") -> None:
        """Compile the decoder layer for training, scoring and decoding. A path that fails its probe stays eager."""
        if not self.scorer.uses_varlen or self.scorer.compiled_layers:
            return
        logger.info("Compiling the decoder layer, which takes a minute or two.")
        layers = CompiledLayers(self.network, compiler_backend)
        self.scorer.compile_layers(layers)
        self.backend.compile_layers(layers)

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Generate and score with the reference model inside this context."""
        previous, self.is_reference = self.is_reference, True
        try:
            with self.model.disable_adapter() if isinstance(self.model, PeftModel) else nullcontext():
                yield
        finally:
            self.is_reference = previous

    def get_adapter_weights(self) -> dict[str, Tensor]:
        return get_adapter_weights(self.model)

    def save_adapter(self, directory: Path) -> None:
        save_adapter(self.model, self.generation_config, directory)

    def validate_sampling(self, prompts: Sequence[TokenIds]) -> None:
        """Raise `InputError` if the backend would not sample `prompts` from this distribution."""
        with self.lockstep.synchronize_ranks():
            self.backend.validate_sampling(self, prompts)
        self.backend.release_memory()

    def generate(self, prompts: Sequence[TokenIds], count: int, seeds: Sequence[int]) -> list[list[Completion]]:
        """Sample `count` completions of each prompt with that prompt's seed."""
        self.backend.sync_weights(self)
        return self.backend.generate(prompts, count, seeds)

    def count_prompts_per_batch(self, prompts: Sequence[TokenIds], count: int) -> int:
        return self.backend.count_prompts_per_batch(prompts, count)

    def score_completions(
        self, prompts: Sequence[Sequence[int]], completions: Sequence[Sequence[Sequence[int]]]
    ) -> Tensor:
        """Return log-probabilities of shape (prompts, completions), on the CPU."""
        return self.scorer.score_completions(flatten_groups(prompts, completions)).cpu().view(len(prompts), -1)

    def score_samples(self, prompts: Sequence[TokenIds], samples: Sequence[Sequence[Completion]]) -> Tensor:
        """`score_completions` for `samples` that the current weights have just generated.

        A backend's log-probabilities are reused only if they are exact. Otherwise their rounding error would enter
        every ratio with the reference model.
        """
        if self.backend.has_exact_log_probs:
            return torch.tensor([[sample.log_prob for sample in group] for group in samples])
        return self.score_completions(prompts, [[sample.ids for sample in group] for group in samples])

    def is_finished(self, completion: Sequence[int]) -> bool:
        return self.decoder.has_stop_token(completion)

    def decode(self, completion: Sequence[int]) -> str:
        """Return the text of every token but the stop token. Judges and reports use `decoder.decode_group`."""
        return self.decoder.decode_ids(completion)
