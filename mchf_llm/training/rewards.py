"""Rewards in a step's pool: added to the judge's log-odds, stored with each row, and summarized as metrics."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

from torch import Tensor

from mchf_llm.data.records import Prompt
from mchf_llm.preference.rewards.scoring import RewardScorer
from mchf_llm.runs.pool import Pool
from mchf_llm.training.step import Metrics


def compute_group_rewards(
    scorer: RewardScorer, prompts: Sequence[Prompt], groups: Sequence[Sequence[str]], step: int
) -> tuple[Tensor, list[str]]:
    """Return the reward differences within groups of equal size, and each group's value of the pool's `rewards`."""
    size = len(groups[0])
    repeated_prompts = [prompt for prompt in prompts for _ in range(size)]
    scores = scorer.score_completions(repeated_prompts, [text for group in groups for text in group], step - 1)
    values = scores.values.reshape(len(groups), size, -1)
    records = [
        {
            "values": {
                name: [None if math.isnan(value) else value for value in column]
                for name, column in zip(scorer.names, columns, strict=True)
            },
            "extra": {name: column[index * size : (index + 1) * size] for name, column in scores.extra.items()},
            "metrics": {name: value for name, value in scores.metrics.items() if math.isfinite(value)},
        }
        for index, columns in enumerate(values.mT.tolist())
    ]
    log_odds = scorer.compute_log_odds(values[:, :, None], values[:, None])
    return log_odds, [json.dumps(record, default=str) for record in records]


def compute_reward_metrics(pool: Pool, num_generations: int) -> Metrics:
    """Summarize each group's first `num_generations` completions. The others are reference completions."""
    rewards: dict[str, list[float]] = defaultdict(list)
    logged: dict[str, list[float]] = defaultdict(list)
    for record in map(json.loads, filter(None, pool.column("rewards") if pool.has_column("rewards") else ())):
        for name, values in record["values"].items():
            rewards[name] += [value for value in values[:num_generations] if value is not None]
        for name, value in record["metrics"].items():
            logged[name].append(value)
    return {
        f"train_rewards/{name}/{statistic}": function(values) if values else None
        for name, values in rewards.items()
        for statistic, function in (("mean", fmean), ("std", pstdev))
    } | {f"train_rewards/{name}": fmean(values) for name, values in logged.items()}
