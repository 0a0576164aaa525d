"""A judge whose log-odds are those of another judge, plus a difference of rewards."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from itertools import chain

import torch
from torch import Tensor, nn

from mchf_llm.data.column_selection import ColumnRequest, get_row_key
from mchf_llm.data.records import Prompt
from mchf_llm.preference.base import Pair, PreferenceModel
from mchf_llm.preference.rewards.scoring import RewardScorer
from mchf_llm.preference.skipping import collect_skipped_prompts


class _IndifferentJudge(PreferenceModel):
    """The base of rewards that are used alone."""

    is_reward = True

    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        return [torch.zeros(len(group), len(group)) for group in responses]

    def win_probability(self, log_odds: Tensor) -> Tensor:
        """Rewards have an arbitrary scale, so the higher one wins."""
        return (log_odds.sign() + 1) / 2


class RewardedJudge(PreferenceModel):
    """Completions must be `SampledCompletion`s. Each distinct one is scored once, however many pairs contain it.

    Training does not use that cache: it takes `base` and `scorer` apart with `split_rewards`.
    """

    def __init__(self, base: PreferenceModel | None, scorer: RewardScorer) -> None:
        self.base, self.scorer = base or _IndifferentJudge(), scorer
        self._values: dict[Hashable, Tensor] = {}

    @property
    def column_request(self) -> ColumnRequest:
        requests = [function.column_request for function in self.scorer.functions]
        return ColumnRequest.merge_requests([self.base.column_request, *requests])

    @property
    def networks(self) -> list[nn.Module]:
        return self.base.networks

    @property
    def is_reward(self) -> bool:
        return self.base.is_reward

    @property
    def has_pairwise_cost(self) -> bool:
        return self.base.has_pairwise_cost

    def load_on_device(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.base.load_on_device()

    def win_probability(self, log_odds: Tensor) -> Tensor:
        return self.base.win_probability(log_odds)

    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        with collect_skipped_prompts() as skipped:
            matrices = self.base.batch_utilities(prompts, responses)
        return [
            matrix if prompt in skipped else matrix + self.scorer.compute_log_odds(values[:, None], values).float()
            for prompt, matrix, values in zip(prompts, matrices, self.score_groups(prompts, responses), strict=True)
        ]

    def batch_utilities(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        """Equal texts are not merged, since their tokens may differ."""
        return self.judge(prompts, responses)

    def pair_utilities(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        with collect_skipped_prompts() as skipped:
            vectors = self.base.pair_utilities(prompts, pairs)
        rows = zip(prompts, vectors, self.compute_reward_differences(prompts, pairs), strict=True)
        return [vector if prompt in skipped else vector + differences for prompt, vector, differences in rows]

    def compute_reward_differences(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        scores = self.score_groups(prompts, [list(chain(*group)) for group in pairs])
        return [self.scorer.compute_log_odds(values[::2], values[1::2]).float() for values in scores]

    def score_groups(self, prompts: Sequence[Prompt], groups: Sequence[Sequence[str]]) -> list[Tensor]:
        """Return each group's `Scores.values`."""
        keys = [
            [(row_key, str(text), tuple(getattr(text, "ids", ()))) for text in group]
            for row_key, group in zip(map(get_row_key, prompts), groups, strict=True)
        ]
        missing = {
            key: (prompt, text)
            for prompt, group, group_keys in zip(prompts, groups, keys, strict=True)
            for key, text in zip(group_keys, group, strict=True)
            if key not in self._values
        }
        if missing:
            missing_prompts, texts = zip(*missing.values(), strict=True)
            self._values.update(zip(missing, self.scorer.score_completions(missing_prompts, texts).values, strict=True))
        return [torch.stack([self._values[key] for key in group_keys]) for group_keys in keys]


def add_rewards(judge: PreferenceModel | None, scorer: RewardScorer) -> PreferenceModel | None:
    return RewardedJudge(judge, scorer) if scorer.names else judge


def split_rewards(judge: PreferenceModel) -> tuple[PreferenceModel, RewardScorer | None]:
    return (judge.base, judge.scorer) if isinstance(judge, RewardedJudge) else (judge, None)
