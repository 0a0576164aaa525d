"""Compare `mchf train` with exact results on the tests' enumerable model. Run it from the repository root:

python -m scripts.check_exact_chain [chain] [nlhf] [target_kl] [alternatives]
"""

import argparse
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any

import torch

from mchf_llm.api.method_trainers import TRAINERS
from mchf_llm.chain.solver import solve
from mchf_llm.runs.pool import Pool, stack_column
from tests import exact
from tests.judges import five_voters, rare_cyclic, rare_unanimous

JUDGES = (five_voters, rare_unanimous, rare_cyclic)
BETAS = (0.5, 0.25, 0.1)
STEP_COUNT, COPY_COUNT, EPOCH_COUNT = 4, 1024, 6
TABULAR_ITERATIONS = 200


@contextmanager
def train_temporary_run(model: Path, judge: Any, copies: int, **options: Any) -> Iterator[tuple[Path, list[dict]]]:
    """Yield the run's directory and its metrics."""
    with tempfile.TemporaryDirectory() as directory:
        with redirect_stdout(io.StringIO()):
            options = {"num_markov_steps": STEP_COUNT, "num_train_epochs": EPOCH_COUNT, "disable_tqdm": True} | options
            rows = exact.train_on_copies(model, Path(directory), judge, copies, **options)
        yield Path(directory, "run"), rows


def format_numbers(values: list[float]) -> str:
    return ", ".join(f"{value:.3f}" for value in values)


def measure_pool_bias(model: Path, run: Path, judge: Any, beta: float, step: int) -> float:
    """Return the total variation between the tabular fit of a step's pool and an exact step from the same policy."""
    pool, distances = Pool.read(run / f"step-{step}").without_utility(), []
    all_rows = [pool[index] for index in range(len(pool))]
    for prompt in exact.PROMPTS:
        [reference] = exact.compute_exact_chain(model, judge, prompt, beta, steps=0)
        start = reference if step == 1 else exact.compute_step_distribution(model, run, step - 1, prompt)
        expected = start @ (torch.tensor(judge(prompt, exact.TEXTS)) / beta + reference.log()).softmax(1)
        rows = [row for row in all_rows if row.prompt[0]["content"] == prompt]
        items = torch.tensor([[exact.TEXTS.index(text) for text in row.completions] for row in rows])
        log_proposal, logits = stack_column(rows, "log_proposal"), start.log()
        totals = torch.bincount(items.flatten(), stack_column(rows, "weights").flatten(), len(start)) + 1e-6
        for _ in range(TABULAR_ITERATIONS):
            weights = (logits[items] - log_proposal).softmax(1)
            logits += (totals / (torch.bincount(items.flatten(), weights.flatten(), len(start)) + 1e-6)).log()
        distances.append(exact.compute_total_variation(logits.softmax(0), expected))
    return sum(distances) / len(distances)


def print_chain_row(model: Path, judge: Any, beta: float, **options: Any) -> None:
    with train_temporary_run(model, judge, COPY_COUNT, beta=beta, **options) as (run, rows):
        distances = exact.measure_chain_distances(model, run, judge, beta, STEP_COUNT)
        biases = [measure_pool_bias(model, run, judge, beta, row["step"]) for row in rows]
    columns = {"TV": distances, "true bias": biases, "pool_bias": [row["pool_bias"] for row in rows]}
    cells = [f"{name} {format_numbers(values)}" for name, values in columns.items()]
    print(judge.__name__, f"beta {beta}", *options.values(), *cells, sep=" | ", flush=True)


def check_chain(model: Path) -> None:
    for judge, beta in product(JUDGES, BETAS):
        print_chain_row(model, judge, beta)


def check_alternatives(model: Path) -> None:
    for beta, options in product((0.5, 0.1), ({"proposal": "policy"}, {"loss": "regression"})):
        print_chain_row(model, five_voters, beta, **options)


def check_nlhf(model: Path) -> None:
    for judge, beta in product(JUDGES, BETAS):
        expected = {}
        for prompt in exact.PROMPTS:
            [reference] = exact.compute_exact_chain(model, judge, prompt, beta, steps=0)
            expected[prompt] = solve(torch.tensor(judge(prompt, exact.TEXTS)), reference, beta=beta).nlhf
        with train_temporary_run(model, judge, COPY_COUNT, method="nlhf", beta=beta) as (run, rows):
            distances = [exact.measure_step_distance(model, run, row["step"], expected) for row in rows]
        print("nlhf", judge.__name__, f"beta {beta}", f"TV {format_numbers(distances)}", sep=" | ", flush=True)


def check_target_kl(model: Path) -> None:
    for method, target_kl in product(TRAINERS, (0.2, 1.0)):
        options = {"method": method, "target_kl": target_kl, "num_train_epochs": 1}
        with train_temporary_run(model, five_voters, 64, **options) as (run, rows):
            kl = exact.measure_step_kl(model, run, STEP_COUNT)
        cells = [f"betas {format_numbers([row['beta'] for row in rows])}", f"scale {rows[-1]['adapter_scale']:.2f}"]
        print(method, f"target_kl {target_kl}", f"exact KL {kl:.3f}", *cells, sep=" | ", flush=True)


CHECKS = {"chain": check_chain, "nlhf": check_nlhf, "target_kl": check_target_kl, "alternatives": check_alternatives}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"Any of {', '.join(CHECKS)}. Default: all.")
    names = parser.parse_args().checks or list(CHECKS)
    if unknown := [name for name in names if name not in CHECKS]:
        parser.error(f"unknown check {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    with tempfile.TemporaryDirectory() as directory:
        model = exact.save_model(Path(directory))
        for name in names:
            CHECKS[name](model)


if __name__ == "__main__":
    main()
