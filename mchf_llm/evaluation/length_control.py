"""The win rate that a model would have if its completions were as long as the reference model's.

As in AlpacaEval (Dubois et al.), a logistic regression predicts each judgment from an intercept and the length
difference, and the intercept alone gives the rate. Comparisons among one model's own completions are included without
the intercept. They identify the length effect even when one model's completions are always longer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from mchf_llm.data.reasoning import remove_reasoning
from mchf_llm.evaluation.judging import FloatArray, ModelPair, list_comparisons

# Without smoothing, hard labels that length separates perfectly would have no finite fit.
LABEL_SMOOTHING = 0.01
L2_PENALTY = 1e-5


class PairResult(NamedTuple):
    """The results of `get_pair_lengths` and `judge_pairs` for one model pair."""

    lengths: FloatArray
    wins: FloatArray
    group_wins: FloatArray


def get_pair_lengths(model_pair: ModelPair) -> FloatArray:
    """Return the character counts of both final answers in each comparison, in the order of the flattened wins."""
    first, second = (
        np.array([[len(remove_reasoning(completion.text)) for completion in group] for group in model.groups])
        for model in model_pair
    )
    first_indices, second_indices = np.array(list_comparisons(model_pair), dtype=int).reshape(-1, 2).T
    return np.stack([first[:, first_indices].ravel(), second[:, second_indices].ravel()], axis=1).astype(float)


def estimate_length_controlled_win_rate(between: Sequence[PairResult], within: Sequence[PairResult]) -> float:
    """`between` compares the two models, and `within` compares each model with itself."""
    first, second = np.concatenate([result.lengths for result in (*between, *within)]).T
    wins = np.concatenate([result.wins.ravel() for result in (*between, *within)])
    is_between = np.arange(len(wins)) < sum(len(result.lengths) for result in between)
    difference = (second - first) / (np.sqrt(np.mean((second - first) ** 2)) or 1.0)
    log_ratio = np.log1p(second) - np.log1p(first)
    features = np.stack([is_between, np.sign(difference), np.tanh(difference), difference, log_ratio], axis=1)
    labels = LABEL_SMOOTHING + (1 - 2 * LABEL_SMOOTHING) * wins

    def compute_loss_and_gradient(weights: FloatArray) -> tuple[float, FloatArray]:
        logits = features @ weights
        value = np.mean(np.logaddexp(0, logits) - labels * logits) + L2_PENALTY * weights @ weights / 2
        return float(value), features.T @ (expit(logits) - labels) / len(labels) + L2_PENALTY * weights

    intercept = minimize(compute_loss_and_gradient, np.zeros(features.shape[1]), jac=True, options={"gtol": 1e-8}).x[0]
    return float(np.clip((expit(intercept) - LABEL_SMOOTHING) / (1 - 2 * LABEL_SMOOTHING), 0, 1))
