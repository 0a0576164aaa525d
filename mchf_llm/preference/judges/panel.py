"""Ensembles of judges."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mchf_llm.data.column_selection import ColumnRequest
from mchf_llm.data.records import Prompt
from mchf_llm.errors import InputError
from mchf_llm.preference.base import Pair, PreferenceModel
from mchf_llm.preference.groups import GroupedJudge
from mchf_llm.preference.judges.function import FunctionJudge, build_column_request
from mchf_llm.preference.skipping import collect_skipped_prompts

Rater = Callable[..., float]


class Panel(GroupedJudge):
    """Combines several judges into one.

    Args:
        judges: The panel's members.
        weights: One positive weight for each judge, rescaled to a mean of 1. Defaults to equal weights.
        combine: "mean" gives the weighted mean of the log-odds. "majority" gives the log-odds of the weighted votes,
            with half a vote added to each side.
        names: A name for each judge, under which evaluation reports its win rate. A name that is None or repeated
            includes the judge's number.
    """

    def __init__(
        self,
        judges: Sequence[PreferenceModel],
        weights: Sequence[float] | None = None,
        combine: str = "mean",
        names: Sequence[str | None] | None = None,
    ) -> None:
        weights = [1.0] * len(judges) if weights is None else weights
        self.validate_config(len(judges), weights, combine)
        self.group_names = _build_member_names([None] * len(judges) if names is None else names, len(judges))
        self.judges, self.is_majority = judges, combine == "majority"
        # Each member removes the reasoning that it does not read.
        self.include_reasoning = any(judge.include_reasoning for judge in judges)
        self.weights = torch.tensor(weights, dtype=torch.float64) * len(judges) / sum(weights)

    @staticmethod
    def validate_config(size: int, weights: Sequence[object], combine: object) -> None:
        """Validate a panel's config before its judges load.

        Args:
            size: The number of judges.
            weights: As in the constructor.
            combine: As in the constructor.

        Raises:
            InputError: The panel is empty, or `weights` or `combine` is invalid.
        """
        if combine not in ("mean", "majority"):
            raise InputError(f"combine is {combine!r}; it must be mean or majority")
        if (
            not size
            or len(weights) != size
            or not all(isinstance(w, int | float) and 0 < w < math.inf for w in weights)
        ):
            raise InputError(
                f"a panel needs one or more judges, each with a weight above 0; got weights={list(weights)}"
            )

    @property
    def networks(self) -> list[torch.nn.Module]:
        return [network for judge in self.judges for network in judge.networks]

    @property
    def column_request(self) -> ColumnRequest:
        return ColumnRequest.merge_requests(judge.column_request for judge in self.judges)

    @property
    def is_reward(self) -> bool:
        return not self.is_majority and all(judge.is_reward for judge in self.judges)

    @property
    def has_pairwise_cost(self) -> bool:
        return any(judge.has_pairwise_cost for judge in self.judges)

    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        by_prompt = self._query_judges(prompts, lambda judge: judge.batch_utilities(prompts, responses))
        return list(map(self.combine_groups, by_prompt))

    def estimate_utilities(
        self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]], comparisons_per_prompt: int
    ) -> list[Tensor]:
        # Each member is imputed separately, so that those without a cost per pair stay exact.
        by_prompt = self._query_judges(
            prompts, lambda judge: judge.estimate_utilities(prompts, responses, comparisons_per_prompt)
        )
        return list(map(self.combine_groups, by_prompt))

    def pair_utilities(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        return list(map(self.combine_groups, self.judge_by_group(prompts, pairs)))

    def judge_by_group(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        return self._query_judges(prompts, lambda judge: judge.pair_utilities(prompts, pairs))

    def _query_judges(
        self, prompts: Sequence[Prompt], query: Callable[[PreferenceModel], list[Tensor]]
    ) -> list[Tensor]:
        """Stack the judges' log-odds in a last dimension. A prompt that one judge skips is skipped by the panel."""
        with collect_skipped_prompts() as skipped:
            by_prompt = zip(*map(query, self.judges), strict=True)
        stacked = [torch.stack(results, -1) for results in by_prompt]
        return [
            torch.zeros_like(log_odds) if prompt in skipped else log_odds
            for prompt, log_odds in zip(prompts, stacked, strict=True)
        ]

    def combine_groups(self, log_odds: Tensor) -> Tensor:
        if not self.is_majority:
            return (log_odds.double() * self.weights).mean(-1).float()
        # Weights such as 0.1 + 0.2 against 0.3 are a tie, and rounding must not break it.
        votes_for, votes_against = (
            ((side > 0) * self.weights).sum(-1).round(decimals=9) for side in (log_odds, -log_odds)
        )
        # Half an extra vote on each side keeps a unanimous judgment finite.
        return ((votes_for + 0.5).log() - (votes_against + 0.5).log()).float()

    def compute_group_wins(self, log_odds: Tensor) -> Tensor:
        if self.is_majority:
            return self.win_probability(log_odds)
        return torch.stack([judge.win_probability(log_odds[..., index]) for index, judge in enumerate(self.judges)], -1)

    def win_probability(self, log_odds: Tensor) -> Tensor:
        """Convert log-odds to the values that a win rate averages.

        Args:
            log_odds: This panel's log-odds, of any shape.

        Returns:
            1, 1/2 or 0 by the sign for a majority panel, and otherwise the sigmoid.
        """
        return (log_odds.sign() + 1) / 2 if self.is_majority else log_odds.sigmoid()


class MajorityJudge(Panel):
    """A majority vote of raters. Each rater votes for the completion of a pair that it scores higher.

    Args:
        raters: Functions `rater(prompt, completion) -> score`. Further parameters receive the columns of those names.
    """

    def __init__(self, raters: Sequence[Rater]) -> None:
        names = [getattr(rater, "__name__", "").removeprefix("<lambda>") for rater in raters]
        super().__init__(list(map(_build_voter, raters)), combine="majority", names=names)


def _build_member_names(names: Sequence[str | None], judge_count: int) -> list[str]:
    if len(names) != judge_count:
        raise InputError(f"names has {len(names)} elements, but the panel has {judge_count} judges; give one for each")
    numbered = [f"{name or 'judge'} {number}" for number, name in enumerate(names, 1)]
    return [
        str(name) if name and [*names, *numbered].count(name) == 1 else numbered[index]
        for index, name in enumerate(names)
    ]


def _build_voter(rater: Rater) -> FunctionJudge:
    def compute_votes(prompt: Prompt, completions: list[str], **columns: Any) -> Tensor:
        scores = torch.tensor([float(rater(prompt, text, **columns)) for text in completions])
        return torch.where(scores == scores[:, None], 0, (scores - scores[:, None]).clamp(-1, 1))

    return FunctionJudge(compute_votes, build_column_request(rater))
