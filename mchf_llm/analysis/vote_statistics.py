"""Log-odds for a set of votes, with bootstrap confidence intervals and a test for preference cycles."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from mchf_llm.chain.solver import Solution
from mchf_llm.chain.votes import (
    VoteCounts,
    compute_deviance,
    compute_smoothed_log_odds,
    fit_bradley_terry,
    simulate_votes,
)
from mchf_llm.data.records import Vote, reject_name_variants
from mchf_llm.errors import InputError

Solver = Callable[[Tensor], Solution]

SIGNIFICANCE_LEVEL = 0.05
# Resamples times matrix elements: the default total, and the maximum in one batch.
DEFAULT_TOTAL_ELEMENTS = 2_500_000
MAX_BATCH_ELEMENTS = 500_000
DEFAULT_RESAMPLE_RANGE = (100, 1000)
MIN_RESAMPLES = 40
MIN_QUESTIONS = 20


class VoteAnalysis:
    """Items are sorted by name. A vote between an item and itself is counted but otherwise ignored.

    Votes on one question are correlated, so with at least `MIN_QUESTIONS` questions the bootstrap resamples questions.
    """

    def __init__(self, votes: Sequence[Vote], max_items: int) -> None:
        self.votes = [vote for vote in votes if vote.model_a != vote.model_b]
        self.self_vote_count = len(votes) - len(self.votes)
        self.names = sorted({name for vote in self.votes for name in (vote.model_a, vote.model_b)})
        if not 2 <= len(self.names) <= max_items:
            raise InputError(f"the votes compare {len(self.names)} items; they must compare 2 to {max_items}")
        reject_name_variants(self.names)
        self._cluster_votes()
        self.counts = self._count_votes(self._multiplicities)
        _, components = connected_components(self.counts.totals.numpy(), directed=False)
        if components.any():
            pair = f"{self.names[0]} with {self.names[components.argmax()]}"
            raise InputError(f"no path of votes connects {pair}; solve each connected group of items separately")
        self.fit = fit_bradley_terry(self.counts)
        self.log_odds = compute_smoothed_log_odds(self.counts, self.fit)

    def _cluster_votes(self) -> None:
        """Set `_clusters`, the vote counts of each distinct resampling unit, and `_multiplicities`, its frequency."""
        indices, size = {name: index for index, name in enumerate(self.names)}, len(self.names)
        questions = {vote.question for vote in self.votes} - {None}
        self.question_count = len(questions) if len(questions) >= MIN_QUESTIONS else 0
        cells = defaultdict(list)
        for vote_index, (model_a, model_b, p_a, question) in enumerate(self.votes):
            key = question if self.question_count and question else vote_index
            cells[key].append((int(2 * p_a) * size + indices[model_a]) * size + indices[model_b])
        multiplicities = Counter(tuple(sorted(cluster)) for cluster in cells.values())
        clusters = sorted(multiplicities)
        rows, columns = zip(*((row, cell) for row, cluster in enumerate(clusters) for cell in cluster), strict=True)
        self._clusters = csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(clusters), 3 * size * size))
        self._multiplicities = np.array([multiplicities[cluster] for cluster in clusters])

    def _count_votes(self, multiplicities: np.ndarray) -> VoteCounts:
        size = len(self.names)
        outcomes = torch.from_numpy(multiplicities @ self._clusters).unflatten(-1, (3, size, size))
        return VoteCounts.from_outcomes(outcomes)

    def _estimate_design_effect(self) -> float:
        """Return the variance of a pair's win rate under clustering, relative to that for independent votes."""
        size, clusters = len(self.names), self._clusters.tocoo()
        outcome, a, b = np.unravel_index(clusters.col, (3, size, size))
        residuals = (outcome / 2 - self.fit.sigmoid().numpy()[b, a]) * np.sign(a - b)
        by_pair = csr_array((clusters.data * residuals, (clusters.row, np.minimum(a, b) * size + np.maximum(a, b))))
        independent_variance = self._multiplicities[clusters.row] @ (clusters.data * residuals**2)
        if not independent_variance:
            return 1.0
        return max(1.0, float(self._multiplicities @ (by_pair**2).sum(1) / independent_variance))

    def build_report(self, solver: Solver, resamples: int | None, seed: int) -> dict[str, Any]:
        totals = self.counts.totals
        if resamples is None:
            resamples = int(np.clip(DEFAULT_TOTAL_ELEMENTS // totals.numel(), *DEFAULT_RESAMPLE_RANGE))
        if 0 < resamples < MIN_RESAMPLES:
            raise InputError(f"resamples is {resamples}; a 95% interval needs at least {MIN_RESAMPLES}, and 0 skips it")
        report = {
            "count": len(self.votes),
            "ties": int(self.counts.ties.sum()) // 2,
            "questions": self.question_count,
            "self_votes": self.self_vote_count,
            "never_compared": (totals == 0).triu(1).nonzero(),
            "unanimous": ((totals > 0) & (self.counts.scores == 0)).nonzero(),
            "resamples": resamples,
        }
        return report | (self._estimate_uncertainty(solver, resamples, seed) if resamples else {})

    def _estimate_uncertainty(self, solver: Solver, resamples: int, seed: int) -> dict[str, Any]:
        generator, max_batch_size = np.random.default_rng(seed), max(1, MAX_BATCH_ELEMENTS // len(self.names) ** 2)
        batches, cluster_count = defaultdict(list), self._multiplicities.sum()
        for start in range(0, resamples, max_batch_size):
            batch_size = min(max_batch_size, resamples - start)
            multiplicities = generator.multinomial(cluster_count, self._multiplicities / cluster_count, batch_size)
            resampled = self._count_votes(multiplicities)
            null = simulate_votes(self.counts, self.fit, batch_size, generator)
            null_fit = fit_bradley_terry(null)
            metrics = {
                **solver(compute_smoothed_log_odds(resampled, fit_bradley_terry(resampled))).laws,
                "deviance": compute_deviance(null, null_fit),
                "seminorm": solver(compute_smoothed_log_odds(null, null_fit)).seminorm,
            }
            for name, values in metrics.items():
                batches[name].append(values)
        samples = {name: torch.cat(values) for name, values in batches.items()}

        # The simulated votes are independent, so their noise is scaled up (the Rao-Scott correction).
        design_effect = self._estimate_design_effect()
        null_deviances = samples.pop("deviance") * design_effect
        null_seminorms = samples.pop("seminorm") * design_effect**0.5
        exceedance_count = int((null_deviances >= compute_deviance(self.counts, self.fit) - 1e-9).sum())
        p_value = (1 + exceedance_count) / (1 + resamples)
        levels = torch.tensor([SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2], dtype=torch.float64)
        return {
            "intervals": {name: distributions.quantile(levels, dim=0).T for name, distributions in samples.items()},
            "noise_seminorm": null_seminorms.quantile(levels),
            "design_effect": design_effect,
            "p_value": p_value,
            "exceeds_noise": p_value < SIGNIFICANCE_LEVEL,
        }
