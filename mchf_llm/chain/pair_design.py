"""Selection of the ordered pairs to judge: a greedy A-optimal design for the items' rewards and a position bias."""

import numpy as np

from mchf_llm.chain.imputation import POSITION_BIAS_VARIANCES, Array, Judgments, impute_log_odds

# Relative to the variance of one judgment's residual.
REWARD_VARIANCE = 3.0
# An item's importance is multiplied by the exponential of this for each standard deviation of its estimated reward.
IMPORTANCE_EXPONENT = 1.1
# The gain of the pair with the largest estimated margin is divided by the exponential of this.
MARGIN_PENALTY = 1.0
# Random factors of this size break ties, so that rounding errors do not.
TIE_BREAK_SCALE = 1e-6


class PairDesign:
    """Selects pairs in rounds, each after the judgments of the earlier ones. It depends only on them and `seed`."""

    def __init__(self, item_count: int, seed: int) -> None:
        self.item_count = item_count
        self._pairs, self._log_odds = list[tuple[int, int]](), list[float]()
        # The posterior covariance of the rewards and, last, the position bias.
        self._covariance = np.diag([REWARD_VARIANCE] * item_count + [max(POSITION_BIAS_VARIANCES)])
        # 0 for the diagonal and for an ordered pair that has been selected.
        self._factors = 1 + TIE_BREAK_SCALE * np.random.default_rng(seed).random((item_count, item_count))
        np.fill_diagonal(self._factors, 0)

    def select_pairs(self, total_count: int) -> list[tuple[int, int]]:
        """Return the `(first, second)` pairs that raise the number selected to `total_count`, or to all of them."""
        (importance, discounts), start, size = self._compute_priorities(), len(self._pairs), self.item_count
        covariance, factors = self._covariance, self._factors
        while len(self._pairs) < min(total_count, size * (size - 1)):
            # The reduction of the rewards' weighted variances. Their mean is irrelevant and cannot be measured.
            centered = covariance[:size] - covariance[:size].mean(0)
            gains = _evaluate_quadratic_form((centered.T * importance) @ centered)
            gains *= discounts / (1 + _evaluate_quadratic_form(covariance))
            # A second order is selected only once every pair has a first.
            is_candidate = (factors * factors.T if 2 * len(self._pairs) < size * (size - 1) else factors) > 0
            first, second = divmod(int(np.where(is_candidate, gains * factors, -np.inf).argmax()), size)
            column = covariance[second] - covariance[first] + covariance[size]
            covariance -= np.outer(column, column) / (1 + column[second] - column[first] + column[size])
            factors[first, second] = 0
            self._pairs.append((first, second))
        return self._pairs[start:]

    def add_judgments(self, log_odds: list[float]) -> None:
        """Record the log-odds that `second` wins, for each pair of the latest round."""
        self._log_odds += log_odds

    def estimate_log_odds(self) -> Array:
        first, second = np.array(self._pairs, dtype=np.intp).reshape(-1, 2).T
        return impute_log_odds(self.item_count, Judgments(first, second, np.array(self._log_odds)))

    def _compute_priorities(self) -> tuple[Array, Array]:
        """Return a weight for each item and a factor for each pair.

        A target's weight is on the best items, so their errors matter most. A vote between distant items is almost
        certain, so it is less informative than the linear model assumes.
        """
        log_odds = self.estimate_log_odds()
        rewards, margins = log_odds.mean(0), log_odds / (np.abs(log_odds).max() or 1)
        return np.exp(IMPORTANCE_EXPONENT * rewards / (rewards.std() or 1)), np.exp(-MARGIN_PENALTY * margins**2)


def _evaluate_quadratic_form(matrix: Array) -> Array:
    """`[i, j]` is `x @ matrix @ x` for the features of a judgment: −1 for item i, 1 for item j and 1 for the bias."""
    diagonal, bias_row = matrix.diagonal()[:-1], 2 * matrix[-1, :-1]
    return (diagonal - bias_row)[:, None] + (diagonal + bias_row + matrix[-1, -1]) - 2 * matrix[:-1, :-1]
