"""Judges that represent several voter groups, and the groups' population-weighted vote."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from mchf_llm.data.records import Prompt
from mchf_llm.preference.base import Pair, PreferenceModel
from mchf_llm.preference.rewards.judge import RewardedJudge, split_rewards


class GroupedJudge(PreferenceModel):
    """A judge whose log-odds combine those of several voter groups. Evaluation reports each group's win rate."""

    group_names: Sequence[str]

    @abstractmethod
    def judge_by_group(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        """Compute each group's log-odds of selected pairs.

        Args:
            prompts: Each is a string or a list of chat messages.
            pairs: For each prompt, its completion pairs `(x, y)`.

        Returns:
            For each prompt, a (pairs, groups) tensor with the log-odds that `y` beats `x`.
        """

    @abstractmethod
    def combine_groups(self, log_odds: Tensor) -> Tensor:
        """Combine the groups' log-odds into the judge's.

        Args:
            log_odds: A tensor of shape (..., groups).

        Returns:
            A tensor of shape (...).
        """

    def compute_group_wins(self, log_odds: Tensor) -> Tensor:
        """Convert the groups' log-odds to the values that their win rates average.

        Args:
            log_odds: A tensor of shape (..., groups).

        Returns:
            Values from 0 to 1, of the same shape.
        """
        return log_odds.sigmoid()


def get_group_names(judge: PreferenceModel) -> Sequence[str]:
    base = split_rewards(judge)[0]
    return base.group_names if isinstance(base, GroupedJudge) else ()


def predict_wins(judge: PreferenceModel, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
    """Return, for each prompt, (pairs, 2 + groups): the judge's log-odds and win probability, then each group's wins.

    Reward functions count in the judge's only, since no group's preference includes them.
    """
    base = split_rewards(judge)[0]
    if not isinstance(base, GroupedJudge):
        rows = (row.double() for row in judge.pair_utilities(prompts, pairs))
        return [torch.column_stack([row, judge.win_probability(row)]) for row in rows]
    wins = []
    rewards = [torch.zeros(())] * len(pairs)
    if isinstance(judge, RewardedJudge):
        rewards = judge.compute_reward_differences(prompts, pairs)
    for log_odds, differences in zip(base.judge_by_group(prompts, pairs), rewards, strict=True):
        overall = (base.combine_groups(log_odds) + differences).double()
        group_wins = base.compute_group_wins(log_odds.double())
        wins.append(torch.column_stack([overall, base.win_probability(overall), group_wins]))
    return wins


def compute_vote_log_odds(group_log_odds: Tensor, log_weights: Tensor) -> Tensor:
    """Return `logit(Σ weight · sigmoid(log-odds))` over the last dimension."""
    votes_for, votes_against = ((log_weights + logsigmoid(sign * group_log_odds)).logsumexp(-1) for sign in (1, -1))
    return votes_for - votes_against
