"""Proposals: the distributions that a step's pool is sampled from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from mchf_llm.runs.pool import ScoredGroup
from mchf_llm.training.sampling import GroupSampler, ReferenceSamples


class Proposal(ABC):
    """Samples a step's groups, with their log-probabilities."""

    def __init__(self, sampler: GroupSampler, references: ReferenceSamples) -> None:
        self.sampler, self.references = sampler, references

    @property
    def reused_indices(self) -> Container[int]:
        """The prompts whose completions and judgments come from an earlier pool, at no cost."""
        return ()

    def sample_first_groups(self, indices: Sequence[int]) -> list[ScoredGroup]:
        """Return the groups of step 1, in which the policy is the reference model."""
        return self.references.get_scored_groups(indices)

    @abstractmethod
    def sample_groups(self, indices: Sequence[int], step: int) -> list[ScoredGroup]:
        """Return the groups of a later step. One that is a `JudgedGroup` is not judged again."""


class PolicyOnlyProposal(Proposal):
    """New samples of the policy, for a method that needs no reference completions."""

    def sample_groups(self, indices: Sequence[int], step: int) -> list[ScoredGroup]:
        groups, log_policy = self.sampler.sample_groups_with_log_probs(indices, step)
        with self.sampler.policy.as_reference():
            log_reference = self.sampler.score_groups(groups)
        return [
            group.with_log_probs(proposal=policy, reference=reference, policy=policy)
            for group, policy, reference in zip(groups, log_policy, log_reference, strict=True)
        ]


class PolicyProposal(PolicyOnlyProposal):
    """New samples of the policy, with the reference completions from which a rule estimates means under `ref`."""

    def sample_groups(self, indices: Sequence[int], step: int) -> list[ScoredGroup]:
        groups = super().sample_groups(indices, step)
        return [
            replace(group, reference_completions=completions)
            for group, completions in zip(groups, self.references.get_completions(indices), strict=True)
        ]


class ReferenceProposal(Proposal):
    """The reference model's samples, scored again under the current policy."""

    @property
    def reused_indices(self) -> Container[int]:
        return self.references

    def sample_groups(self, indices: Sequence[int], step: int) -> list[ScoredGroup]:
        groups = self.references.get_scored_groups(indices)
        return [
            replace(group, log_policy=log_policy)
            for group, log_policy in zip(groups, self.sampler.score_groups(groups), strict=True)
        ]


class MixtureProposal(PolicyOnlyProposal):
    """K new samples of the policy, followed by the K reference samples, weighted by the balance heuristic.

    Every completion counts as a sample of `q = (policy + ref) / 2`, so `policy/q` and `ref/q` are at most 2. Each half
    is scored only under the model that did not sample it.
    """

    def sample_first_groups(self, indices: Sequence[int]) -> list[ScoredGroup]:
        with self.sampler.policy.as_reference():
            groups, log_probs = self.sampler.sample_groups_with_log_probs(indices, 1)
        scored = [
            group.with_log_probs(proposal=values, reference=values, policy=values)
            for group, values in zip(groups, log_probs, strict=True)
        ]
        references = self.references.get_scored_groups(indices)
        return list(map(_join_groups, scored, references, (group.log_reference for group in references)))

    def sample_groups(self, indices: Sequence[int], step: int) -> list[ScoredGroup]:
        groups, references = super().sample_groups(indices, step), self.references.get_scored_groups(indices)
        return list(map(_join_groups, groups, references, self.sampler.score_groups(references)))


def _join_groups(group: ScoredGroup, references: ScoredGroup, references_log_policy: Sequence[float]) -> ScoredGroup:
    log_policy = [*group.log_policy, *references_log_policy]
    log_reference = [*group.log_reference, *references.log_reference]
    return replace(
        group,
        completion_ids=[*group.completion_ids, *references.completion_ids],
        completions=[*group.completions, *references.completions],
        finished=[*group.finished, *references.finished],
        log_proposal=(np.logaddexp(log_policy, log_reference) - math.log(2)).tolist(),
        log_reference=log_reference,
        log_policy=log_policy,
    )


# Keyed by `MCHFConfig.proposal`.
PROPOSALS: dict[str, type[Proposal]] = {
    "mixture": MixtureProposal,
    "policy": PolicyProposal,
    "reference": ReferenceProposal,
}
