"""Recommends a beta: the smallest whose target the default pool still estimates well."""

import math
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from mchf_llm.chain.jackknife import MAX_POOL_BIAS

# The trainer's default `num_generations`. Its pool has twice as many completions.
SAMPLE_COUNT = 8
MIN_EFFECTIVE_SAMPLE_SIZE = 4
# A smaller beta that gains less KL than this only sharpens a target that has already reached the best completions.
MIN_KL_RATIO = 1.1
MIN_KL = 0.01
MAX_BETA_COUNT = 12


def recommend_beta(max_utility: float, forecast_step: Callable[[float], dict[str, float]]) -> dict[str, Any] | None:
    """Lower beta from `max_utility` until a limit is reached. Return None if no such beta moves the policy.

    `forecast_step(beta)` returns "kl", "ess" and "pool_bias".
    """
    if not max_utility > 0:
        return None
    betas = islice(_iterate_round_numbers(max_utility), MAX_BETA_COUNT)
    best_beta, limit = next(betas), "kl"
    best = forecast_step(best_beta)
    for beta in betas:
        forecast = forecast_step(beta)
        exceeded_limits = {
            "pool_bias": forecast["pool_bias"] > MAX_POOL_BIAS,
            "ess": forecast["ess"] < MIN_EFFECTIVE_SAMPLE_SIZE,
            "kl": forecast["kl"] <= MIN_KL_RATIO * best["kl"],
        }
        if any(exceeded_limits.values()):
            limit = next(name for name, is_exceeded in exceeded_limits.items() if is_exceeded)
            break
        best_beta, best = beta, forecast
    if best["kl"] < MIN_KL:
        return None
    pool_metrics = {name: best[name] for name in ("num_generations", "ess", "pool_bias")}
    return {"beta": best_beta, "target_kl": float(f"{best['kl']:.2g}"), **pool_metrics, "limit": limit}


def _iterate_round_numbers(start: float) -> Iterator[float]:
    """Yield the series 5, 2, 1, 0.5, ... in descending order, from its first term below `2.5 * start`."""
    numbers = (float(f"{digit}e{power}") for power in count(math.ceil(math.log10(start)), -1) for digit in (5, 2, 1))
    return (number for number in numbers if number < 2.5 * start)
