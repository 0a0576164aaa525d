"""Jackknife estimates of the error that a finite pool causes in its target, and the correction of its bias.

`sample_count` is K, the number of samples from each sampler. A mixture pool has 2K, and the samples with the same index
in its two halves are excluded together, which keeps the mixture's proportions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mchf_llm.chain.chunking import choose_chunk_size
from mchf_llm.chain.resampling import compute_squared_hellinger, compute_total_variation
from mchf_llm.chain.rules import Rule, State

# A step with a larger `pool_bias` gets a warning, and `diagnose` recommends no beta that would cause one.
MAX_POOL_BIAS = 0.15
MIN_JACKKNIFE_SAMPLES = 3
# A larger pool is divided into this many groups, which are excluded in turn, so the cost is O(K²) and not O(K³).
MAX_JACKKNIFE_GROUPS = 8


class PoolErrors(NamedTuple):
    bias: Tensor
    """The total variation between the expected target of such pools and the exact target."""
    step_kl: Tensor
    """The KL from the policy to its target on the pool, corrected for the pool's sampling noise."""


class WeightErrors(NamedTuple):
    bias: Tensor
    """The bias of each of the target's weights, relative to the exact target's weights on the same pool."""
    noise: Tensor
    """The expected squared Hellinger distance between those two."""


def estimate_weight_errors(rule: Rule, state: State, target: Tensor, sample_count: int) -> WeightErrors:
    """Return estimates for each prompt. `target` is `rule(state)`."""
    bias, noise = torch.zeros_like(target), target.new_zeros(target.shape[:-1])
    for kept in _iterate_subsets(target.shape[-1], sample_count):
        subset = _select_samples(_select_references(state, kept), kept)
        actual, expected = subset.at(rule(subset)).policy_weights, subset.at(target[..., kept]).policy_weights
        bias[..., kept] += actual - expected
        noise += compute_squared_hellinger(actual, expected)
    return WeightErrors(bias, noise)


def correct_weights(rule: Rule, state: State, target: Tensor, sample_count: int) -> Tensor:
    """Return the target's weights without their bias of order 1/K.

    The listwise gradient is linear in the weights, so they are corrected and not their logarithms. The result is
    projected onto the simplex, as a negative weight would make the loss unbounded.
    """
    bias = estimate_weight_errors(rule, state, target, sample_count).bias
    return _project_onto_simplex(state.at(target).policy_weights - bias)


def _project_onto_simplex(values: Tensor) -> Tensor:
    """Return the nearest probability vector in the Euclidean norm."""
    excesses = values.sort(-1, descending=True).values.cumsum(-1) - 1
    threshold = (excesses / torch.arange(1, values.shape[-1] + 1)).amax(-1, keepdim=True)
    return (values - threshold).clamp(min=0)


def estimate_pool_errors(rule: Rule, state: State, sample_count: int | None = None) -> PoolErrors:
    """Return estimates for each prompt. They are noisy individually, so average them over prompts.

    For a mixture pool, `bias` is the size of the correction of `correct_weights`, which exceeds the bias that remains.
    """
    sample_count = sample_count or state.log_ratio.shape[-1]
    if state.log_ratio.ndim == 1:
        return _estimate_chunk(rule, state, sample_count)
    chunks = zip(*(tensor.split(choose_chunk_size(state.utility)) for tensor in state), strict=True)
    estimates = [_estimate_chunk(rule, State(*chunk), sample_count) for chunk in chunks]
    return PoolErrors(*map(torch.cat, zip(*estimates, strict=True)))


def _iterate_subsets(pool_size: int, sample_count: int) -> Iterator[Tensor]:
    """Yield the mask of the samples that remain when each group is excluded."""
    groups = torch.arange(pool_size) % sample_count % MAX_JACKKNIFE_GROUPS
    for excluded in range(min(sample_count, MAX_JACKKNIFE_GROUPS)):
        yield groups != excluded


def _estimate_chunk(rule: Rule, state: State, sample_count: int) -> PoolErrors:
    count, target, weights = state.log_ratio.shape[-1], rule(state), state.policy_weights
    has_separate_references = (state.reference_utility != state.utility).any((-2, -1))[..., None]
    subsets = list(_iterate_subsets(count, sample_count))
    changes = target.new_zeros(len(subsets), *target.shape)
    for kept, change in zip(subsets, changes, strict=True):
        subset = _select_references(state, kept)
        # A sample cannot be excluded from its own target, but the reference sample with the same index can.
        if has_separate_references.any():
            change[..., ~kept] = has_separate_references * _subtract_mean(rule(subset) - target, weights)[..., ~kept]
        subset = _select_samples(subset, kept)
        change[..., kept] = _subtract_mean(rule(subset) - target[..., kept], subset.policy_weights)

    # A bias proportional to 1/K grows by 1/(G − 1) of itself when one of G groups is excluded.
    bias = changes.sum(0)
    noise = (weights * (changes.square().sum(0) - bias.square() / (len(subsets) - 1))).sum(-1)
    variance = (weights * _subtract_mean(target - state.log_ratio, weights).square()).sum(-1)
    next_state = state.at(target)
    kl = (next_state.policy_weights * (next_state.log_policy_weights - state.log_policy_weights)).sum(-1)
    # For a small step, the KL is half the variance.
    kl_per_variance = torch.where(variance > 1e-9, kl / variance, 0.5)
    is_mixture = sample_count < count
    corrected = (
        correct_weights(rule, state, target, sample_count) if is_mixture else state.at(target - bias).policy_weights
    )
    return PoolErrors(
        compute_total_variation(next_state.policy_weights, corrected),
        kl_per_variance * (variance - noise) * count / (count - 1),
    )


def _select_references(state: State, kept: Tensor) -> State:
    indices = kept.nonzero()[:, 0]
    weights = _select_columns(state.reference_weights, indices)
    return state._replace(
        reference_utility=state.reference_utility.index_select(-2, indices),
        reference_weights=weights / weights.sum(-1, True),
    )


def _select_samples(state: State, kept: Tensor) -> State:
    indices = kept.nonzero()[:, 0]
    tensors = (state.utility.index_select(-2, indices), state.log_ratio, state.log_base, state.reference_utility)
    return State._make([*(_select_columns(tensor, indices) for tensor in tensors), state.reference_weights])


def _select_columns(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[..., indices]`. On a CPU, `gather` is five times faster than indexing the last dimension."""
    return values.gather(-1, indices.expand(*values.shape[:-1], -1))


def _subtract_mean(values: Tensor, weights: Tensor) -> Tensor:
    return values - (weights * values).sum(-1, keepdim=True)
