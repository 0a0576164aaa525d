"""Self-normalized importance resampling: a distribution represented by K weighted samples."""

import torch
from torch import Tensor

from mchf_llm.chain.rules import State


def build_pool_state(utility: Tensor, log_ratio: Tensor, log_base: Tensor) -> State:
    """Build the state of a pool whose first n completions are samples of q.

    If `utility` has n more, they are unweighted samples of `ref`. Otherwise the n represent `ref` with weights `ref/q`.
    """
    count = log_ratio.shape[-1]
    weights = log_base.softmax(-1) if utility.shape[-1] == count else torch.full_like(log_ratio, 1 / count)
    return State(utility[..., :count, :count], log_ratio, log_base, utility[..., -count:, :count], weights)


def compute_log_kernel(state: State) -> Tensor:
    """Return the log kernel on the pool: row i is the distribution of a transition from completion i."""
    return (state.utility + state.log_base[..., None, :]).log_softmax(-1)


def apply_pool_kernel(state: State) -> Tensor:
    """A rule: one step of the kernel on the pool. Unlike `rules.mchf`, it does not assume an antisymmetric U."""
    return (state.log_policy_weights[..., None] + compute_log_kernel(state)).logsumexp(-2) - state.log_base


def sample_categorical(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Sample an index from each distribution by inverse transform sampling, with one uniform number each."""
    return (probabilities.cumsum(-1) <= uniforms[..., None]).sum(-1).clamp(max=probabilities.shape[-1] - 1)


def sample_transitions(weights: Tensor, kernel: Tensor, uniforms: Tensor) -> Tensor:
    """Sample one transition from each completion, and return the total of `weights` that arrives at each."""
    return torch.zeros_like(weights).scatter_add(-1, sample_categorical(kernel, uniforms), weights)


def compute_effective_sample_size(weights: Tensor) -> Tensor:
    """Return Kish's effective sample size: 1 if one sample has all the weight, and K if the weights are uniform."""
    return 1 / weights.square().sum(-1)


def estimate_resampling_bias(weights: Tensor) -> Tensor:
    """Estimate a bound on the total variation between one of K samples, chosen by weight, and the target.

    By Jensen's inequality it is at most `c / (c + K)`, where c is the chi-squared divergence of the target from the
    proposal. c is estimated from `weights`, and is too low if the samples miss a rare completion of large weight.
    """
    count = weights.shape[-1]
    divergence = (count / compute_effective_sample_size(weights) - 1).clamp(min=0)
    return divergence / (divergence + count)


def compute_total_variation(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).abs().sum(-1) / 2


def compute_squared_hellinger(first: Tensor, second: Tensor) -> Tensor:
    """Return a distance from 0 to 1. For close distributions it is a quarter of the KL divergence."""
    return (first.sqrt() - second.sqrt()).square().sum(-1) / 2
