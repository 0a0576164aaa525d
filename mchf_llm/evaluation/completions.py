"""Samples and caches the completions of candidate models, with one model in memory at a time."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from mchf_llm.data.chat import encode_prompts
from mchf_llm.data.records import Prompt
from mchf_llm.data.template_date import pin_template_date
from mchf_llm.errors import InputError
from mchf_llm.evaluation.cache import load_or_sample, restore_judge_inputs
from mchf_llm.evaluation.candidates import CandidateModel
from mchf_llm.evaluation.config import EvaluateConfig
from mchf_llm.evaluation.judging import PROMPTS_PER_CALL
from mchf_llm.evaluation.sampling import EvaluationSampler
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import encode_and_filter_prompts
from mchf_llm.policy.reference import ReferenceModel
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.skipping import collect_skipped_prompts
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.runs.fingerprints import compute_key, digest_items
from mchf_llm.utils.distributed import iterate_rank_shards
from mchf_llm.utils.seeding import Stream

logger = logging.getLogger(__name__)

# Increment this when the same model and config would produce different completions.
CACHE_VERSION = 4
CACHE_DIRECTORY = "generations"
CACHE_KEY_FIELDS = ("seed", "bf16", "num_generations", "temperature", "max_completion_length", "max_prompt_length")


def has_cached_completions(output_directory: Path) -> bool:
    return any(output_directory.glob(f"{CACHE_DIRECTORY}/{'?' * 32}.json"))


class CandidateSampler:
    """All models use the same seeds, so one that equals `reference_model` produces identical completions."""

    def __init__(
        self, reference_model: CandidateModel, prompts: Sequence[Prompt], output_directory: Path, args: EvaluateConfig
    ) -> None:
        self.reference_model, self.prompts, self.args = reference_model, prompts, args
        self.cache_directory = output_directory / CACHE_DIRECTORY
        self._template_options = TemplateOptions.from_config(args)
        options = [getattr(args, name) for name in CACHE_KEY_FIELDS]
        self._reference_identity = self._compute_identity(reference_model)
        self._cache_key = compute_key([CACHE_VERSION, self._reference_identity, prompts, options]).hex()

    @cached_property
    def reference_completions(self) -> CompletionSet:
        """Covers only the prompts that fit the reference model."""
        name, identity = self.reference_model.name, self._reference_identity
        return self._load_or_sample(name, identity, lambda: self._sample_reference(1, Stream.EVALUATION, 0))

    def sample_candidate(self, candidate: CandidateModel) -> CompletionSet:
        if (identity := self._compute_identity(candidate)) == self._reference_identity:
            return self.reference_completions
        return self._load_or_sample(candidate.name, identity, lambda: self._sample_and_score(candidate))

    def add_best_of_n_candidate(
        self, size: int, judge: PreferenceModel, completions: dict[str, CompletionSet], details: dict[str, Any]
    ) -> None:
        """Add the entry `best-of-{size}` to `completions` and to `details`."""
        name = f"best-of-{size}"
        samples = self._load_or_sample(name, size, lambda: self._sample_reference(size, Stream.BEST_OF, size))
        with collect_skipped_prompts() as skipped:
            completions[name] = self._select_best_completions(samples, size, judge)
        detail = details.setdefault(name, {"best_of": size})
        # No best completion was selected for these, so they are excluded from the win rates.
        if indices := {index for index, prompt in enumerate(samples.prompts) if prompt in skipped}:
            detail["skipped_prompt_indices"] = sorted(indices.union(detail.get("skipped_prompt_indices", ())))

    def _select_best_completions(self, samples: CompletionSet, size: int, judge: PreferenceModel) -> CompletionSet:
        """Keep the one of every `size` samples with the highest mean log-odds. Its `log_ratio` is the KL bound."""
        kl_bound, count, groups = math.log(size) - (size - 1) / size, self.args.num_generations, []
        description = f"Selecting the best of {size}"
        for shard in iterate_rank_shards(self.args, description, len(samples.prompts), PROMPTS_PER_CALL):
            prompts = [samples.prompts[index] for index in shard for _ in range(count)]
            subsets = [samples.groups[index][i * size : (i + 1) * size] for index in shard for i in range(count)]
            judgments = judge.batch_utilities(prompts, [[sample.text for sample in subset] for subset in subsets])
            selected = [
                subset[int(log_odds.mean(0).argmax())]._replace(log_ratio=kl_bound)
                for subset, log_odds in zip(subsets, judgments, strict=True)
            ]
            groups += [selected[start : start + count] for start in range(0, len(selected), count)]
        return samples._replace(groups=groups)

    def _load_tokenizer(self, candidate: CandidateModel) -> PreTrainedTokenizerBase:
        tokenizer = self._template_options.apply_to(candidate.checkpoint.load_tokenizer())
        return pin_template_date(tokenizer, self.args.template_date)

    def _compute_identity(self, candidate: CandidateModel) -> list[Any]:
        """Return a value that changes with the weights, the tokenizer or the rendered prompts."""
        tokenizer = self._load_tokenizer(candidate)
        tokens = [tokenizer.get_vocab(), tokenizer.eos_token_id, tokenizer.chat_template]
        prompt_ids = encode_prompts(tokenizer, self.prompts)
        return [candidate.checkpoint.compute_fingerprint(), digest_items([*tokens, *prompt_ids])]

    def _load_or_sample(self, name: str, identity: object, sample: Callable[[], CompletionSet]) -> CompletionSet:
        path = self.cache_directory / f"{compute_key([self._cache_key, identity]).hex()[:32]}.json"
        if path.exists():
            logger.info("Reusing the cached completions of %s.", name)
        return restore_judge_inputs(load_or_sample(path, sample, self.args), self.prompts)

    def _sample_reference(self, multiplier: int, stream: Stream, step: int) -> CompletionSet:
        sampler = self._build_sampler(self.reference_model, self.prompts, multiplier)
        return sampler.sample_completions("Sampling the reference model", stream, step, is_reference=True)

    def _sample_and_score(self, candidate: CandidateModel) -> CompletionSet:
        prompts, description = self.reference_completions.prompts, f"Scoring {candidate.name}"
        sampler, reference_tokenizer = (
            self._build_sampler(candidate, prompts),
            self._load_tokenizer(self.reference_model),
        )
        if len(sampler.prompts) < len(prompts):
            raise InputError(f"some prompts fit the reference model but not {candidate.name}; lower max_prompt_length")
        completions = sampler.sample_completions(f"Sampling {candidate.name}", Stream.EVALUATION, 0)
        if sampler.policy.tokenizer.get_vocab() != reference_tokenizer.get_vocab():
            groups = [[completion._replace(log_ratio=None) for completion in group] for group in completions.groups]
            return completions._replace(groups=groups)
        base = candidate.checkpoint.base
        adapts_reference = candidate.run and base and base.compute_fingerprint() == self._reference_identity[0]
        prompt_ids = [prompt.ids for prompt in sampler.prompts]
        if adapts_reference and prompt_ids == encode_prompts(reference_tokenizer, prompts):
            with sampler.policy.as_reference():
                return sampler.subtract_reference_log_probs(description, completions)
        # Free the candidate before the reference model is loaded.
        del sampler
        return self._build_sampler(self.reference_model, prompts).subtract_reference_log_probs(description, completions)

    def _build_sampler(
        self, candidate: CandidateModel, prompts: Sequence[Prompt], multiplier: int = 1
    ) -> EvaluationSampler:
        args = self.args
        loaded = ReferenceModel(candidate.checkpoint, args.dtype, self._load_tokenizer(candidate))
        policy = Policy.from_config(loaded.model.to(args.device), loaded.tokenizer, args)
        # `max_prompt_length` counts the reference model's tokens. Another tokenizer may produce more.
        max_prompt_length = args.max_prompt_length if candidate is self.reference_model else None
        encoded_prompts = encode_and_filter_prompts(policy, prompts, max_prompt_length, "given")
        return EvaluationSampler(policy, encoded_prompts, multiplier * args.num_generations, args)
