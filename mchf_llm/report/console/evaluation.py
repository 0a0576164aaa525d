"""Format the results of an evaluation or a comparison, for a terminal, a Markdown file or the HTML report."""

from collections.abc import Callable
from typing import Any

from mchf_llm.report.console.groups import build_group_table
from mchf_llm.report.console.rewards import build_reward_table
from mchf_llm.report.console.text import format_paragraph, format_table, sanitize_line
from mchf_llm.report.result_warnings import build_evaluation_warnings

Row = dict[str, Any]
# The key of a metric, to its header and either a format string or a formatter.
Columns = dict[str, tuple[str, str | Callable[[Row], str]]]


def _format_completion_count(row: Row) -> str:
    return f"{row['completions']:,.0f}" + (f" + {row['opponents']:,.0f}" if row["opponents"] else "")


def _format_cost_to_target(row: Row) -> str:
    return "{seconds:,.0f} s, KL {kl:.2f}".format(**row["target"]) if row["target"] else "not reached"


QUALITY_COLUMNS: Columns = {
    "win_rate": ("win rate", "{win_rate:.3f} ({win_rate_low:.3f} to {win_rate_high:.3f})"),
    "curve": ("seeds", lambda row: f"{min(row['win_rate_by_seed']):.3f} to {max(row['win_rate_by_seed']):.3f}"),
    "length_controlled_win_rate": ("length-controlled", "{length_controlled_win_rate:.3f}"),
    "worst_case": ("worst case", "{worst_case:.3f}"),
    "kl": ("KL", lambda row: f"{'≤ ' if row.get('best_of') else ''}{row['kl']:.2f}"),
    "length": ("tokens", "{length:.1f}"),
    "cut_off": ("truncated", "{cut_off:.0%}"),
    "repetition": ("repetition", "{repetition:.1%}"),
    "diversity": ("diversity", "{diversity:.2f}"),
}
GROUP_COLUMNS: Columns = {"worst_group_win_rate": ("worst group", "{worst_group_win_rate:.3f}")}
COST_COLUMNS: Columns = {
    "learning_rate": ("learning rate", "{learning_rate:g}"),
    "seconds": ("seconds", "{seconds:,.0f}"),
    "completions": ("completions", _format_completion_count),
    "judge_calls": ("judge calls", "{judge_calls:,.0f}"),
    "target": ("to target", _format_cost_to_target),
}


def build_result_tables(result: Row) -> list[list[list[str]]]:
    """Training cost has a separate table, because a single one is wider than a terminal."""
    tables = [_build_table(result["policies"], QUALITY_COLUMNS)]
    # The first row is the reference model, whose win rate against itself is 0.5 for every group.
    if group_table := build_group_table("win rate by group", {row["name"]: row for row in result["policies"][1:]}):
        tables.append(group_table)
    if reward_table := build_reward_table(result["policies"]):
        tables.append(reward_table)
    if trained := [row for row in result["policies"] if "curve" in row]:
        tables.append(_build_table(trained, COST_COLUMNS))
    return tables


def _build_table(policies: list[Row], columns: Columns) -> list[list[str]]:
    """Return a header and one row per model, without the columns that no model has."""
    columns = {key: column for key, column in columns.items() if any(key in row for row in policies)}
    table = [["model", *(header for header, _ in columns.values())]]
    for row in policies:
        cells = (
            "" if row.get(key) is None else formatter(row) if callable(formatter) else formatter.format(**row)
            for key, (_, formatter) in columns.items()
        )
        table.append([sanitize_line(row["name"]), *cells])
    return table


def build_result_notes(result: Row) -> list[str]:
    notes = [
        f"Win rates are against the reference model on {result['prompts']:,} prompts, with 95% confidence intervals "
        "over prompts. The worst case is the lowest win rate against any other row."
    ]
    if skipped_count := result.get("skipped_prompts"):
        notes.append(f"Prompts that the judge declined are excluded from the win rates: {skipped_count:,}.")
    if "target_win_rate" in result:
        notes.append(
            f'Metrics are means over seeds {", ".join(map(str, result["seeds"]))}. "To target" is the first step '
            f"with a win rate of {result['target_win_rate']:g}. Times exclude loading and evaluation. The count "
            "after a + is that of the reference completions, which are sampled only to compute a reward."
        )
    if result["chosen_by_own_judge"] and any(row.get("best_of") for row in result["policies"]):
        notes.append("Best-of-N was selected by the judge that evaluates it, which biases its win rate upwards.")
    notes += build_evaluation_warnings(result["policies"])
    return notes + [
        f"{row['name']} was trained on {row['trained_prompts']:,} of these prompts, so its win rate is not held out."
        for row in result["policies"]
        if row.get("trained_prompts")
    ]


def format_evaluation(result: Row) -> str:
    names = [f"{number}. {sanitize_line(row['name'])}" for number, row in enumerate(result["policies"], 1)]
    matrix = [[name, *(f"{rate:.3f}" for rate in row)] for name, row in zip(names, result["head_to_head"], strict=True)]
    header = ["win rate of row against column", *(f"{number}." for number in range(1, len(names) + 1))]
    tables = [*build_result_tables(result), [header, *matrix]]
    return "\n\n".join([*map(format_table, tables), *map(format_paragraph, build_result_notes(result))])


def format_results_as_markdown(result: Row) -> str:
    header, *rows = _build_table(result["policies"], QUALITY_COLUMNS | GROUP_COLUMNS | COST_COLUMNS)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n\n".join(["\n".join(lines), *build_result_notes(result)]) + "\n"
