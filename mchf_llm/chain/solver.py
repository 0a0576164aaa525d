"""Exact solutions of every method on a finite set of items."""

import itertools
import math
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from mchf_llm.chain import limits, markov, rules
from mchf_llm.chain.links import LINKS, compute_utility, is_antisymmetric
from mchf_llm.chain.resampling import apply_pool_kernel, compute_log_kernel, compute_total_variation
from mchf_llm.chain.rules import Rule, State
from mchf_llm.chain.seminorm import (
    compute_contraction_bound,
    compute_general_seminorm,
    compute_safe_step_size,
    compute_seminorm,
    find_strongest_cycle,
)
from mchf_llm.errors import InputError


def solve(
    log_odds: Any, reference: Any = None, *, beta: float = 1.0, link: str = "logit", antisymmetric: bool = True
) -> "Solution":
    """Solve MCHF, NLHF and RLHF exactly on a finite set of n items.

    Args:
        log_odds: An array of shape `(..., n, n)`, where `log_odds[..., i, j] > 0` means that item j beats item i.
            Leading dimensions are batch dimensions.
        reference: A positive weight for each item, of shape `(n,)` or `(..., n)`. The weights are normalized to give
            the reference distribution. Defaults to uniform.
        beta: The KL coefficient, by which U is divided.
        link: "logit" (U is the log-odds) or "linear" (U is the win probability minus 1/2).
        antisymmetric: Whether `log_odds` must be antisymmetric, up to rounding error, which is then removed. If false,
            any finite matrix is used as it is. NLHF, `cycle` and `exploitability` need an antisymmetric matrix.

    Returns:
        A `Solution`, whose results are computed on first access.

    Raises:
        InputError: If an argument has an invalid shape or value.
    """
    if not 0 < beta < math.inf:
        raise InputError(f"beta is {beta}; it must be a number above 0")
    if link not in LINKS:
        raise InputError(f"link is {link!r}; it must be one of {', '.join(LINKS)}")
    matrix = torch.as_tensor(log_odds, dtype=torch.float64)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or not matrix.numel():
        raise InputError(f"log_odds has shape {tuple(matrix.shape)}; it must be square")
    utility = compute_utility(matrix, link, beta)
    if not utility.isfinite().all():
        raise InputError("log_odds / beta contains NaN or infinity; it must be finite")
    if antisymmetric and not is_antisymmetric(matrix):
        raise InputError("log_odds is not antisymmetric: [i, j] must equal -[j, i]; or pass antisymmetric=False")
    weights = torch.as_tensor([1] * matrix.shape[-1] if reference is None else reference, dtype=torch.float64)
    if weights.shape not in (matrix.shape[-1:], matrix.shape[:-1]):
        raise InputError(f"reference has shape {tuple(weights.shape)}, but there are {matrix.shape[-1]} items")
    if not (weights.isfinite() & (weights > 0)).all():
        raise InputError("every weight in reference must be a number above 0")
    distribution = weights.to(utility) / weights.to(utility).sum(-1, keepdim=True)
    return Solution((utility - utility.mT) / 2 if antisymmetric else utility, distribution.expand(matrix.shape[:-1]))


class Solution:
    """The exact results for one utility matrix, or a batch of them, as returned by `solve`.

    Results are float64 tensors, computed on first access. Leading dimensions are batch dimensions, and a distribution
    has shape `(..., n)`. If `is_antisymmetric` is false, the NLHF results, `cycle` and `exploitability` are undefined
    and raise `InputError`.

    Args:
        utility: U after the link and the division by beta, of shape `(..., n, n)`.
        reference: The reference distribution `ref`, of shape `(..., n)`.
    """

    def __init__(self, utility: Tensor, reference: Tensor) -> None:
        self.utility, self.reference = utility, reference
        self._initial_state = State(utility, torch.zeros_like(reference), reference.log(), utility, reference)

    @cached_property
    def is_antisymmetric(self) -> bool:
        """Whether `U(x, y) = −U(y, x)` in every matrix of the batch."""
        return torch.equal(self.utility, -self.utility.mT)

    def _require_antisymmetry(self, result_name: str) -> None:
        if not self.is_antisymmetric:
            raise InputError(f"{result_name} is defined only for an antisymmetric utility, where [i, j] = -[j, i]")

    def _apply_rule(self, rule: Rule) -> Tensor:
        return self._initial_state.at(rule(self._initial_state)).policy_weights

    @property
    def _log_kernel(self) -> Tensor:
        return compute_log_kernel(self._initial_state)

    @cached_property
    def mchf(self) -> Tensor:
        """The stationary distribution of the chain."""
        return self._apply_rule(limits.solve_stationary)

    @cached_property
    def nlhf(self) -> Tensor:
        """The Nash equilibrium. Raises `InputError` if it cannot be certified to a total variation of 1e-7."""
        self._require_antisymmetry("nlhf")
        return self._apply_rule(limits.solve_equilibrium)

    @cached_property
    def rlhf(self) -> Tensor:
        """The KL-regularized optimum of `reward`, proportional to `ref · exp(reward)`."""
        return self._apply_rule(rules.rlhf)

    @property
    def laws(self) -> dict[str, Tensor]:
        """The distribution of each method, under the keys "mchf", "nlhf" (if U is antisymmetric) and "rlhf"."""
        if not self.is_antisymmetric:
            return {"mchf": self.mchf, "rlhf": self.rlhf}
        return {"mchf": self.mchf, "nlhf": self.nlhf, "rlhf": self.rlhf}

    @property
    def distances(self) -> dict[str, Tensor]:
        """The total variation between each pair of methods, under keys such as "mchf_rlhf"."""
        distributions = self.laws
        return {
            f"{first}_{second}": compute_total_variation(distributions[first], distributions[second])
            for first, second in itertools.combinations(distributions, 2)
        }

    @cached_property
    def reward(self) -> Tensor:
        """The column-sum reward `f(y) = E_{x ~ ref} U(x, y)`."""
        return rules.rlhf(self._initial_state)

    @property
    def residual(self) -> Tensor:
        """The part of U that `reward` does not explain: `E(x, y) = U(x, y) − f(y) − g(x)`.

        `g` makes every row of E average to 0 under `ref`. For an antisymmetric U it is `−f`.
        """
        centred = self.utility - self.reward[..., None, :]
        return centred - centred @ self.reference[..., None]

    @cached_property
    def first_order(self) -> Tensor:
        """The approximation to both MCHF and NLHF to first order in `residual`. It can be negative if that is large."""
        correction = rules.compute_advantage(self.rlhf, self.residual)
        return self.rlhf * (1 + correction - (self.rlhf * correction).sum(-1, keepdim=True))

    def iterates(self, rule: Rule, steps: int) -> Tensor:
        """Apply a rule repeatedly, starting from `ref`.

        Args:
            rule: A function from a `State` to `log(next policy / ref)`.
            steps: The number of steps.

        Returns:
            `ref` and the distribution after each step, of shape `(steps + 1, ..., n)`.
        """
        if rule is rules.mchf and not self.is_antisymmetric:
            rule = apply_pool_kernel
        states = [self._initial_state]
        for _ in range(steps):
            states.append(states[-1].at(rule(states[-1])))
        return torch.stack([state.policy_weights for state in states])

    def mchf_iterates(self, steps: int) -> Tensor:
        """Run the chain, starting from `ref`.

        Args:
            steps: The number of steps.

        Returns:
            `ref` and the distribution after each step, of shape `(steps + 1, ..., n)`.
        """
        return self.iterates(rules.mchf, steps)

    def nlhf_iterates(self, steps: int, step_size: float | None = None) -> Tensor:
        """Run mirror descent, starting from `ref`.

        Args:
            steps: The number of steps.
            step_size: The step size η. Defaults to `1 / (1 + L²)`, which guarantees convergence.

        Returns:
            `ref` and the distribution after each step, of shape `(steps + 1, ..., n)`.
        """
        self._require_antisymmetry("nlhf_iterates")
        eta = compute_safe_step_size(self.seminorm)[..., None] if step_size is None else step_size
        return self.iterates(partial(rules.nlhf, step_size=eta), steps)

    @cached_property
    def seminorm(self) -> Tensor:
        """L, the minimum over f and g of `max |U(x, y) − g(x) − f(y)|`. It is 0 if a reward explains U."""
        return compute_seminorm(self.utility) if self.is_antisymmetric else compute_general_seminorm(self.utility)

    @cached_property
    def cycle(self) -> list:
        """The item indices of a cycle along which the mean of U is L, or `[]` if L is 0. Nested lists for a batch."""
        self._require_antisymmetry("cycle")

        def find_cycles(utility: Tensor) -> list:
            return find_strongest_cycle(utility) if utility.ndim == 2 else [find_cycles(matrix) for matrix in utility]

        return find_cycles(self.utility)

    @property
    def cyclic_triples(self) -> Tensor:
        """The number of preference cycles of length 3. L can be positive with none, if the margins are not additive."""
        beats = (self.utility > self.utility.mT).double()
        return (beats @ beats * beats.mT).sum((-2, -1)) / 3

    @property
    def contraction_bound(self) -> Tensor:
        """`min(1 − exp(−2L), L)`, an upper bound on the factor by which one step multiplies a total variation."""
        return compute_contraction_bound(self.seminorm)

    @cached_property
    def dobrushin(self) -> Tensor:
        """The Dobrushin coefficient: the exact worst-case factor by which one step multiplies a total variation."""
        return markov.compute_dobrushin_coefficient(self._log_kernel)

    @cached_property
    def hitting_times(self) -> Tensor:
        """`[..., i, j]` is the mean number of steps from item i to the first visit to item j."""
        return markov.compute_log_hitting_times(self._log_kernel).exp()

    def steps_needed(self, tolerance: float = 0.01) -> Tensor:
        """Count the steps that the chain needs to converge from `ref`.

        Args:
            tolerance: The maximum total variation from the stationary distribution.

        Returns:
            The minimum number of steps, or infinity if it exceeds 2⁵⁰.
        """
        return markov.count_mixing_steps(self._log_kernel, self.reference, self.mchf, tolerance)

    def steps_bound(self, tolerance: float = 0.01) -> Tensor:
        """Bound `steps_needed` by means of `contraction_bound`.

        Args:
            tolerance: The maximum total variation from the stationary distribution.

        Returns:
            A number of steps that is guaranteed to suffice.
        """
        log_factor = torch.minimum(torch.log1p(-torch.exp(-2 * self.seminorm)), self.seminorm.log())
        return _count_contraction_steps(compute_total_variation(self.reference, self.mchf) / tolerance, log_factor)

    def nlhf_steps_bound(self, tolerance: float = 0.01) -> Tensor:
        """Bound the steps that mirror descent needs to converge from `ref` at its default step size.

        Args:
            tolerance: The maximum total variation from the Nash equilibrium.

        Returns:
            A number of steps that is guaranteed to suffice.
        """
        log_factor = torch.log1p(-compute_safe_step_size(self.seminorm))
        return _count_contraction_steps(self.kl(self.nlhf) / (2 * tolerance**2), log_factor)

    def kl(self, law: Tensor) -> Tensor:
        """Compute the KL divergence of a distribution from `ref`.

        Args:
            law: A distribution over the items.

        Returns:
            `KL(law ‖ ref)` in nats.
        """
        return torch.xlogy(law, law / self.reference).sum(-1).clamp(min=0)

    def exploitability(self, law: Tensor) -> Tensor:
        """Compute the payoff of the best response to a distribution, when both players pay their KL from `ref`.

        Args:
            law: A distribution over the items.

        Returns:
            The exploitability, which is 0 only for the Nash equilibrium.
        """
        self._require_antisymmetry("exploitability")
        best_value = (rules.compute_advantage(law, self.utility) + self.reference.log()).logsumexp(-1)
        return (best_value + self.kl(law)).clamp(min=0)

    def worst_case(self, law: Tensor) -> Tensor:
        """Compute the worst-case utility of a distribution.

        Args:
            law: A distribution over the items.

        Returns:
            The minimum over items x of `E_{y ~ law} U(x, y)`.
        """
        return rules.compute_advantage(law, self.utility.mT).amin(-1)


def _count_contraction_steps(ratio: Tensor, log_factor: Tensor) -> Tensor:
    """Return how many multiplications by `exp(log_factor)` reduce `ratio` to at most 1."""
    return torch.where(ratio > 1, (ratio.log() / log_factor.abs()).ceil().clamp(min=1), 0)
