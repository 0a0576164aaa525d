"""Policy update rules.

A rule takes a `State` and returns `log(next policy / ref)` for each completion, up to a constant. The result is an
estimate on a sampled pool, and exact if the pool enumerates a finite space.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class State(NamedTuple):
    """The input of a rule: for one prompt, n completions sampled from a proposal q, and m reference completions.

    A rule is a function that takes a `State` and returns `log(next policy / ref)` for each of the n completions, up to
    an additive constant. Leading dimensions of every tensor are batch dimensions.

    Args:
        utility: U among the completions, of shape `(..., n, n)`. `utility[..., i, j] > 0` means that j beats i.
        log_ratio: `log(policy / ref)` of each completion, of shape `(..., n)`.
        log_base: `log(ref / q)` of each completion, of shape `(..., n)`: its log importance weight for `ref`.
        reference_utility: U of each completion over each reference completion, of shape `(..., m, n)`. With the mixture
            proposal, the reference completions are the n completions themselves.
        reference_weights: The normalized weights under which the reference completions represent `ref`, of shape
            `(..., m)`.
    """

    utility: Tensor
    log_ratio: Tensor
    log_base: Tensor
    reference_utility: Tensor
    reference_weights: Tensor

    @property
    def log_policy_weights(self) -> Tensor:
        """The logarithm of `policy_weights`."""
        return (self.log_ratio + self.log_base).log_softmax(-1)

    @property
    def policy_weights(self) -> Tensor:
        """The self-normalized importance weights `policy / q` of the completions, of shape `(..., n)`."""
        return self.log_policy_weights.exp()

    def at(self, log_ratio: Tensor) -> "State":
        """Return the state of the same completions under another policy.

        Args:
            log_ratio: `log(policy / ref)` of the other policy, up to a constant, such as the result of a rule.

        Returns:
            A copy of this state with `log_ratio` replaced.
        """
        return self._replace(log_ratio=log_ratio)


Rule = Callable[[State], Tensor]


def compute_advantage(weights: Tensor, utility: Tensor) -> Tensor:
    """Return the mean U of each completion (column) over the rows of `utility`, weighted by `weights`."""
    return (weights[..., None, :] @ utility)[..., 0, :]


def mchf(state: State) -> Tensor:
    """Apply one step of the kernel `P(x, y) = exp(U(x, y)) ref(y) / Z(x)`.

    Args:
        state: The pool under the current policy.

    Returns:
        `log(next policy / ref)` of each completion, up to a constant.
    """
    log_normalizer = (state.reference_weights.log()[..., None] - state.reference_utility).logsumexp(-2)
    return (state.utility + (state.log_policy_weights - log_normalizer)[..., None]).logsumexp(-2)


def nlhf(state: State, step_size: float | Tensor) -> Tensor:
    """Apply one step of mirror descent towards the Nash equilibrium.

    Args:
        state: The pool under the current policy.
        step_size: The step size η, from 0 to 1. A step size of 1 gives the KL-regularized best response.

    Returns:
        `log(next policy / ref)` of each completion, up to a constant.
    """
    return (1 - step_size) * state.log_ratio + step_size * compute_advantage(state.policy_weights, state.utility)


def rlhf(state: State) -> Tensor:
    """Compute the KL-regularized optimum of the column-sum reward `f(y) = E_{x ~ ref} U(x, y)`.

    Args:
        state: The pool. The result does not depend on the current policy.

    Returns:
        `log(next policy / ref)` of each completion, up to a constant.
    """
    return compute_advantage(state.reference_weights, state.reference_utility)


def sppo(state: State) -> Tensor:
    """Apply one step of self-play preference optimization (Wu et al.), which has no KL penalty towards `ref`.

    The iterates do not converge if U has preference cycles.

    Args:
        state: The pool under the current policy.

    Returns:
        `log(next policy / ref)` of each completion, up to a constant.
    """
    return state.log_ratio + compute_advantage(state.policy_weights, state.utility)


def repeat_rule(rule: Rule, times: int) -> Rule:
    """Return the rule that applies `rule` `times` times on the same pool."""

    def apply_repeatedly(state: State) -> Tensor:
        for _ in range(times):
            state = state.at(rule(state))
        return state.log_ratio

    return apply_repeatedly
