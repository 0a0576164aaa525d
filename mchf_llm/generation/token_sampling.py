"""Inverse-CDF sampling, which takes one random number per token and so makes samples independent of their batch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mchf_llm.errors import DivergenceError

NON_FINITE_MESSAGE = "the policy's probabilities are not finite; if it was being trained, lower learning_rate"
VOCABULARY_BLOCK_SIZE = 256
_LARGEST_FRACTION = 1 - 2**-23


def generate_uniforms(seed: int, count: int, max_length: int) -> NDArray[np.float32]:
    """Return the random numbers of a prompt's `count` completions, one row each."""
    return np.random.default_rng(seed).random((count, max_length), dtype=np.float32)


def sample_tokens(log_probs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return one token per row and its log-probability.

    A prefix sum over the whole vocabulary is slow and loses precision, so this selects a block, and then a token in it.
    """
    probabilities, vocabulary_size = log_probs.exp(), log_probs.shape[1]
    if vocabulary_size <= VOCABULARY_BLOCK_SIZE:
        tokens, _ = _invert_cdf(probabilities, uniforms[:, None])
        return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]
    if padding := -vocabulary_size % VOCABULARY_BLOCK_SIZE:
        probabilities = torch.nn.functional.pad(probabilities, (0, padding))
    blocks = probabilities.unflatten(1, (-1, VOCABULARY_BLOCK_SIZE))
    block_masses = blocks.sum(-1)
    block_indices, excess = _invert_cdf(block_masses, uniforms[:, None])
    selected_mass = block_masses.gather(1, block_indices)
    fractions = (1 - excess / selected_mass).clamp_(0, _LARGEST_FRACTION)
    offsets, _ = _invert_cdf(blocks.take_along_dim(block_indices[..., None], 1)[:, 0], fractions)
    tokens = (block_indices * VOCABULARY_BLOCK_SIZE + offsets).clamp_(max=vocabulary_size - 1)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]


def _invert_cdf(masses: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first index whose cumulative mass exceeds `fractions` of the total, and the amount of the excess."""
    cumulative = masses.cumsum(-1)
    targets = fractions * cumulative[:, -1:]
    indices = torch.searchsorted(cumulative, targets, right=True).clamp_(max=masses.shape[1] - 1)
    return indices, cumulative.gather(1, indices) - targets


def require_finite(log_probs: NDArray[np.float32]) -> None:
    if not np.isfinite(log_probs).all():
        raise DivergenceError(NON_FINITE_MESSAGE)
