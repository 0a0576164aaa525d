"""Metrics that compare the log-odds for `response_a` with the labels, and temperature-scaling calibration."""

import math
from collections.abc import Callable, Sequence

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from mchf_llm.data.records import Comparison

CALIBRATION_BINS = 10
SCALE_BOUNDS = (0.01, 100.0)


def get_label_probabilities(comparisons: Sequence[Comparison]) -> Tensor:
    return torch.tensor([pair.p_a for pair in comparisons])


def compute_pair_metrics(log_odds: Tensor, comparisons: Sequence[Comparison]) -> dict[str, float | None]:
    labels = get_label_probabilities(comparisons)
    length_differences = torch.tensor([len(pair.response_a) - len(pair.response_b) for pair in comparisons])
    return {
        "eval_accuracy": _compute_accuracy(log_odds, labels),
        "eval_log_loss": float(binary_cross_entropy_with_logits(log_odds, labels)),
        "eval_calibration_error": _compute_calibration_error(log_odds, labels),
        "length_baseline_accuracy": _compute_accuracy(length_differences, labels),
        "eval_pairs": len(comparisons),
    }


def _compute_accuracy(margins: Tensor, labels: Tensor) -> float | None:
    """Tied labels are excluded, and a zero margin counts as half correct."""
    agreement = (margins.sign() * (labels - 0.5).sign())[labels != 0.5]
    return float(agreement.mean() + 1) / 2 if len(agreement) else None


def compute_calibration_bins(log_odds: Tensor, labels: Tensor) -> list[dict[str, float]]:
    """Return the predicted winner's predicted and actual win probability in each non-empty confidence bin."""
    predicted, actual = log_odds.abs().sigmoid(), 0.5 + log_odds.sign() * (labels - 0.5)
    bins = ((predicted - 0.5) * 2 * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    return [
        {
            "predicted": float(predicted[in_bin].mean()),
            "actual": float(actual[in_bin].mean()),
            "pairs": int(in_bin.sum()),
        }
        for in_bin in bins == bins.unique()[:, None]
    ]


def _compute_calibration_error(log_odds: Tensor, labels: Tensor) -> float:
    bins = compute_calibration_bins(log_odds, labels)
    return sum(row["pairs"] * abs(row["predicted"] - row["actual"]) for row in bins) / len(labels)


def compute_position_bias(orders: Tensor) -> dict[str, float]:
    """`orders` has shape (pairs, 2): in each order, the log-odds of the completion that is shown first."""
    return {
        "first_wins": float(orders.sign().mean() + 1) / 2,
        "log_odds": float(orders.mean()),
        "flips": float((orders.prod(-1) > 0).float().mean()),
    }


def fit_calibration_scale(
    log_odds: Tensor,
    comparisons: Sequence[Comparison],
    combine: Callable[[Tensor], Tensor] = lambda scaled: scaled,
    prior_std: float = math.inf,
) -> float:
    """Return the scale of the log-odds that minimizes the log loss of `combine(scale * log_odds)`.

    Labels are smoothed as in Platt scaling; otherwise a perfectly classified split would give an infinite scale.
    `prior_std` is that of a normal prior on the scale's logarithm, with a mean of 0.
    """
    pair_count = len(comparisons)
    smoothed = (get_label_probabilities(comparisons).double() * pair_count + 1) / (pair_count + 2)

    def compute_log_loss(scale: float) -> float:
        penalty = (math.log(scale) / prior_std) ** 2 / (2 * pair_count)
        return float(binary_cross_entropy_with_logits(combine(scale * log_odds.double()), smoothed)) + penalty

    return float(minimize_scalar(compute_log_loss, bounds=SCALE_BOUNDS, method="bounded").x)
