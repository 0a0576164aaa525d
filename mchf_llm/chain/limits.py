"""Rules that solve directly for the limit of the kernel or of mirror descent on the pool."""

import torch
from torch import Tensor

from mchf_llm.chain import rules
from mchf_llm.chain.markov import compute_log_stationary
from mchf_llm.chain.resampling import compute_log_kernel
from mchf_llm.chain.rules import State
from mchf_llm.errors import InputError

# In total variation. A result must be certified to MAX_ERROR; iteration continues to TARGET_ERROR while it improves.
MAX_ERROR = 1e-7
TARGET_ERROR = 1e-13
MAX_NEWTON_STEPS = 500
MAX_BACKTRACKING_STEPS = 30


def solve_stationary(state: State) -> Tensor:
    """Return the log-ratio of the kernel's stationary distribution."""
    return compute_log_stationary(compute_log_kernel(state)) - state.log_base


def solve_equilibrium(state: State) -> Tensor:
    """Return the log-ratio of the Nash equilibrium, the policy that is its own best response.

    Mirror descent needs about L² steps per digit; Newton's method needs a few in total from a nearby start. So this
    uses continuation: U is scaled down to at most 1, and the solution is tracked as the scale doubles back to 1.
    """
    scale = 1 / state.utility.abs().amax((-2, -1)).clamp(min=1)
    log_ratio = torch.zeros_like(state.log_base)
    previous_error = torch.full_like(scale, torch.inf)
    for _ in range(MAX_NEWTON_STEPS):
        scaled = state._replace(utility=scale[..., None, None] * state.utility, log_ratio=log_ratio)
        log_ratio = _take_newton_step(scaled)
        error = _compute_error_bound(scaled.at(log_ratio))
        is_certified = (scale == 1) & (error <= MAX_ERROR)
        if (is_certified & ((error <= TARGET_ERROR) | (error > previous_error / 2))).all():
            break
        growth = torch.where(error < 0.25, (1 / scale).clamp(max=2), 1)
        scale = torch.where(growth * scale > 1 - 1e-9, 1, growth * scale)
        log_ratio, previous_error = growth[..., None] * log_ratio, error
    if not is_certified.all():
        max_utility = float(state.utility.abs().max())
        raise InputError(
            f"the NLHF equilibrium did not converge, because U / beta reaches {max_utility:.3g}; increase beta"
        )
    return log_ratio


def _compute_gap(state: State) -> Tensor:
    """Return the log-ratio of the best response to the policy minus the policy's own."""
    return rules.nlhf(state, step_size=1) - state.log_ratio


def _compute_error_bound(state: State) -> Tensor:
    """Bound the total variation to the equilibrium, by antisymmetry and Pinsker's inequality."""
    minimum, maximum = _compute_gap(state).aminmax(dim=-1)
    return (maximum - minimum) / 4


def _take_newton_step(state: State) -> Tensor:
    """Return the next log-ratio. A backtracking line search halves the step until the gap does not grow."""
    gap, weights = _compute_gap(state), state.policy_weights
    advantage = rules.compute_advantage(weights, state.utility)
    jacobian = (state.utility.mT - advantage[..., None]) * weights[..., None, :]
    step = torch.linalg.solve_ex(torch.eye(gap.shape[-1]).to(gap) - jacobian, gap).result
    gap_norm = gap.norm(dim=-1, keepdim=True).clamp(min=TARGET_ERROR)
    for _ in range(MAX_BACKTRACKING_STEPS):
        is_worse = _compute_gap(state.at(state.log_ratio + step)).norm(dim=-1, keepdim=True) > gap_norm
        if not is_worse.any():
            break
        step = torch.where(is_worse, step / 2, step)
    return state.log_ratio + step
