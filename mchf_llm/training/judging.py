"""Judging groups: from a judge's log-odds to each group's utility matrix and seminorm."""

import logging
from collections.abc import Sequence
from itertools import product
from math import ceil, comb

import torch
from torch import Tensor

from mchf_llm.chain.links import compute_utility
from mchf_llm.chain.seminorm import compute_seminorm
from mchf_llm.data.records import Prompt
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.rewards.judge import split_rewards
from mchf_llm.preference.skipping import collect_skipped_prompts
from mchf_llm.runs.pool import JudgedGroup, Judgment, SampledGroup, ScoredGroup
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.rewards import compute_group_rewards

logger = logging.getLogger(__name__)

Texts = Sequence[str]


class AllPairsJudging:
    """Judges every pair among a group's completions and reference completions, or `comparisons_per_prompt`."""

    def __init__(self, judge: PreferenceModel, prompts: Sequence[EncodedPrompt], args: MCHFConfig) -> None:
        self.prompts, self.args = prompts, args
        self.judge, self._scorer = split_rewards(judge)
        self.comparison_limit = args.comparisons_per_prompt if self.judge.has_pairwise_cost else None
        if args.comparisons_per_prompt and not self.comparison_limit:
            logger.warning("comparisons_per_prompt has no effect, because this judge has no cost per pair.")

    def judge_groups(self, groups: Sequence[ScoredGroup], step: int) -> list[JudgedGroup]:
        """Judge those of `groups` that are not judged yet."""
        unjudged = [group for group in groups if not isinstance(group, JudgedGroup)]
        references = [group.reference_completions for group in unjudged]
        judgments = iter(self.compute_judgments(unjudged, references, step) if unjudged else ())
        return [group if isinstance(group, JudgedGroup) else group.with_judgment(next(judgments)) for group in groups]

    def compute_judgments(
        self, groups: Sequence[SampledGroup], references: Sequence[Texts], step: int
    ) -> list[Judgment]:
        """`references` holds each group's reference completions."""
        prompts = [self.prompts[group.prompt_index].source for group in groups]
        with self.judge.load_on_device(), collect_skipped_prompts() as skipped:
            log_odds = self._compute_log_odds(prompts, [group.completions for group in groups], references)
        skipped_flags = [prompt in skipped for prompt in prompts]
        records: Sequence[str | None] = [None] * len(groups)
        if self._scorer:
            texts = [[*group.samples, *reference] for group, reference in zip(groups, references, strict=True)]
            differences, records = compute_group_rewards(self._scorer, prompts, texts, step)
            log_odds = log_odds + differences * ~torch.tensor(skipped_flags)[:, None, None]
        utility = compute_utility(log_odds, self.args.link, self.args.beta)
        count = len(groups[0].completions)
        seminorms = compute_seminorm(utility[:, :count, :count])
        return list(map(Judgment, utility.double().numpy(), seminorms.tolist(), skipped_flags, records))

    def count_judge_calls(self, completions: Texts, references: Texts) -> int:
        """Return the number of pairs of distinct texts that judging one group needs. One order counts as half."""
        pair_count = comb(len(set(map(self.judge.prepare_completion, {*completions, *references}))), 2)
        return min(pair_count, ceil(self.comparison_limit / 2)) if self.comparison_limit else pair_count

    def _compute_log_odds(
        self, prompts: Sequence[Prompt], completions: Sequence[Texts], references: Sequence[Texts]
    ) -> Tensor:
        texts = [[*sampled, *reference] for sampled, reference in zip(completions, references, strict=True)]
        if self.comparison_limit:
            return torch.stack(self.judge.estimate_utilities(prompts, texts, self.comparison_limit))
        return torch.stack(self.judge.batch_utilities(prompts, texts))


class ReferencePairsJudging(AllPairsJudging):
    """Needs only each completion against each reference completion.

    A judge with a cost per pair is asked for no other pair, and the rest of the matrix is NaN.
    """

    @property
    def _exceeds_limit(self) -> bool:
        return bool(self.comparison_limit and self.comparison_limit < 2 * self.args.num_generations**2)

    def count_judge_calls(self, completions: Texts, references: Texts) -> int:
        if self._exceeds_limit:
            return super().count_judge_calls(completions, references)
        pairs = product(*(map(self.judge.prepare_completion, texts) for texts in (references, completions)))
        return len({frozenset(pair) for pair in pairs if pair[0] != pair[1]})

    def _compute_log_odds(
        self, prompts: Sequence[Prompt], completions: Sequence[Texts], references: Sequence[Texts]
    ) -> Tensor:
        if self._exceeds_limit or not self.judge.has_pairwise_cost:
            return super()._compute_log_odds(prompts, completions, references)
        count = self.args.num_generations
        pairs = [list(product(reference, sampled)) for sampled, reference in zip(completions, references, strict=True)]
        log_odds = torch.full((len(prompts), 2 * count, 2 * count), torch.nan)
        log_odds[:, count:, :count] = torch.stack(self.judge.pair_utilities(prompts, pairs)).view(-1, count, count)
        return log_odds
