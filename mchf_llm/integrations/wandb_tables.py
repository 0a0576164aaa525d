"""Build W&B tables from samples of a step's pool and of its evaluation completions."""

from typing import Any

from mchf_llm.data.records import as_text
from mchf_llm.report.pool_examples import find_row_cycle, rank_prompts_by_seminorm
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.runs.directory import RunDirectory
from mchf_llm.runs.pool import read_row

MAX_PROMPTS = 16
Table = list[dict[str, Any]]


def build_step_tables(run: RunDirectory, step: int) -> dict[str, Table]:
    order = rank_prompts_by_seminorm(run.get_step_path(step))
    tables = {
        "completions": _build_completion_table(run, step, sorted(order)[:: -(-len(order) // MAX_PROMPTS) or 1]),
        "cycles": _build_cycle_table(run, step, order[:MAX_PROMPTS]),
        "evaluation": _build_evaluation_table(run, step),
    }
    return {name: [{"step": step, **row} for row in table] for name, table in tables.items()}


def _build_completion_table(run: RunDirectory, step: int, indices: list[int]) -> Table:
    return [
        {"prompt": as_text(row.prompt), "completion": text, "weight": weight, "finished": finished}
        for row in (read_row(run.get_step_path(step), index) for index in indices)
        for text, weight, finished in zip(row.completions, row.weights, row.finished, strict=True)
    ]


def _build_cycle_table(run: RunDirectory, step: int, indices: list[int]) -> Table:
    """Return one row per cycle edge."""
    table = []
    for row in (read_row(run.get_step_path(step), index) for index in indices):
        cycle, is_intransitive = find_row_cycle(row)
        for loser, winner in zip(cycle, cycle[1:] + cycle[:1], strict=True):
            edge = {"completion": row.completions[loser], "next": row.completions[winner]}
            utility = float(row.utility[loser, winner])
            table.append({"prompt": as_text(row.prompt), **edge, "utility": utility, "is_circle": is_intransitive})
    return table


def _build_evaluation_table(run: RunDirectory, step: int) -> Table:
    if not (run.get_completions_path(0).exists() and run.get_completions_path(step).exists()):
        return []
    before, after = CompletionSet.read(run.get_completions_path(0)), CompletionSet.read(run.get_completions_path(step))
    return [
        {"prompt": as_text(prompt), "before": old[0].text, "after": new[0].text, "log_ratio": new[0].log_ratio}
        for prompt, old, new in list(zip(before.prompts, before.groups, after.groups, strict=True))[: 4 * MAX_PROMPTS]
    ]
