"""Select prompts from a step's pool, and prepare them for display."""

import math
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mchf_llm.chain.seminorm import find_strongest_cycle
from mchf_llm.runs.pool import PoolRow, read_column, read_row

MAX_DISPLAYED_COMPLETIONS = 12
MAX_SEARCHED_COMPLETIONS = 64
# Judges compute in float32, so rounding gives even a reward model a small cyclic component.
RELATIVE_TOLERANCE = 1e-5


def build_pool_examples(step_directory: Path) -> list[dict[str, Any]]:
    """Return the two prompts with the largest seminorm, and the one with the median."""
    order = rank_prompts_by_seminorm(step_directory)
    rows = [read_row(step_directory, index) for index in dict.fromkeys(order[:2] + order[len(order) // 2 :][:1])]
    return [_build_example(row) for row in rows if row.is_judged and not math.isnan(row.seminorm)]


def rank_prompts_by_seminorm(step_directory: Path) -> list[int]:
    """Return the pool's row indices in descending order of seminorm."""
    seminorms = read_column(step_directory, "seminorm")
    return sorted(range(len(seminorms)), key=seminorms.__getitem__, reverse=True)


def find_row_cycle(row: PoolRow) -> tuple[list[int], bool]:
    """Return a cycle with nonzero total utility, if any, and whether each of its completions loses to the next."""
    if not row.is_judged or math.isnan(row.seminorm):
        return [], False
    utility = _get_completion_utility(row)
    min_margin = RELATIVE_TOLERANCE * (float(utility.abs().max()) or 1.0)
    if triple := _find_intransitive_triple(utility, min_margin):
        return triple, True
    return find_strongest_cycle(utility) if row.seminorm > min_margin else [], False


def _get_completion_utility(row: PoolRow) -> Tensor:
    """Return the utility matrix among the policy's completions, without the reference completions."""
    return torch.tensor(row.utility, dtype=torch.float64)[: len(row.completions), : len(row.completions)]


def _build_example(row: PoolRow) -> dict[str, Any]:
    """Sort completions by weight. A large pool is limited to those on the cycle and those of the largest weight."""
    completion_count = len(row.completions)
    utility, (cycle, is_intransitive) = _get_completion_utility(row), find_row_cycle(row)
    scale = float(utility.abs().max()) or 1.0
    by_weight = sorted(range(completion_count), key=lambda index: -row.weights[index])
    selected = list(dict.fromkeys([*cycle, *by_weight]))[: max(MAX_DISPLAYED_COMPLETIONS, len(cycle))]
    displayed = [index for index in by_weight if index in selected]
    edges = list(zip(cycle, cycle[1:] + cycle[:1], strict=True))

    def build_cell(x: int, y: int) -> dict[str, Any]:
        value = float(utility[x, y])
        return {"utility": value, "scaled_utility": value / scale, "on_cycle": (x, y) in edges}

    return {
        "prompt": row.prompt,
        "seminorm": row.seminorm,
        "ess": row.ess,
        "completion_count": completion_count,
        "is_intransitive": is_intransitive,
        "cycle": [
            {"loser": displayed.index(x) + 1, "winner": displayed.index(y) + 1, "utility": float(utility[x, y])}
            for x, y in edges
        ],
        "completions": [
            {
                "text": row.completions[x],
                "finished": row.finished[x],
                "weight": row.weights[x],
                "cells": [build_cell(x, y) for y in displayed],
            }
            for x in displayed
        ],
    }


def _find_intransitive_triple(utility: Tensor, min_margin: float) -> list[int]:
    """Return the three-completion preference cycle with the largest minimum margin. Each loses to the next."""
    indices = range(min(len(utility), MAX_SEARCHED_COMPLETIONS))
    triples = torch.tensor(list(combinations(indices, 3)), dtype=torch.long).view(-1, 3)
    triples = torch.cat([triples, triples.flip(1)])
    margins = utility[triples, triples.roll(-1, 1)].amin(1)
    return triples[margins.argmax()].tolist() if (margins > min_margin).any() else []
