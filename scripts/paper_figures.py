"""Plot the figures of docs/method.md with the exact solver.

They show what the captions of the paper's Figures 2 to 6 describe, on a synthetic utility.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from mchf_llm import Solution, solve
from mchf_llm.chain.resampling import compute_total_variation
from mchf_llm.chain.seminorm import compute_contraction_bound

GRID = torch.linspace(-3, 3, 121, dtype=torch.float64)
SPACING = float(GRID[1] - GRID[0])
COLOURS = {"mchf": "tab:blue", "nlhf": "tab:orange", "rlhf": "tab:green"}
IMAGE_OPTIONS = {"origin": "lower", "extent": (-3, 3, -3, 3)}


def solve_example(cycle_strength: float) -> Solution:
    """Use a normal `ref`, the reward `0.8 y`, and `cycle_strength` times the residual of `sin(2 (y − x))`."""
    reference, differences = (-(GRID**2) / 2).exp(), GRID - GRID[:, None]
    return solve(0.8 * differences + cycle_strength * solve((2 * differences).sin(), reference).residual, reference)


def create_panels(count: int) -> tuple[Figure, list]:
    figure = Figure(figsize=(4.2 * count, 3.4), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def plot_iterations() -> Figure:
    solution, steps = solve_example(2.0), 40
    figure, axes = create_panels(3)
    iterates = {"mchf": solution.mchf_iterates(steps), "nlhf": solution.nlhf_iterates(steps)}
    for axis, (name, trajectory) in zip(axes, iterates.items(), strict=False):
        for step, colour in enumerate(["0.6", "tab:purple", "tab:red", "tab:olive"]):
            label = f"step {step}" if step else "ref"
            axis.plot(GRID, trajectory[step] / SPACING, color=colour, linewidth=1, label=label)
        axis.plot(GRID, solution.laws[name] / SPACING, color=COLOURS[name], linewidth=2.5, label="limit")
        axis.set(title=name.upper(), xlabel="y", ylabel="density")
        distances = compute_total_variation(trajectory, solution.laws[name])
        axes[2].semilogy(distances, color=COLOURS[name], label=name.upper())
    axes[1].sharey(axes[0])
    axes[2].set(title=f"Distance to the limit, L = {solution.seminorm:.1f}", xlabel="step", ylabel="total variation")
    for axis in axes:
        axis.legend(frameon=False)
    return figure


def plot_decomposition() -> Figure:
    solution = solve_example(2.0)
    figure, axes = create_panels(3)
    parts = {
        "U(x, y)": solution.utility,
        "The reward's part, f(y) − f(x)": solution.utility - solution.residual,
        "The residual E(x, y)": solution.residual,
    }
    limit = float(solution.utility.max())
    for axis, (title, part) in zip(axes, parts.items(), strict=True):
        image = axis.imshow(part, cmap="RdBu_r", vmin=-limit, vmax=limit, **IMAGE_OPTIONS)
        axis.set(title=title, xlabel="y", ylabel="x")
    figure.colorbar(image, ax=axes, label="preference for y over x")
    return figure


def plot_contraction() -> Figure:
    figure, (bound, observed) = create_panels(2)
    seminorms = torch.linspace(0, 3, 200)
    bound.plot(seminorms, seminorms, ":", color="0.4", label="L")
    bound.plot(seminorms, 1 - (-2 * seminorms).exp(), "--", color="0.4", label="1 − exp(−2L)")
    generator = torch.Generator().manual_seed(0)
    half = torch.randn(400, 6, 6, generator=generator) * torch.rand(400, 1, 1, generator=generator)
    solution = solve(half - half.mT)
    distances = compute_total_variation(solution.mchf_iterates(1), solution.mchf)
    observed.scatter(solution.seminorm, solution.dobrushin, s=6, color="tab:red", label="worst start (Dobrushin)")
    observed.scatter(solution.seminorm, distances[1] / distances[0], s=6, label="first step from ref")
    for axis, title in ((bound, "The bound"), (observed, "Observed, on random 6 × 6 utilities")):
        axis.plot(seminorms, compute_contraction_bound(seminorms), color="black", label="bound")
        axis.set(title=title, xlabel="seminorm L", ylabel="contraction factor", xlim=(0, 3), ylim=(0, 1.05))
        axis.legend(frameon=axis is observed, loc="lower right", fontsize="small")
    return figure


def plot_first_order() -> Figure:
    figure, axes = create_panels(3)
    for axis, cycle_strength in zip(axes, (0.5, 2.0), strict=False):
        solution = solve_example(cycle_strength)
        for name, distribution in solution.laws.items():
            axis.plot(GRID, distribution / SPACING, color=COLOURS[name], label=name.upper())
        axis.plot(GRID, solution.first_order / SPACING, "k--", linewidth=1, label="first order")
        axis.set(title=f"L = {solution.seminorm:.1f}", xlabel="y", ylabel="density")
    solutions = [solve_example(cycle_strength) for cycle_strength in torch.logspace(-2, 0.5, 14).tolist()]
    seminorms = [solution.seminorm for solution in solutions]
    for pair, label in (("mchf_rlhf", "MCHF to RLHF: slope 1"), ("mchf_nlhf", "MCHF to NLHF: slope 2")):
        axes[2].loglog(seminorms, [solution.distances[pair] for solution in solutions], ".-", label=label)
    axes[2].set(title="As the residual shrinks", xlabel="seminorm L", ylabel="total variation")
    for axis in axes:
        axis.legend(frameon=False)
    return figure


def plot_hitting_times() -> Figure:
    figure, (by_pair, by_target) = create_panels(2)
    times: Tensor = solve_example(2.0).hitting_times
    image = by_pair.imshow(times.log10().fill_diagonal_(torch.nan), **IMAGE_OPTIONS)
    figure.colorbar(image, ax=by_pair, label="log10 of the mean steps")
    by_pair.set(title="From x to the cell at y", xlabel="y", ylabel="x")
    for cycle_strength in (0.0, 1.0, 2.0):
        solution = solve_example(cycle_strength)
        by_target.semilogy(GRID, solution.reference @ solution.hitting_times, label=f"L = {solution.seminorm:.1f}")
    by_target.set(title="From ref to the cell at y", xlabel="y", ylabel="mean steps")
    by_target.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path(__file__).parents[1] / "docs/figures")
    output_directory = parser.parse_args().output_dir
    output_directory.mkdir(parents=True, exist_ok=True)
    for plot in (plot_iterations, plot_decomposition, plot_contraction, plot_first_order, plot_hitting_times):
        plot().savefig(output_directory / f"{plot.__name__.removeprefix('plot_')}.png", dpi=100)
    print(f"Saved the figures in {output_directory}")


if __name__ == "__main__":
    main()
