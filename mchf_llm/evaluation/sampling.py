"""Samples a model's completions of the evaluation prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from mchf_llm.modeling.sequences import Completion
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.runs.completions import CompletionSet, EvaluationCompletion
from mchf_llm.utils.distributed import Process, all_gather_objects, iterate_rank_shards
from mchf_llm.utils.seeding import Stream, derive_seed


class SeededProcess(Process, Protocol):
    seed: int


@dataclass
class EvaluationSampler:
    """Samples `completion_count` completions per prompt, with the weights that `policy` has at each call."""

    policy: Policy
    prompts: Sequence[EncodedPrompt]
    completion_count: int
    args: SeededProcess

    def sample_completions(
        self, description: str, stream: Stream, step: int, is_reference: bool = False
    ) -> CompletionSet:
        """Unless `is_reference`, each `log_ratio` is a log-probability until `subtract_reference_log_probs` runs."""
        policy, count, groups = self.policy, self.completion_count, list[list[EvaluationCompletion]]()
        with policy.lockstep.synchronize_ranks():
            for shard, prompt_ids in self._iterate_shards(description):
                seeds = [derive_seed(self.args.seed, stream, step, index) for index in shard]
                samples = policy.generate(prompt_ids, count, seeds)
                scores = (
                    [[0.0] * count] * len(shard) if is_reference else policy.score_samples(prompt_ids, samples).tolist()
                )
                groups += map(self._build_group, shard, samples, scores)
        stream_name, prompts = f"{self.args.seed} {stream.name} {step}", [prompt.source for prompt in self.prompts]
        return CompletionSet(stream_name, prompts, all_gather_objects(self.args, groups))

    def subtract_reference_log_probs(self, description: str, completions: CompletionSet) -> CompletionSet:
        """Complete each `log_ratio`, using the policy's current weights as the reference model."""
        groups = []
        with self.policy.lockstep.synchronize_ranks():
            for shard, prompt_ids in self._iterate_shards(description):
                shard_groups = completions.groups[shard.start : shard.stop]
                completion_ids = [[completion.ids for completion in group] for group in shard_groups]
                scores = self.policy.score_completions(prompt_ids, completion_ids).tolist()
                for group, row in zip(shard_groups, scores, strict=True):
                    groups.append([
                        completion._replace(log_ratio=completion.log_ratio - score)
                        for completion, score in zip(group, row, strict=True)
                    ])  # fmt: skip
        return completions._replace(groups=all_gather_objects(self.args, groups))

    def _build_group(self, index: int, samples: list[Completion], scores: list[float]) -> list[EvaluationCompletion]:
        completion_ids = [sample.ids for sample in samples]
        texts, finished = self.policy.decoder.decode_group(*self.prompts[index], completion_ids)
        return list(map(EvaluationCompletion, texts, completion_ids, finished, scores))

    def _iterate_shards(self, description: str) -> Iterator[tuple[range, list[tuple[int, ...]]]]:
        shard_size = self.policy.count_prompts_per_batch([prompt.ids for prompt in self.prompts], self.completion_count)
        for shard in iterate_rank_shards(self.args, description, len(self.prompts), shard_size):
            yield shard, [self.prompts[index].ids for index in shard]
