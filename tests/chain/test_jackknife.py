"""Jackknife estimates against the empirical errors of many simulated pools."""

import pytest
import torch

from mchf_llm import solve
from mchf_llm.chain import rules
from mchf_llm.chain.jackknife import correct_weights, estimate_pool_errors
from mchf_llm.chain.resampling import build_pool_state, compute_total_variation
from tests.chain.problems import sample_antisymmetric

POOL_COUNT, ITEM_COUNT = 4000, 12


def sample_pools(solution, policy, pool_size):
    """At the first step, where the policy is `ref`, the samples also serve as the reference samples."""
    torch.manual_seed(0)
    distributions = [policy] if policy is solution.reference else [policy, solution.reference]
    items = torch.cat(
        [
            torch.multinomial(distribution, POOL_COUNT * pool_size, True).view(POOL_COUNT, pool_size)
            for distribution in distributions
        ],
        dim=1,
    )
    log_ratio = (policy / solution.reference).log()[items[:, :pool_size]]
    return items[:, :pool_size], build_pool_state(
        solution.utility[items[:, :, None], items[:, None]], log_ratio, -log_ratio
    )


def fit_tabular_policy(items, weights):
    """Minimize the listwise loss over a tabular policy, starting from the uniform distribution."""

    def sum_by_item(values):
        return torch.bincount(items.flatten(), values.flatten(), ITEM_COUNT)

    logits = torch.zeros(ITEM_COUNT, dtype=torch.float64)
    for _ in range(100):
        logits += (sum_by_item(weights) / sum_by_item(logits[items].softmax(1))).log()
    return logits.softmax(0)


@pytest.mark.parametrize("pool_size", [4, 8])
def test_bias_estimate_is_within_a_factor_of_two_and_a_half(pool_size):
    solution = solve(sample_antisymmetric(ITEM_COUNT))
    items, state = sample_pools(solution, solution.reference, pool_size)
    expected = compute_total_variation(
        fit_tabular_policy(items, state.at(rules.mchf(state)).policy_weights), solution.mchf_iterates(1)[1]
    )
    estimate = estimate_pool_errors(rules.mchf, state).bias.mean()
    print(f"K = {pool_size}: bias {expected:.3f}, estimate {estimate:.3f}")
    assert expected > 0.02
    assert 0.4 < estimate / expected < 2.5


def test_corrected_weights_reduce_the_bias_and_pool_bias_bounds_the_rest():
    solution = solve(sample_antisymmetric(ITEM_COUNT), beta=0.5)
    items, state = sample_pools(solution, solution.reference, 8)
    target = rules.mchf(state)
    uncorrected, corrected = (
        compute_total_variation(fit_tabular_policy(items, weights), solution.mchf_iterates(1)[1])
        for weights in (state.at(target).policy_weights, correct_weights(rules.mchf, state, target, 4))
    )
    assert corrected < 0.75 * uncorrected
    assert corrected < estimate_pool_errors(rules.mchf, state, 4).bias.mean()


def test_jackknife_applies_the_rule_to_at_most_eight_subsets():
    pool_sizes, zeros = [], torch.zeros(1, 2048, dtype=torch.float64)

    def record_pool_size(state):
        pool_sizes.append(state.log_ratio.shape[-1])
        return state.log_ratio

    correct_weights(record_pool_size, build_pool_state(zeros.diag_embed(), zeros, zeros), zeros, 1024)
    assert pool_sizes == [1792] * 8


def test_bias_estimate_is_negligible_for_a_reward_or_a_linear_rule():
    cyclic = solve(sample_antisymmetric(ITEM_COUNT))
    for solution, rule in [(solve(cyclic.utility - cyclic.residual), rules.mchf), (cyclic, rules.rlhf)]:
        for policy in (solution.reference, solution.rlhf):
            assert estimate_pool_errors(rule, sample_pools(solution, policy, 8)[1]).bias.mean() < 0.01


def test_step_kl_is_corrected_for_sampling_noise():
    solution = solve(sample_antisymmetric(ITEM_COUNT), beta=2)
    first, limit = (
        estimate_pool_errors(rules.mchf, sample_pools(solution, distribution, 8)[1])
        for distribution in (solution.reference, solution.mchf)
    )
    expected = float(solution.kl(solution.mchf_iterates(1)[1]))
    assert float(first.step_kl.mean()) == pytest.approx(expected, abs=0.005)
    assert abs(limit.step_kl.mean()) < 0.005 < expected / 2
