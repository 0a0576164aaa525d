"""Sampling with vLLM, on a server or colocated: token ids in and out, with the policy's adapter as a LoRA.

Training takes every log-probability from the scorer. vLLM's log-probabilities only verify that it samples the
same distribution.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mchf_llm.errors import InputError
from mchf_llm.generation.base import PolicyWeights, StopCondition
from mchf_llm.generation.config import NO_TRUNCATION
from mchf_llm.generation.vllm_engine import Choice, SamplingRequest, ServedModel, VLLMEngine
from mchf_llm.modeling.compilation import CompiledLayers
from mchf_llm.modeling.scorer import Scorer
from mchf_llm.modeling.sequences import Completion, PromptCompletion, TokenIds
from mchf_llm.runs.fingerprints import compute_digest
from mchf_llm.utils.atomic_io import remove_path, write_into_directory
from mchf_llm.utils.lockstep import Lockstep

COMPLETIONS_PER_SHARD = 2048
CHECKED_COMPLETIONS = 64
# In nats per token. Two bfloat16 engines differ by a few hundredths at random, with a mean near zero.
MAX_ERROR, MAX_BIAS = 0.1, 0.005
UNMODIFIED_SAMPLING = {**NO_TRUNCATION, "presence_penalty": 0.0, "frequency_penalty": 0.0, "watermarking": False}

Samples = list[tuple[TokenIds, Completion]]


class VLLMBackend:
    """A `GenerationBackend` that passes adapters to `engine` through the shared `adapter_directory`."""

    OPERATION = "sampling"
    has_exact_log_probs = False

    def __init__(
        self,
        engine: VLLMEngine,
        model: ServedModel,
        adapter_directory: Path,
        scorer: Scorer,
        stop: StopCondition,
        lockstep: Lockstep,
    ) -> None:
        self.engine, self.model, self.adapter_directory = engine, model, adapter_directory.resolve()
        self.scorer, self.lockstep = scorer, lockstep
        self.stop_ids, self.max_length = stop
        self._adapter: Path | None = None
        self._verified_adapters: set[Path | None] = set()

    def validate_sampling(self, weights: PolicyWeights, prompts: Sequence[TokenIds]) -> None:
        max_length_prompt = max(prompts, key=len)
        self.engine.start_serving(self.model, len(max_length_prompt) + self.max_length)
        probes = [max_length_prompt, *prompts[:: -(-len(prompts) // 7)]]
        count, seeds = CHECKED_COMPLETIONS // len(probes), range(len(probes))
        with weights.as_reference():
            self.sync_weights(weights)
            # With top_k=1 a token's processed probability is 1, or one over the number of tokens that tie with it.
            [[greedy]] = self._request_completions(prompts[:1], 1, [0], top_k=1)
            if not np.allclose(ties := np.exp(-greedy.token_log_probs), ties.round(), atol=1e-3):
                raise InputError(
                    "start vLLM with --logprobs-mode processed_logprobs, or its sampling cannot be checked"
                )
            self.generate(probes, count, seeds)
        self.sync_weights(weights)
        self.generate(probes, count, seeds)

    def compile_layers(self, layers: CompiledLayers) -> None:
        """vLLM compiles its own model."""

    def sync_weights(self, weights: PolicyWeights) -> None:
        self._weights = weights
        self._adapter = None if weights.is_reference else self._load_adapter(weights)

    def release_memory(self) -> None:
        self.engine.release_memory()

    def count_prompts_per_batch(self, prompts: Sequence[TokenIds], count: int) -> int:
        return max(1, COMPLETIONS_PER_SHARD // count)

    def generate(self, prompts: Sequence[TokenIds], count: int, seeds: Sequence[int]) -> list[list[Completion]]:
        groups = self._request_completions(prompts, count, seeds)
        if groups and self._adapter not in self._verified_adapters:
            self._verify_log_probs([(p, sample) for p, group in zip(prompts, groups, strict=True) for sample in group])
            self._verified_adapters.add(self._adapter)
        return groups

    def _load_adapter(self, weights: PolicyWeights) -> Path:
        """Return the adapter's directory. Its name follows the weights, as vLLM's prefix cache is keyed by name."""
        sums = torch.stack([weight.sum(dtype=torch.float64) for weight in weights.get_adapter_weights().values()])
        directory = self.adapter_directory / f"mchf-{compute_digest([self.adapter_directory, sums.tolist()])}"
        if directory != (previous := self.engine.adapter):
            with write_into_directory(directory) as temporary_directory:
                weights.save_adapter(temporary_directory)
            self.engine.replace_adapter(directory)
            if previous:
                remove_path(previous)
        return directory

    def _request_completions(
        self, prompts: Sequence[TokenIds], count: int, seeds: Sequence[int], **overrides: Any
    ) -> list[list[Completion]]:
        parameters = {
            "n": count,
            "max_tokens": self.max_length,
            "temperature": self.scorer.network.head.temperature,
            "ignore_eos": True,
            "stop_token_ids": sorted(self.stop_ids),
            "logprobs": 0,
            **UNMODIFIED_SAMPLING,
            **overrides,
        }
        # vLLM adds each completion's index to the seed, within 63 bits.
        requests = [
            SamplingRequest(self._adapter, prompt, parameters | {"seed": seed % 2**62})
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        self.lockstep.wait_for_turn(self.OPERATION)
        groups = self.engine.sample_choices(requests)
        for prompt, choices in zip(prompts, groups, strict=True):
            self._verify_choices(prompt, count, choices)
        return [[choice.completion for choice in choices] for choices in groups]

    def _verify_choices(self, prompt: TokenIds, count: int, choices: Sequence[Choice]) -> None:
        if len(choices) != count or any(choice.prompt != tuple(prompt) for choice in choices):
            raise InputError("vLLM did not return the prompt's own token ids; it may be truncating prompts")
        for _, (ids, _) in choices:
            has_ended = ids and (ids[-1] in self.stop_ids or len(ids) == self.max_length)
            if not has_ended or self.stop_ids.intersection(ids[:-1]):
                raise InputError(
                    f"vLLM ended a completion after {len(ids)} tokens, at neither a stop token nor "
                    "max_completion_length; start it with --generation-config vllm"
                )

    def _verify_log_probs(self, samples: Samples) -> None:
        """The mean error on vLLM's own samples estimates KL(vLLM, policy), which top-k or top-p increases."""
        samples = samples[:: -(-len(samples) // CHECKED_COMPLETIONS)]
        errors = self._compute_log_prob_errors(samples)
        error, bias, standard_error = np.abs(errors).mean(), errors.mean(), errors.std() / len(errors) ** 0.5
        if not self._weights.is_reference:
            with self._weights.as_reference():
                if 2 * np.abs(self._compute_log_prob_errors(samples)).mean() + MAX_BIAS < error:
                    raise InputError("vLLM samples the reference model, and ignores the adapter that it was given")
        temperature = self.scorer.network.head.temperature
        if not (error * min(1, temperature) < MAX_ERROR and bias < MAX_BIAS + 4 * standard_error):
            raise InputError(
                f"vLLM's log-probabilities differ from the policy's by {error:.3f} per token ({bias:+.3f} on average): "
                "it has another model or adapter, or it truncates the distribution"
            )

    def _compute_log_prob_errors(self, samples: Samples) -> NDArray[np.float32]:
        scorer, sequences = self.scorer, [PromptCompletion(prompt, sample.ids) for prompt, sample in samples]
        if max(max(sample.ids) for _, sample in samples) >= len(scorer.network.head.projection.weight):
            raise InputError("vLLM has another model: it sampled a token id outside the policy's vocabulary")
        pairs = zip(samples, scorer.score_tokens(sequences), strict=True)
        return np.concatenate([sample.token_log_probs - expected.cpu().numpy() for (_, sample), expected in pairs])
