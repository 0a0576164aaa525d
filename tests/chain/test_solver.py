"""The solver against direct linear algebra, with 400 digits where float64 is insufficient."""

import mpmath
import pytest
import torch
from hypothesis import given

from mchf_llm import InputError, solve
from mchf_llm.chain import limits
from mchf_llm.chain.resampling import compute_total_variation
from tests.chain.problems import generate_problems, sample_antisymmetric

ROCK_PAPER_SCISSORS = torch.tensor([[0.0, 1, -1], [-1, 0, 1], [1, -1, 0]], dtype=torch.float64)


def compute_kernel(solution):
    return (solution.utility + solution.reference.log()).softmax(-1)


@mpmath.workdps(400)
def solve_in_high_precision(solution):
    """Return the stationary distribution and the hitting times of item 0."""
    count = len(solution.reference)
    rows = [
        [mpmath.exp(u) * weight for u, weight in zip(row, solution.reference.tolist(), strict=True)]
        for row in solution.utility.tolist()
    ]
    gap = mpmath.eye(count) - mpmath.matrix([[entry / sum(row) for entry in row] for row in rows])
    distribution = mpmath.lu_solve(gap.T + mpmath.ones(count), mpmath.ones(count, 1))
    return list(map(float, distribution)), [0.0, *map(float, mpmath.lu_solve(gap[1:, 1:], mpmath.ones(count - 1, 1)))]


def build_two_cycles():
    """At a small beta the chain is nearly periodic and nearly reducible."""
    return torch.block_diag(ROCK_PAPER_SCISSORS, 1.02 * ROCK_PAPER_SCISSORS) + 0.01 * sample_antisymmetric(6)


@pytest.mark.parametrize("beta", [1, 0.1, 0.02])
@pytest.mark.parametrize(
    "log_odds", [sample_antisymmetric(9), sample_antisymmetric(12, 1), build_two_cycles()], ids=["9", "12", "split"]
)
def test_limits_and_hitting_times_are_exact(log_odds, beta):
    solution = solve(log_odds, torch.arange(len(log_odds)) + 1, beta=beta)
    distribution, times = solve_in_high_precision(solution)
    assert solution.mchf.tolist() == pytest.approx(distribution, abs=1e-10)
    assert solution.hitting_times[:, 0].tolist() == pytest.approx(times, rel=1e-9)
    best_response = (solution.reference.log() + solution.nlhf @ solution.utility).softmax(0)
    assert compute_total_variation(best_response, solution.nlhf) < 1e-9


@given(generate_problems())
def test_iterates_converge_within_the_reported_steps(problem):
    solution = solve(problem[0] / 3, problem[2])
    steps, bound = int(solution.steps_needed(1e-4)), int(solution.nlhf_steps_bound(1e-4))
    distances = compute_total_variation(solution.mchf_iterates(steps), solution.mchf)
    assert distances[-1] <= 1e-4
    assert (distances[:-1] > 1e-4).all()
    assert steps <= solution.steps_bound(1e-4)
    assert compute_total_variation(solution.nlhf_iterates(bound)[-1], solution.nlhf) <= 1e-4


@given(generate_problems())
def test_dobrushin_coefficient_is_the_maximum_row_distance_and_within_the_bound(problem):
    solution = solve(problem[0], problem[2])
    kernel = compute_kernel(solution)
    torch.testing.assert_close(solution.dobrushin, compute_total_variation(kernel[:, None], kernel).max())
    assert solution.dobrushin <= solution.contraction_bound + 1e-12


@given(generate_problems())
def test_hitting_times_satisfy_the_first_step_equations(problem):
    solution = solve(problem[0], problem[2])
    expected = (1 + compute_kernel(solution) @ solution.hitting_times).fill_diagonal_(0)
    torch.testing.assert_close(solution.hitting_times, expected)


@given(generate_problems())
def test_only_the_equilibrium_has_zero_exploitability(problem):
    utility, distribution, reference = problem
    solution = solve(utility, reference)
    best_response = (reference.log() + distribution @ utility).softmax(0)
    gain = distribution @ utility @ best_response - solution.kl(best_response) + solution.kl(distribution)
    torch.testing.assert_close(solution.exploitability(distribution), gain)
    assert solution.exploitability(solution.nlhf) < 1e-12 < gain
    torch.testing.assert_close(solution.worst_case(distribution), (utility @ distribution).min())


def test_results_are_batch_invariant():
    log_odds = sample_antisymmetric(6, batch=(2, 2)) * torch.tensor([[0.0, 0.1], [3, 100]])[..., None, None]
    reference = sample_antisymmetric(6, 1, batch=(2, 2))[..., 0].exp()
    batch = solve(log_odds, reference)
    for index in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        unbatched = solve(log_odds[index], reference[index])
        for name in ("mchf", "nlhf", "rlhf", "first_order", "seminorm", "dobrushin", "hitting_times"):
            torch.testing.assert_close(getattr(batch, name)[index], getattr(unbatched, name))
        assert batch.steps_needed()[index] == unbatched.steps_needed()
        assert batch.cycle[index[0]][index[1]] == unbatched.cycle


def test_steps_needed_is_infinite_for_a_nearly_periodic_chain():
    solution = solve(ROCK_PAPER_SCISSORS, [3, 2, 1], beta=0.001)
    assert solution.mchf.tolist() == pytest.approx([1 / 3] * 3)
    assert solution.steps_needed() == torch.inf
    assert solution.cycle == [0, 1, 2]
    assert solution.cyclic_triples == 1


def test_unconverged_equilibrium_raises(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NEWTON_STEPS", 3)
    with pytest.raises(InputError, match="did not converge"):
        _ = solve(sample_antisymmetric(9), beta=0.02).nlhf
