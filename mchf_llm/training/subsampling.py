"""Importance subsampling of a mixture pool, so that its distillation costs no more than that of K completions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mchf_llm.runs.pool import PoolRow

Array = NDArray[np.float64]
# Gives a completion whose weights have underflowed a positive inclusion probability.
MIN_IMPORTANCE = 1e-9


def compute_inclusion_probabilities(importance: Array, count: int) -> Array:
    """Return `min(1, c * importance)`, with c such that the sum is `count`, which is below `len(importance)`."""
    tail_sums = np.sort(importance).cumsum()[::-1][:count]
    return np.minimum(1, importance * ((count - np.arange(count)) / tail_sums).max())


def subsample_row(row: PoolRow, count: int, seed: Sequence[int]) -> PoolRow:
    """Return `row` with at most `count` distinct completions, and with unbiased Horvitz-Thompson weights.

    A completion is kept with a probability proportional to its weight under the policy plus that under the target.
    Copies of kept completions, which the scorer computes only once, fill the other positions and share their weight.
    Only the columns that a loss reads are updated.
    """
    distinct: dict[tuple[int, ...], int] = {}
    labels = np.array([distinct.setdefault(tuple(ids), len(distinct)) for ids in row.completion_ids])
    if len(distinct) <= count:
        return row
    log_proposal, weights = np.array(row.log_proposal), np.array(row.weights)
    log_ratios = np.array(row.log_policy) - log_proposal
    importance = np.exp(log_ratios - np.logaddexp.reduce(log_ratios)) + weights + MIN_IMPORTANCE
    inclusion = compute_inclusion_probabilities(np.bincount(labels, importance).astype(float), count)
    # Systematic sampling: `count` points at intervals of 1, of which each completion's interval holds at most one.
    points = np.random.default_rng(seed).random() + np.arange(count)
    is_kept = np.zeros(len(distinct), dtype=bool)
    is_kept[inclusion[:-1].cumsum().searchsorted(points, side="right")] = True
    indices = is_kept[labels].nonzero()[0].take(np.arange(len(labels)), mode="wrap")
    divisors = inclusion[labels[indices]] * np.bincount(indices)[indices]
    kept_weights = (weights[indices] + MIN_IMPORTANCE) / divisors
    return replace(
        row,
        completion_ids=[row.completion_ids[index] for index in indices.tolist()],
        log_proposal=(log_proposal[indices] + np.log(divisors)).tolist(),
        log_reference=np.array(row.log_reference)[indices].tolist(),
        target=np.array(row.target)[indices].tolist(),
        weights=(kept_weights / kept_weights.sum()).tolist(),
        moves=(np.array(row.moves)[indices] / divisors).tolist(),
    )
