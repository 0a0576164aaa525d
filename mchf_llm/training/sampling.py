"""Sampling groups of K completions, from the policy or from the reference model."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mchf_llm.data.records import as_messages
from mchf_llm.modeling.sequences import Completion, TokenIds
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.runs.directory import RunDirectory
from mchf_llm.runs.pool import Pool, SampledGroup, ScoredGroup, read_column
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.shards import Shards
from mchf_llm.utils.distributed import broadcast_object, iterate_rank_shards
from mchf_llm.utils.seeding import Stream, derive_seed

# The step number that seeds the reference model's samples, whichever step first needs them.
REFERENCE_STEP = 0

LogProbs = list[list[float]]


def shuffle_prompt_indices(prompt_count: int, args: MCHFConfig) -> NDArray[np.int64]:
    return np.random.default_rng(derive_seed(args.seed, Stream.PROMPT_ORDER)).permutation(prompt_count)


def select_prompt_indices(step: int, prompt_count: int, args: MCHFConfig) -> list[int]:
    """Return the prompts of `step`. Consecutive steps cycle through one shuffle of the dataset."""
    count = min(args.prompts_per_step or prompt_count, prompt_count)
    order = shuffle_prompt_indices(prompt_count, args)
    return order.take(range((step - 1) * count, step * count), mode="wrap").tolist()


class GroupSampler:
    """Samples and scores with the policy's active weights. An index is a position in `prompts`."""

    def __init__(self, policy: Policy, prompts: Sequence[EncodedPrompt], args: MCHFConfig) -> None:
        self.policy, self.prompts, self.args = policy, prompts, args

    def get_step_indices(self, step: int) -> list[int]:
        """Return the prompts of `step`, longest first, which minimizes padding."""
        indices = select_prompt_indices(step, len(self.prompts), self.args)
        return sorted(indices, key=lambda index: (-len(self.prompts[index].ids), index))

    def iterate_missing_shards(
        self, description: str, shards: Shards, indices: list[int]
    ) -> Iterator[tuple[int, list[int]]]:
        """Yield a shard number and its prompts, for this rank's prompts that are not in `shards` yet.

        A shard's number is the position of its first prompt in `indices`.
        """
        saved = set(broadcast_object(self.args, shards.read_column("prompt_index")))
        shard_size = self.policy.count_prompts_per_batch(self._get_prompt_ids(indices), self.args.num_generations)
        for shard in iterate_rank_shards(self.args, description, len(indices), shard_size):
            if positions := [position for position in shard if indices[position] not in saved]:
                yield positions[0], [indices[position] for position in positions]

    def build_groups(
        self, indices: Sequence[int], completion_ids: Sequence[Sequence[Sequence[int]]]
    ) -> list[SampledGroup]:
        groups = []
        for index, group_ids in zip(indices, completion_ids, strict=True):
            prompt = self.prompts[index]
            texts, finished = self.policy.decoder.decode_group(*prompt, group_ids)
            groups.append(SampledGroup(index, as_messages(prompt.source), prompt.ids, group_ids, texts, finished))
        return groups

    def sample_groups(self, indices: Sequence[int], step: int) -> list[SampledGroup]:
        return self._generate_groups(indices, step)[0]

    def sample_groups_with_log_probs(self, indices: Sequence[int], step: int) -> tuple[list[SampledGroup], LogProbs]:
        groups, samples = self._generate_groups(indices, step)
        return groups, self.policy.score_samples(self._get_prompt_ids(indices), samples).tolist()

    def score_groups(self, groups: Sequence[SampledGroup]) -> LogProbs:
        prompt_ids, completion_ids = [group.prompt_ids for group in groups], [group.completion_ids for group in groups]
        return self.policy.score_completions(prompt_ids, completion_ids).tolist()

    def _generate_groups(self, indices: Sequence[int], step: int) -> tuple[list[SampledGroup], list[list[Completion]]]:
        seeds = [derive_seed(self.args.seed, Stream.POOL, step, index) for index in indices]
        samples = self.policy.generate(self._get_prompt_ids(indices), self.args.num_generations, seeds)
        return self.build_groups(indices, [[sample.ids for sample in group] for group in samples]), samples

    def _get_prompt_ids(self, indices: Sequence[int]) -> list[TokenIds]:
        return [self.prompts[index].ids for index in indices]


class ReferenceSamples:
    """Each prompt's K samples of the reference model.

    They are sampled in the first step that uses the prompt. Later steps read them from that step's pool.
    `index in self` tells whether an earlier pool has them.
    """

    def __init__(self, sampler: GroupSampler) -> None:
        self.sampler = sampler
        self._run_directory = RunDirectory(sampler.args.output_dir)
        self._locations: dict[int, tuple[Pool, int]] = {}
        self._loaded_step_count = 0

    def __contains__(self, index: object) -> bool:
        return index in self._locations

    def load_earlier_pools(self, step: int) -> None:
        """Index the pools of the steps before `step`. The samples of a deleted pool are generated again."""
        for step_directory in map(self._run_directory.get_step_path, range(self._loaded_step_count + 1, step)):
            indices = read_column(step_directory, "prompt_index")
            if set(indices) - self._locations.keys():
                pool = Pool.read(step_directory)
                self._locations = {index: (pool, row) for row, index in enumerate(indices)} | self._locations
        self._loaded_step_count = step - 1

    def get_scored_groups(self, indices: Sequence[int]) -> list[ScoredGroup]:
        """Return the samples as groups whose proposal and policy are the reference model.

        A stored row that consists of them is returned with its judgments.
        """
        groups = {index: group for index in indices if (group := self._read_scored_group(index))}
        if new_indices := [index for index in indices if index not in groups]:
            with self.sampler.policy.as_reference():
                sampled, log_probs = self.sampler.sample_groups_with_log_probs(new_indices, REFERENCE_STEP)
            for new, values in zip(sampled, log_probs, strict=True):
                groups[new.prompt_index] = new.with_log_probs(proposal=values, reference=values, policy=values)
        return [groups[index] for index in indices]

    def sample_new_groups(self, indices: Sequence[int]) -> list[SampledGroup]:
        """Sample, without scoring, for those of `indices` that no earlier pool has."""
        if not (new_indices := self._find_new_indices(indices)):
            return []
        with self.sampler.policy.as_reference():
            return self.sampler.sample_groups(new_indices, REFERENCE_STEP)

    def read_completions(self, index: int) -> Sequence[str]:
        """Return the texts from an earlier pool."""
        pool, position = self._locations[index]
        row = pool.without_utility()[position]
        return (row.reference_completions or row.samples)[-self.sampler.args.num_generations :]

    def get_completions(self, indices: Sequence[int]) -> list[Sequence[str]]:
        """Return the texts alone, which needs no scoring."""
        new = {group.prompt_index: group.samples for group in self.sample_new_groups(indices)}
        return [new[index] if index in new else self.read_completions(index) for index in indices]

    def _read_scored_group(self, index: int) -> ScoredGroup | None:
        """Return None unless an earlier pool has the log-probabilities, which `reference_completions` lack."""
        if index not in self:
            return None
        (pool, position), count = self._locations[index], self.sampler.args.num_generations
        row = pool.without_utility()[position]
        if row.reference_completions or len(row.completions) not in (count, 2 * count):
            return None
        if len(row.completions) == count:
            return pool[position]
        log_probs = row.log_reference[count:]
        sampled = self.sampler.build_groups([index], [row.completion_ids[count:]])[0]
        return sampled.with_log_probs(proposal=log_probs, reference=log_probs, policy=log_probs)

    def _find_new_indices(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if index not in self]
