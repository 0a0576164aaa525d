"""Imputation of a log-odds matrix from some of its pairs, each judged in one or both orders.

A judgment is modelled as a reward difference, plus a term that is shared by similar pairs, plus a position bias, plus
a residual of its own. The second term and the residuals carry the preference cycles. It is a Gaussian process whose
noise is the residual, and all variances are relative to the residual's.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# Each prompt averages over these variances, weighted by their marginal likelihood.
REWARD_VARIANCES = (0.3, 3.0, 30.0, 1000.0)
SIMILARITY_VARIANCES = (2.0, 8.0)
POSITION_BIAS_VARIANCES = (0.0, 100.0)
# The squared length scale of the similarity between two rows, relative to the mean square of the judgments.
SIMILARITY_SCALE = 1.5


class Judgments(NamedTuple):
    """`log_odds` favour the item `second`, and were judged with the item `first` shown first."""

    first: NDArray[np.intp]
    second: NDArray[np.intp]
    log_odds: Array


def impute_log_odds(item_count: int, judgments: Judgments) -> Array:
    """Return the antisymmetric matrix. A judged pair keeps its mean judgment, less the estimated position bias."""
    if not judgments.log_odds.any():
        return np.zeros((item_count, item_count))
    initial = _predict_matrix(judgments, np.zeros((item_count, item_count)), (0.0,))
    # Items whose rows are close have similar results against any third item, which extends a cycle to its whole class.
    squared_norms = np.square(initial).sum(1)
    distances = squared_norms + squared_norms[:, None] - 2 * initial @ initial.T
    scale = SIMILARITY_SCALE * item_count * np.square(initial[judgments.first, judgments.second]).mean()
    return _predict_matrix(judgments, np.exp(-distances / scale), SIMILARITY_VARIANCES) if scale else initial


def _predict_matrix(judgments: Judgments, similarity: Array, similarity_variances: tuple[float, ...]) -> Array:
    first, second, log_odds = judgments
    identity = np.eye(len(similarity))
    differences = identity[second] - identity[first]
    reward_kernel = differences @ differences.T
    crossed = similarity[np.ix_(first, second)]
    similarity_kernel = similarity[np.ix_(first, first)] * similarity[np.ix_(second, second)] - crossed * crossed.T
    residual_kernel = np.eye(len(log_odds))

    variances = np.array(list(product(REWARD_VARIANCES, similarity_variances, POSITION_BIAS_VARIANCES)))
    coefficients, log_likelihoods = np.empty((len(variances), len(log_odds))), np.empty(len(variances))
    for index, (reward_variance, similarity_variance, bias_variance) in enumerate(variances):
        kernel = (
            reward_variance * reward_kernel + similarity_variance * similarity_kernel + bias_variance + residual_kernel
        )
        coefficients[index] = np.linalg.solve(kernel, log_odds)
        # The residual's variance is profiled out.
        fit = len(log_odds) * np.log(log_odds @ coefficients[index])
        log_likelihoods[index] = -(fit + np.linalg.slogdet(kernel)[1]) / 2
    weighted = np.exp(log_likelihoods - np.logaddexp.reduce(log_likelihoods))[:, None] * coefficients
    reward_coefficients, similarity_coefficients, bias_coefficients = variances.T @ weighted

    rewards = reward_coefficients @ differences
    shared = similarity @ _scatter_pairs(judgments, similarity_coefficients, len(similarity)) @ similarity
    judged = _scatter_pairs(judgments, log_odds - bias_coefficients.sum(), len(similarity))
    counts = _scatter_pairs(judgments, np.ones_like(log_odds), len(similarity))
    counts += counts.T
    judged = (judged - judged.T) / counts.clip(min=1)
    # A largest judgment that occurs repeatedly is a unanimous vote, which no imputed pair can exceed.
    is_bounded = (np.abs(log_odds) == np.abs(log_odds).max()).sum() > 1
    bound = np.abs(judged).max() if is_bounded else np.inf
    return np.where(counts, judged, (rewards - rewards[:, None] + (shared - shared.T)).clip(-bound, bound))


def _scatter_pairs(judgments: Judgments, values: Array, item_count: int) -> Array:
    matrix = np.zeros((item_count, item_count))
    matrix[judgments.first, judgments.second] = values
    return matrix
