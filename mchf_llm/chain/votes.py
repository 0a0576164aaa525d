"""Log-odds from vote counts, and the Bradley-Terry null model that tests them for preference cycles."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

MAX_NEWTON_STEPS = 200


class VoteCounts(NamedTuple):
    """`wins[..., i, j]` counts the votes for j over i, and `ties` is symmetric."""

    wins: Tensor
    ties: Tensor

    @classmethod
    def from_outcomes(cls, counts: Tensor) -> "VoteCounts":
        """`counts[..., k, a, b]` counts the votes between a and b that a lost (k = 0), tied (1) or won (2)."""
        b_won, tied, a_won = counts.unbind(-3)
        return cls(b_won + a_won.mT, tied + tied.mT)

    @property
    def scores(self) -> Tensor:
        """The wins, with a tie counted as half."""
        return self.wins + self.ties / 2

    @property
    def totals(self) -> Tensor:
        """The number of votes on each pair."""
        return self.wins + self.wins.mT + self.ties


def fit_bradley_terry(counts: VoteCounts) -> Tensor:
    """Return the log-odds of the maximum-likelihood Bradley-Terry model, by Newton's method.

    As a prior, each item has one tie with an item of reward 0, so that an unbeaten item has a finite reward.
    """
    totals, scores = counts.totals, counts.scores.sum(-2) + 0.5
    rewards = torch.zeros_like(scores)
    for _ in range(MAX_NEWTON_STEPS):
        probabilities, prior_probabilities = (rewards[..., None, :] - rewards[..., None]).sigmoid(), rewards.sigmoid()
        gradient = scores - (totals * probabilities).sum(-2) - prior_probabilities
        variances = totals * probabilities * (1 - probabilities)
        curvature = (variances.sum(-1) + prior_probabilities * (1 - prior_probabilities)).diag_embed() - variances
        step = torch.linalg.solve(curvature, gradient)
        rewards = rewards + step / step.abs().amax(-1, keepdim=True).clamp(min=1)
        if step.abs().max() < 1e-8:
            break
    return rewards[..., None, :] - rewards[..., None]


def compute_smoothed_log_odds(counts: VoteCounts, fit: Tensor) -> Tensor:
    """Return each pair's log-odds after adding one pseudo-vote, split according to the Bradley-Terry `fit`.

    A unanimous pair then has finite log-odds, a pair without votes has those of `fit`, and neither adds a cycle.
    """
    log_scores = torch.logaddexp(counts.scores.log(), logsigmoid(fit))
    return log_scores - log_scores.mT


def compute_deviance(counts: VoteCounts, fit: Tensor) -> Tensor:
    """Return twice the log-likelihood ratio of the saturated model over `fit`."""
    scores = counts.scores
    return 2 * (torch.xlogy(scores, scores / counts.totals.clamp(min=1)) - scores * logsigmoid(fit)).sum((-2, -1))


def simulate_votes(counts: VoteCounts, fit: Tensor, batch_size: int, generator: np.random.Generator) -> VoteCounts:
    """Sample `batch_size` datasets from `fit`, with the vote totals and approximately the tie rates of `counts`."""
    totals, probabilities = counts.totals, fit.sigmoid()
    # A pair with few votes has a noisy tie rate, so it is smoothed with one pseudo-vote at the overall rate.
    tie_rates = (counts.ties + counts.ties.sum() / totals.sum()) / (totals + 1)
    tie_rates = torch.minimum(tie_rates, 2 * torch.minimum(probabilities, probabilities.mT))
    is_compared = totals.triu() > 0
    outcomes = torch.stack([probabilities - tie_rates / 2, probabilities.mT - tie_rates / 2, tie_rates], dim=-1)
    outcomes = outcomes[is_compared].clamp(0, 1)
    samples = generator.multinomial(totals[is_compared].long(), outcomes, (batch_size, len(outcomes)))
    simulated = totals.new_zeros(batch_size, *totals.shape, 3)
    simulated[:, is_compared] = torch.from_numpy(samples).to(totals)
    won, lost, tied = simulated.unbind(-1)
    return VoteCounts(won + lost.mT, tied + tied.mT)
