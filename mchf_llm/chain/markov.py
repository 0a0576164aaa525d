"""Asymptotics of a finite Markov chain with a strictly positive kernel, which is given as its logarithm."""

import torch
from torch import Tensor

from mchf_llm.chain.resampling import compute_total_variation

# If all rows overlap by at least this mass, a linear solve loses at most five digits.
MIN_ROW_OVERLAP = 1e-5
MAX_DOUBLINGS = 50
# The product of two smaller numbers is subnormal, and subnormal arithmetic is about 100 times slower.
MIN_PROBABILITY = 1e-150


def compute_log_stationary(log_kernel: Tensor) -> Tensor:
    kernel = log_kernel.exp()
    is_slow = kernel.amin(-2).sum(-1) < MIN_ROW_OVERLAP
    system = torch.eye(kernel.shape[-1]).to(kernel) - kernel.mT + 1
    log_stationary = torch.linalg.solve_ex(system, torch.ones_like(kernel[..., 0])).result.clamp(min=0).log()
    if is_slow.any():
        # An item's stationary probability is the reciprocal of its mean return time.
        slow_log_kernel = log_kernel[is_slow]
        log_stationary[is_slow] = torch.nn.functional.logsigmoid(
            -(slow_log_kernel + compute_log_hitting_times(slow_log_kernel).mT).logsumexp(-1)
        )
    # One more step makes every probability strictly positive.
    return (log_stationary[..., None] + log_kernel).logsumexp(-2).log_softmax(-1)


def compute_log_hitting_times(log_kernel: Tensor) -> Tensor:
    """`[..., i, j]` is the log of the mean number of steps from i to the first visit to j."""
    return _solve_hitting_times(log_kernel, torch.zeros_like(log_kernel[..., 0]))


def _solve_hitting_times(log_kernel: Tensor, log_durations: Tensor) -> Tensor:
    """Divide and conquer over the targets, in O(n³). A step from i takes `exp(log_durations[i])`."""
    count = log_kernel.shape[-1]
    if count == 1:
        return torch.full_like(log_kernel, -torch.inf)
    first = _solve_for_first_items(log_kernel, log_durations, count // 2)
    last = _solve_for_first_items(log_kernel.flip(-2, -1), log_durations.flip(-1), count - count // 2)
    return torch.cat([first, last.flip(-2, -1)], dim=-1)


def _solve_for_first_items(log_kernel: Tensor, log_durations: Tensor, target_count: int) -> Tensor:
    """Return the log hitting times of the first `target_count` items, by state reduction of the others.

    The algorithm never subtracts, so it stays accurate for a nearly periodic or nearly reducible chain.
    """
    eliminated = []
    for item in range(log_kernel.shape[-1] - 1, target_count - 1, -1):
        log_leaving = log_kernel[..., item, :item].logsumexp(-1, keepdim=True)
        log_exits = log_kernel[..., item, :item] - log_leaving
        log_holding_time = log_durations[..., item:] - log_leaving
        log_entries = log_kernel[..., :item, item]
        log_kernel = torch.logaddexp(log_kernel[..., :item, :item], log_entries[..., None] + log_exits[..., None, :])
        log_durations = torch.logaddexp(log_durations[..., :item], log_entries + log_holding_time)
        eliminated.append((log_exits, log_holding_time))
    times = _solve_hitting_times(log_kernel, log_durations)
    for log_exits, log_holding_time in reversed(eliminated):
        row = torch.logaddexp(log_holding_time, (log_exits[..., None] + times).logsumexp(-2))
        times = torch.cat([times, row[..., None, :]], dim=-2)
    return times


def compute_dobrushin_coefficient(log_kernel: Tensor) -> Tensor:
    """Return the exact contraction factor of one step: the largest total variation between two rows."""
    kernel = log_kernel.exp()
    return (torch.cdist(kernel, kernel, p=1).amax((-2, -1)) / 2).clamp(max=1)


def count_mixing_steps(log_kernel: Tensor, start: Tensor, limit: Tensor, tolerance: float) -> Tensor:
    """Return the minimum number of steps that brings `start` within `tolerance` of `limit`, or infinity above 2⁵⁰."""

    def apply_kernel(distribution: Tensor, kernel: Tensor) -> Tensor:
        return (distribution[..., None, :] @ kernel)[..., 0, :]

    def exceeds_tolerance(distribution: Tensor) -> Tensor:
        return compute_total_variation(distribution, limit) > tolerance

    powers = [log_kernel.exp()]
    while exceeds_tolerance(apply_kernel(start, powers[-1])).any() and len(powers) <= MAX_DOUBLINGS:
        power = powers[-1].masked_fill(powers[-1] < MIN_PROBABILITY, 0)
        squared = power @ power
        powers.append(squared / squared.sum(-1, keepdim=True))
    # The distance never increases, so binary lifting finds the last step that exceeds the tolerance.
    distribution, steps = start, exceeds_tolerance(start).to(start)
    for bit, power in reversed(list(enumerate(powers))):
        advanced = apply_kernel(distribution, power)
        is_too_far = exceeds_tolerance(advanced)
        distribution = torch.where(is_too_far[..., None], advanced, distribution)
        steps = steps + is_too_far * 2**bit
    return steps.masked_fill(exceeds_tolerance(apply_kernel(start, powers[-1])), torch.inf)
