"""The size of the chunks in which a batch of large matrices is processed, to bound peak memory."""

from torch import Tensor

# 16 MiB in float64. Counting the mixing steps keeps up to 50 tensors of this size.
MAX_CHUNK_ELEMENTS = 2**21


def choose_chunk_size(matrices: Tensor) -> int:
    """Return how many entries of the first dimension of `matrices` fit in one chunk."""
    return max(1, MAX_CHUNK_ELEMENTS // matrices.shape[1:].numel())
