"""The solver on a bounded U that is not antisymmetric."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mchf_llm import InputError, solve
from mchf_llm.chain.resampling import compute_total_variation
from tests.chain.problems import solve_seminorm_program

ITEM_COUNTS, SEEDS = st.integers(2, 7), st.integers(0, 10**6)


def sample_problem(item_count, seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(item_count + 1, item_count, dtype=torch.float64, generator=generator)
    return values[1:], values[0].softmax(0)


@given(ITEM_COUNTS, SEEDS)
def test_seminorm_equals_the_linear_program_optimum(item_count, seed):
    utility, _ = sample_problem(item_count, seed)
    batch = torch.stack([utility, utility.round(), utility - utility.T])
    expected = [solve_seminorm_program(matrix) for matrix in batch]
    assert solve(batch, antisymmetric=False).seminorm.tolist() == pytest.approx(expected, abs=1e-6)


@given(ITEM_COUNTS, SEEDS)
def test_chain_follows_the_kernel_and_satisfies_the_contraction_bound(item_count, seed):
    utility, reference = sample_problem(item_count, seed)
    solution = solve(utility, reference, antisymmetric=False)
    kernel = (utility + reference.log()).softmax(-1)
    torch.testing.assert_close(solution.mchf_iterates(2)[2], reference @ kernel @ kernel)
    torch.testing.assert_close(solution.mchf @ kernel, solution.mchf)
    torch.testing.assert_close(solution.worst_case(reference), (utility @ reference).min())
    assert solution.dobrushin <= solution.contraction_bound + 1e-12
    assert solution.steps_needed() <= solution.steps_bound()


def test_additive_utility_has_seminorm_zero_and_gives_rlhf_in_one_step():
    utility, reference = sample_problem(5, 0)
    reward, row_offsets = utility[:2]
    solution = solve(row_offsets[:, None] + reward, reference, antisymmetric=False)
    assert 0 <= solution.seminorm < 1e-12
    assert solution.residual.abs().max() < 1e-12
    assert solution.steps_bound() == 1
    for actual in (solution.rlhf, solution.mchf, solution.mchf_iterates(1)[1]):
        torch.testing.assert_close(actual, (reference.log() + reward).softmax(0))


def test_first_order_error_is_quadratic_in_the_residual():
    utility, reference = sample_problem(5, 0)
    solutions = [solve(utility[0] + scale * utility, reference, antisymmetric=False) for scale in (2e-3, 1e-3)]
    larger, smaller = (compute_total_variation(solution.mchf, solution.first_order) for solution in solutions)
    assert float(larger / smaller) == pytest.approx(4, abs=0.1)


def test_results_that_need_antisymmetry_raise():
    utility, reference = sample_problem(3, 0)
    with pytest.raises(InputError, match="antisymmetric=False"):
        solve(utility)
    solution = solve(utility, antisymmetric=False)
    assert list(solution.distances) == ["mchf_rlhf"]
    for get_result in (
        lambda: solution.nlhf,
        lambda: solution.cycle,
        lambda: solution.nlhf_iterates(1),
        lambda: solution.exploitability(reference),
        solution.nlhf_steps_bound,
    ):
        with pytest.raises(InputError, match="defined only for an antisymmetric utility"):
            get_result()
