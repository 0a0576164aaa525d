"""Format the metrics of voter groups, whose keys have the form `METRIC/GROUP`."""

from collections.abc import Mapping
from typing import Any

from mchf_llm.report.console.text import format_table, sanitize_line

Row = dict[str, Any]

ACCURACY_COLUMNS = {
    "group_weight": ("weight", ".3f"),
    "eval_pairs": ("held-out pairs", ","),
    "eval_accuracy": ("accuracy", ".3f"),
    "length_baseline_accuracy": ("length baseline", ".3f"),
    "eval_log_loss": ("log loss", ".3f"),
}


def list_group_names(metrics: Row, metric: str) -> list[str]:
    return [key.removeprefix(f"{metric}/") for key in metrics if key.startswith(f"{metric}/")]


def find_worst_group(metrics: Row) -> str:
    return min(list_group_names(metrics, "win_rate"), key=lambda name: metrics[f"win_rate/{name}"], default="")


def build_group_table(header: str, rows: Mapping[str, Row]) -> list[list[str]]:
    """Return a column for each row of metrics that has groups, with the win rate and interval of each group."""
    rows = {label: row for label, row in rows.items() if "worst_group_win_rate" in row}
    names = dict.fromkeys(name for row in rows.values() for name in list_group_names(row, "win_rate"))
    if not names:
        return []
    return [
        [header, *map(sanitize_line, rows)],
        *([sanitize_line(name), *(_format_win_rate(row, name) for row in rows.values())] for name in names),
        ["worst group", *(f"{row['worst_group_win_rate']:.3f}" for row in rows.values())],
    ]


def _format_win_rate(metrics: Row, name: str) -> str:
    """An earlier step has other groups if the judge changed on resume."""
    if f"win_rate/{name}" not in metrics:
        return ""
    rate, low, high = (metrics[f"{key}/{name}"] for key in ("win_rate", "win_rate_low", "win_rate_high"))
    return f"{rate:.3f} ({low:.3f} to {high:.3f})"


def format_group_accuracies(metrics: Row) -> str:
    """Format the table of a grouped preference model's metrics."""
    rows = [["group", *(header for header, _ in ACCURACY_COLUMNS.values())]]
    for name in list_group_names(metrics, "group_weight"):
        values = ((metrics.get(f"{key}/{name}"), spec) for key, (_, spec) in ACCURACY_COLUMNS.items())
        rows.append([sanitize_line(name), *("" if value is None else format(value, spec) for value, spec in values)])
    return format_table(rows)
