"""Link functions from a judge's log-odds to the utility U."""

from collections.abc import Callable

import torch
from torch import Tensor

ANTISYMMETRY_TOLERANCE = 1e-3
LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "logit": lambda log_odds: log_odds,
    "linear": lambda log_odds: log_odds.sigmoid() - 0.5,
}


def compute_utility(log_odds: Tensor, link: str, beta: float) -> Tensor:
    return LINKS[link](log_odds.double()) / beta


def is_antisymmetric(log_odds: Tensor) -> bool:
    """Return whether `log_odds` is antisymmetric up to the rounding error of a judge or a printed table."""
    expected, tolerance = -log_odds.mT, ANTISYMMETRY_TOLERANCE
    # Most judges are exactly antisymmetric, and `equal` is several times faster than `allclose`.
    return torch.equal(log_odds, expected) or torch.allclose(log_odds, expected, rtol=tolerance, atol=tolerance)
