"""Plot the metrics of a run, an evaluation or a comparison."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mchf_llm.report.console.text import sanitize_line

Row = dict[str, Any]

# The colorblind-safe Okabe-Ito palette.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
MARKERS = "osD^vP"
GRAY = "#77808a"
MAX_MARKED_POINTS = 20
# `parse_math` is off so that a dollar sign in a model name is rendered literally.
STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "mchf", "font.size": 9.5}


def _create_axes(size: tuple[float, float], **labels: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size)
    axes = figure.add_subplot(**labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(GRAY)
    axes.tick_params(color=GRAY)
    return figure, axes


def _create_curve_axes(xlabel: str) -> tuple[Figure, Axes]:
    figure, axes = _create_axes((3.3, 2.1), xlabel=xlabel)
    figure.subplots_adjust(left=0.18, right=0.97, bottom=0.21, top=0.95)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    return figure, axes


def encode_data_url(figure: Figure) -> str:
    with rc_context(STYLE):
        figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


@rc_context(STYLE)
def plot_metric_by_step(rows: Sequence[Row], key: str, reference_value: float | None) -> Figure:
    """Plot the metric `key`, with `reference_value` as step 0 if it is given."""
    figure, axes = _create_curve_axes("step")
    origin = (
        []
        if reference_value is None
        else [{"step": 0, key: reference_value, f"{key}_low": reference_value, f"{key}_high": reference_value}]
    )
    rows = [*origin, *(row for row in rows if row.get(key) is not None)]
    steps = [row["step"] for row in rows]
    axes.plot(steps, [row[key] for row in rows], "o-", color=COLORS[0], markersize=4)
    if f"{key}_low" in rows[-1]:
        low, high = ([row[f"{key}_{side}"] for row in rows] for side in ("low", "high"))
        axes.fill_between(steps, low, high, color=COLORS[0], alpha=0.15, linewidth=0)
    if reference_value is not None:
        axes.axhline(reference_value, color=GRAY, linestyle=":", linewidth=1)
    if not key.endswith(("win_rate", "judge_score")):
        axes.set_ylim(min(0, *(row[key] for row in rows)), 1.15 * max(1e-3, *(row[key] for row in rows)))
    return figure


@rc_context(STYLE)
def plot_loss_by_update(histories: Sequence[Sequence[Row]]) -> Figure:
    """Plot each step's logged losses as a separate line, in alternating colors."""
    figure, axes = _create_curve_axes("update")
    for index, history in enumerate(histories):
        updates, losses = ([row[key] for row in history] for key in ("step", "loss"))
        style = "o-" if len(history) <= MAX_MARKED_POINTS else "-"
        axes.plot(updates, losses, style, color=COLORS[index % 2], markersize=3, linewidth=1.2)
    return figure


@rc_context(STYLE)
def plot_win_rate(result: Row, key: str, label: str) -> Figure:
    """Plot a line through each method's steps, or a point for a model without steps."""
    figure, axes = _create_axes((5.4, 3.9), xlabel=label, ylabel="win rate against the reference model")
    figure.set_layout_engine("constrained")
    lines, names = [], []
    for index, row in enumerate(row for row in result["policies"][1:] if row.get(key) is not None):
        points = [{key: 0, "win_rate": 0.5}, *row["curve"]] if "curve" in row else [row]
        style = MARKERS[index % len(MARKERS)] + ("-" if "curve" in row else "")
        xs, ys = ([point[name] for point in points] for name in (key, "win_rate"))
        lines += axes.plot(xs, ys, style, color=COLORS[index % len(COLORS)], markersize=5, linewidth=1.4)
        axes.vlines(xs[-1], row["win_rate_low"], row["win_rate_high"], color=lines[-1].get_color(), alpha=0.35)
        names.append(_shorten_name(row["name"]))
    axes.axhline(result.get("target_win_rate", 0.5), color=GRAY, linestyle=":", linewidth=1)
    figure.legend(lines, names, loc="outside right upper", frameon=False)
    return figure


@rc_context(STYLE)
def plot_head_to_head(result: Row) -> Figure:
    names, matrix = [_shorten_name(row["name"]) for row in result["policies"]], result["head_to_head"]
    side = max(4.2, 1.6 + 0.42 * len(names))
    figure, axes = _create_axes((side + 0.6, side), title="Win rate of row against column")
    figure.set_layout_engine("constrained")
    max_deviation = max(0.05, *(abs(rate - 0.5) for row in matrix for rate in row))
    axes.imshow(
        matrix, cmap="RdBu", vmin=0.5 - 1.7 * max_deviation, vmax=0.5 + 1.7 * max_deviation, interpolation="none"
    )
    axes.spines[:].set_visible(False)
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    for i, row in enumerate(matrix):
        for j, rate in enumerate(row):
            axes.text(j, i, "" if i == j else f"{rate:.2f}", ha="center", va="center", fontsize=8.5)
    return figure


def plot_results(result: Row) -> dict[str, Figure]:
    """Return the plots, keyed by file stem."""
    figures = {}
    for name, key, label in (
        ("kl", "kl", "KL from the reference model, nats"),
        ("time", "seconds", "training time, seconds"),
    ):
        if any(row.get(key) is not None for row in result["policies"][1:]):
            figures[f"win_rate_by_{name}"] = plot_win_rate(result, key, label)
    return {**figures, "head_to_head": plot_head_to_head(result)}


def _shorten_name(name: str) -> str:
    return sanitize_line(name if len(name) <= 24 else "…" + name[-23:])
