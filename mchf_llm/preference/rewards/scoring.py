"""The weighted sum of reward functions and penalties, and its conversion to log-odds."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TrainerState

from mchf_llm.data.records import Prompt
from mchf_llm.errors import InputError
from mchf_llm.preference.rewards.function import RewardFunction
from mchf_llm.runs.completions import SampledCompletion

logger = logging.getLogger(__name__)


class Scores(NamedTuple):
    """`values` is completions × `RewardScorer.names`, unweighted, with NaN for None.

    `metrics` and `extra` hold what the functions passed to `log_metric` and `log_extra`.
    """

    values: Tensor
    metrics: dict[str, float]
    extra: dict[str, list[Any]]


class RewardScorer:
    """`step_count` is the `max_steps` of the `trainer_state` that the functions receive."""

    def __init__(
        self,
        functions: Sequence[RewardFunction],
        weights: Sequence[float] | None = None,
        length_penalty: float | None = None,
        missing_eos_penalty: float | None = None,
        step_count: int = 1,
    ) -> None:
        weights = [1.0] * len(functions) if weights is None else weights
        if len(weights) != len(functions) or not all(map(math.isfinite, weights)):
            raise InputError(
                f"reward_weights is {list(weights)}; it must have one finite number for each of the "
                f"{len(functions)} reward_funcs"
            )
        self.functions, self.weights, self.step_count = (
            functions,
            torch.tensor(weights, dtype=torch.float64),
            step_count,
        )
        self._length_penalty, self._missing_eos_penalty = length_penalty, missing_eos_penalty
        penalties = {"length_penalty": length_penalty, "missing_eos_penalty": missing_eos_penalty}
        names = [*(function.name for function in functions), *filter(penalties.get, penalties)]
        self.names = [
            f"{name}_{names[: index + 1].count(name)}" if name in names[:index] else name
            for index, name in enumerate(names)
        ]
        self._has_warned = False

    def score_completions(
        self, prompts: Sequence[Prompt], completions: Sequence[str], finished_steps: int | None = None
    ) -> Scores:
        """Call each function once, with one prompt for each completion. Async functions run concurrently.

        By default `trainer_state` is that of the end of training, so that all evaluations use the same rewards.
        """
        samples = [completion for completion in completions if isinstance(completion, SampledCompletion)]
        if len(samples) < len(completions):
            raise InputError(
                "reward_funcs need token ids, which an earlier release did not store for this run's "
                "reference_completions; choose a new output_dir"
            )
        metrics: dict[str, list[float]] = defaultdict(list)
        extra: dict[str, list[Any]] = {}
        global_step = self.step_count if finished_steps is None else finished_steps
        context = {
            "trainer_state": TrainerState(global_step=global_step, max_steps=self.step_count),
            "log_metric": lambda name, value: metrics[name].append(float(value)),
            "log_extra": lambda column, values: extra.setdefault(column, []).extend(values),
        }
        calls = [function.start_call(prompts, samples, context) for function in self.functions]
        columns = [wait_for_rewards() for wait_for_rewards in calls]
        if self._length_penalty:
            columns.append([-self._length_penalty * len(sample.ids) for sample in samples])
        if self._missing_eos_penalty:
            columns.append([0.0 if sample.finished else -self._missing_eos_penalty for sample in samples])
        values = torch.tensor(columns, dtype=torch.float64).T
        self._warn_if_unscored(values, samples)
        return Scores(values, {name: fmean(logged) for name, logged in metrics.items()}, extra)

    def compute_log_odds(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the total reward of `second` minus that of `first`. Both are `Scores.values`, and broadcast.

        As in TRL, None counts as 0, and a completion with only None has no advantage: its rewards tie with any.
        """
        count = len(self.functions)
        rewards = (second[..., :count] * self.weights).nansum(-1) - (first[..., :count] * self.weights).nansum(-1)
        is_unscored = self._find_unscored(first) | self._find_unscored(second)
        return rewards.masked_fill(is_unscored, 0) + (second[..., count:].sum(-1) - first[..., count:].sum(-1))

    def _find_unscored(self, values: Tensor) -> Tensor:
        return values[..., : len(self.functions)].isnan().all(-1)

    def _warn_if_unscored(self, values: Tensor, completions: Sequence[str]) -> None:
        if self.functions and not self._has_warned and (count := int(self._find_unscored(values).sum())):
            self._has_warned = True
            logger.warning(
                "Every reward function returned None for %d of %d completions in a batch, so their rewards tie with "
                "all others (logged only once).",
                *(count, len(completions)),
            )
