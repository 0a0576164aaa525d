import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mchf_llm.chain.links import compute_utility
from mchf_llm.chain.resampling import (
    build_pool_state,
    compute_effective_sample_size,
    compute_log_kernel,
    compute_total_variation,
    sample_transitions,
)
from mchf_llm.chain.rules import State, mchf
from mchf_llm.chain.seminorm import compute_seminorm, find_strongest_cycle
from mchf_llm.chain.solver import solve
from tests.chain.problems import generate_problems, sample_antisymmetric, solve_seminorm_program


def build_exact_state(utility, policy, reference):
    return State(utility, (policy / reference).log(), reference.log(), utility, reference)


def apply_mchf(utility, policy, reference):
    return reference * mchf(build_exact_state(utility, policy, reference)).exp()


@given(generate_problems())
def test_mchf_rule_equals_one_kernel_step(problem):
    utility, policy, reference = problem
    kernel = utility.exp() * reference
    torch.testing.assert_close(apply_mchf(*problem), policy @ (kernel / kernel.sum(1, keepdim=True)))


@given(generate_problems())
def test_reward_gives_the_rlhf_distribution_in_one_step(problem):
    utility, policy, reference = problem
    reward = utility[0]
    expected = (reference.log() + reward).softmax(0)
    torch.testing.assert_close(apply_mchf(reward[None, :] - reward[:, None], policy, reference), expected)


@given(generate_problems())
def test_chain_satisfies_the_contraction_bound(problem):
    utility, policy, reference = problem
    seminorm = float(compute_seminorm(utility))
    after = (apply_mchf(utility, policy, reference) - apply_mchf(utility, reference, reference)).abs().sum()
    assert after <= min(1 - np.exp(-2 * seminorm), seminorm) * (policy - reference).abs().sum() + 1e-12


@given(generate_problems())
def test_seminorm_equals_the_linear_program_optimum(problem):
    utility = problem[0]
    expected = solve_seminorm_program(utility)
    actual = compute_seminorm(torch.stack([utility, 2 * utility]))
    assert actual.tolist() == pytest.approx([expected, 2 * expected], abs=1e-6)


@given(generate_problems())
def test_strongest_cycle_mean_equals_the_seminorm(problem):
    utility = problem[0]
    cycle = find_strongest_cycle(utility)
    assert len(set(cycle)) == len(cycle)
    assert (len(cycle) >= 3) == (len(utility) >= 3)
    mean = utility[cycle, cycle[1:] + cycle[:1]].sum() / max(1, len(cycle))
    assert float(mean) == pytest.approx(float(compute_seminorm(utility)), abs=1e-12)
    assert find_strongest_cycle(utility[0] - utility[0, :, None]) == []


@given(generate_problems())
def test_mirror_descent_contracts_at_its_safe_step_size(problem):
    utility, _, reference = problem
    solution = solve(utility, reference)
    divergences = torch.xlogy(solution.nlhf, solution.nlhf / solution.nlhf_iterates(20)).sum(-1)
    factor = solution.seminorm**2 / (1 + solution.seminorm**2)
    assert (divergences[1:] <= factor * divergences[:-1] + 1e-12).all()


@given(st.integers(4, 8), st.integers(0, 10**6))
def test_methods_agree_to_first_order_in_the_residual(count, seed):
    reference = sample_antisymmetric(count, seed + 1)[0].softmax(0) + 0.1
    base = solve(sample_antisymmetric(count, seed), reference)

    def compute_distances(scale):
        solution = solve(base.utility + (scale - 1) * base.residual, reference)
        chain, descent = solution.mchf_iterates(3), solution.nlhf_iterates(3)
        first_order = [solution.mchf, solution.nlhf, *chain[2:], *descent[2:]]
        return torch.stack([
            compute_total_variation(solution.mchf, solution.rlhf),
            compute_total_variation(solution.mchf, solution.nlhf),
            *(compute_total_variation(distribution, solution.rlhf) for distribution in (chain[1], descent[1])),
            *(compute_total_variation(distribution, solution.first_order) for distribution in first_order),
        ])  # fmt: skip

    orders = (compute_distances(2e-4) / compute_distances(1e-4)).log2().tolist()
    assert orders == pytest.approx([1] + [2] * 9, abs=0.1)


def test_links_convert_log_odds_to_utility():
    log_odds = torch.tensor([0.0, np.log(3)])
    assert compute_utility(log_odds, "logit", 0.5).tolist() == pytest.approx([0, 2 * np.log(3)])
    assert compute_utility(log_odds, "linear", 0.5).tolist() == pytest.approx([0, 0.5])


def test_extreme_utilities_and_long_sequences_give_finite_weights():
    reward = torch.tensor([0.0, 1e4, -1e4], dtype=torch.float64)
    log_ratio = torch.tensor([3000.0, 2000.0, -2.0], dtype=torch.float64)
    state = build_pool_state(reward[None, :] - reward[:, None], log_ratio, -log_ratio)
    weights = state.at(mchf(state)).policy_weights
    assert weights.tolist() == [0, 1, 0]
    assert compute_effective_sample_size(weights) == 1


@given(generate_problems())
def test_sampled_transitions_average_to_the_kernel(problem):
    utility, policy, _ = problem
    count, repeats = len(utility), 500
    uniforms = ((torch.arange(repeats) + 0.5) / repeats)[:, None].expand(repeats, count)
    arrivals = sample_transitions(
        policy.expand(repeats, count), compute_log_kernel(build_exact_state(*problem)).exp(), uniforms
    )
    torch.testing.assert_close(arrivals.mean(0), apply_mchf(*problem), atol=3e-3, rtol=0)
