"""The seminorm L, which is the distance from U to the nearest reward, and the convergence bounds it implies."""

from itertools import pairwise

import torch
from torch import Tensor

# A seminorm below this fraction of max |U| is rounding error.
RELATIVE_TOLERANCE = 1e-12
# Judges return float32, so a utility below this fraction of max |U| may be a rounded tie.
MIN_RELATIVE_MARGIN = 1e-5


def compute_seminorm(utility: Tensor) -> Tensor:
    """Return L of an antisymmetric U: its maximum cycle mean, by Karp's algorithm in O(n³)."""
    return _compute_cycle_means(_compute_max_walks(utility)).amax(-1)


def compute_general_seminorm(utility: Tensor) -> Tensor:
    """Return L of any U: the optimum of the linear program `min over f, g of max |U(x, y) − g(x) − f(y)|`.

    Its constraints are difference constraints, so by duality L is the maximum cycle mean of the bipartite graph with an
    edge of weight `U(x, y)` from row x to column y and one of weight `−U(x, y)` back. Contracting the columns leaves an
    n × n graph, on which Karp's algorithm takes O(n²) memory. A generic solver needs 2n² constraints.
    """
    utility = utility.detach()
    two_step_weights, differences = torch.empty_like(utility), torch.empty_like(utility)
    for row, weights in zip(utility.unbind(-2), two_step_weights.unbind(-2), strict=True):
        torch.amax(torch.sub(row[..., None, :], utility, out=differences), dim=-1, out=weights)
    return _compute_cycle_means(_compute_max_walks(two_step_weights)).amax(-1) / 2


def find_strongest_cycle(utility: Tensor) -> list[int]:
    """Return the items of a maximum mean cycle of one n × n matrix, in order, or an empty list if L is 0."""
    walks = _compute_max_walks(utility)
    means = _compute_cycle_means(walks)
    if means.max() <= RELATIVE_TOLERANCE * utility.abs().max():
        return []
    # Every cycle on the maximum-weight walk to this item has the maximum mean.
    path = [int(means.argmax())]
    while path[-1] not in path[:-1]:
        path.append(int((walks[:, -1 - len(path)] + utility[:, path[-1]]).argmax()))
    cycle = path[path.index(path[-1]) + 1 :][::-1]
    first = cycle.index(min(cycle))
    return cycle[first:] + cycle[:first]


def _penalize_non_positive_edges(utility: Tensor) -> Tensor:
    """Return weights under which a cycle has a positive mean only if U is positive on each of its edges."""
    scale = utility.abs().amax((-2, -1), keepdim=True)
    return torch.where(utility > MIN_RELATIVE_MARGIN * scale, utility, -utility.shape[-1] * scale)


def compute_preference_cycle_mean(utility: Tensor) -> Tensor:
    """Return the maximum mean of U on a cycle whose edges are all positive, or 0 if there is none."""
    return compute_seminorm(_penalize_non_positive_edges(utility)).clamp(min=0)


def find_preference_cycle(utility: Tensor) -> list[int]:
    """Return the maximum mean cycle in which each item loses to the next, or an empty list if there is none."""
    return find_strongest_cycle(_penalize_non_positive_edges(utility))


def _compute_max_walks(utility: Tensor) -> Tensor:
    """`[..., j, k]` is the largest sum of U along a walk of k steps that ends at j."""
    # Both tensors are allocated once. Keeping each step's small result between n × n temporaries fragments the heap,
    # which then grows to O(n³).
    utility = utility.detach()
    walks, sums = utility.new_zeros(utility.shape[-1] + 1, *utility.shape[:-1]), torch.empty_like(utility)
    for previous, current in pairwise(walks):
        torch.amax(torch.add(previous[..., None], utility, out=sums), dim=-2, out=current)
    return walks.movedim(0, -1)


def _compute_cycle_means(walks: Tensor) -> Tensor:
    remaining_steps = torch.arange(walks.shape[-2], 0, -1, device=walks.device)
    return ((walks[..., -1:] - walks[..., :-1]) / remaining_steps).amin(-1)


def compute_contraction_bound(seminorm: Tensor) -> Tensor:
    """Return an upper bound on the factor by which one step of the chain multiplies any total variation."""
    return torch.minimum(-torch.expm1(-2 * seminorm), seminorm)


def compute_safe_step_size(seminorm: Tensor) -> Tensor:
    """Return the η with which a mirror descent step multiplies `KL(equilibrium ‖ policy)` by at most `1 − η`."""
    return 1 / (1 + seminorm**2)
