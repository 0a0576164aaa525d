"""Subsampling a mixture pool to K distinct completions."""

import numpy as np
import pytest
from scipy.special import softmax

from mchf_llm.runs.pool import PoolRow
from mchf_llm.training.subsampling import compute_inclusion_probabilities, subsample_row


def build_row(tokens):
    generator, count = np.random.default_rng(0), len(tokens)
    log_policy, log_reference, target = generator.normal(size=(3, max(tokens) + 1))[:, tokens]
    log_proposal = np.logaddexp(log_policy, log_reference)
    weights = softmax(target + log_reference - log_proposal)
    log_probs = (log_proposal.tolist(), log_reference.tolist(), log_policy.tolist())
    sampled = (0, [], [1], [[token] for token in tokens], [""] * count, [True] * count)
    return PoolRow(*sampled, *log_probs, [], np.zeros((0, 0)), 0.0, target.tolist(), weights, weights, 1.0)


def test_inclusion_probabilities_are_proportional_below_one_and_sum_to_the_count():
    assert compute_inclusion_probabilities(np.array([1.0, 100, 2, 1]), 2) == pytest.approx([0.25, 1, 0.5, 0.25])


def test_row_with_few_distinct_completions_is_unchanged():
    row = build_row([0, 1, 2, 3, 0, 1, 2, 3])
    assert subsample_row(row, 4, [0]) is row


def test_subsampled_weights_are_unbiased_and_consistent_with_the_target():
    tokens = [0, 1, 2, 3, 4, 5, 6, 0]
    row, totals, trial_count = build_row(tokens), np.zeros(7), 1000
    for seed in range(trial_count):
        subsampled = subsample_row(row, 4, [seed])
        kept = [token for [token] in subsampled.completion_ids]
        assert (len(kept), len(set(kept))) == (8, 4)
        log_weights = np.add(subsampled.target, subsampled.log_reference) - subsampled.log_proposal
        np.testing.assert_allclose(subsampled.weights, softmax(log_weights), atol=1e-6)
        totals += np.bincount(kept, subsampled.moves, 7)
    assert totals / trial_count == pytest.approx(np.bincount(tokens, row.moves), abs=0.01)
