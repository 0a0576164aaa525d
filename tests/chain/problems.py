import numpy as np
import torch
from hypothesis import strategies as st
from scipy.optimize import linprog


@st.composite
def generate_problems(draw):
    """A Hypothesis strategy for an antisymmetric U, a policy and a reference distribution."""
    count, scale = draw(st.integers(2, 7)), draw(st.floats(0.01, 3))
    generator = np.random.default_rng(draw(st.integers(0, 10**6)))
    half = torch.tensor(generator.normal(size=(count, count))) * scale
    return half - half.T, *torch.tensor(generator.dirichlet(np.ones(count), size=2))


def sample_antisymmetric(count, seed=0, batch=()):
    half = torch.randn(*batch, count, count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return half - half.mT


def solve_seminorm_program(utility):
    """Minimize `max |U(x, y) − g(x) − f(y)|` over f and g with a generic linear programming solver."""
    count, values = len(utility), np.asarray(utility).ravel()
    sums = np.hstack([np.repeat(np.eye(count), count, axis=0), np.tile(np.eye(count), (count, 1))])
    slack = -np.ones((count**2, 1))
    return linprog(
        np.eye(2 * count + 1)[-1],
        A_ub=np.block([[sums, slack], [-sums, slack]]),
        b_ub=np.concatenate([values, -values]),
        bounds=(None, None),
    ).fun
