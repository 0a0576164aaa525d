"""Distillation losses. Each maps log-probabilities of shape (prompts, K) to one loss for each prompt."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class TargetBatch(NamedTuple):
    """The pool columns of the same names, each of shape (prompts, K)."""

    log_proposal: Tensor
    log_reference: Tensor
    target: Tensor
    weights: Tensor
    moves: Tensor


def compute_listwise_loss(log_policy: Tensor, batch: TargetBatch) -> Tensor:
    """Cross-entropy between the resampling weights and the policy's importance weights on the same completions."""
    return -(batch.weights * (log_policy - batch.log_proposal).log_softmax(-1)).sum(-1)


def compute_regression_loss(log_policy: Tensor, batch: TargetBatch) -> Tensor:
    """Variance of the residuals, because the target is known only up to a constant for each prompt."""
    return (log_policy - batch.log_reference - batch.target).var(-1, correction=0)


def compute_resample_loss(log_policy: Tensor, batch: TargetBatch) -> Tensor:
    """Negative log-likelihood of the completions that the kernel's sampled transitions selected."""
    return -(batch.moves * log_policy).sum(-1)


LOSSES: dict[str, Callable[[Tensor, TargetBatch], Tensor]] = {
    "listwise": compute_listwise_loss,
    "regression": compute_regression_loss,
    "resample": compute_resample_loss,
}
