"""Format a judge's metrics on labelled pairs."""

from typing import Any

from mchf_llm.report.console.text import format_paragraph, format_table
from mchf_llm.report.result_warnings import build_length_baseline_warnings

METRIC_LABELS = {
    "eval_accuracy": "accuracy",
    "length_baseline_accuracy": "length baseline",
    "eval_log_loss": "log loss",
    "eval_calibration_error": "calibration error",
}


def format_judge_metrics(metrics: dict[str, Any]) -> str:
    return " | ".join(
        f"{label} {metrics[name]:.3f}" for name, label in METRIC_LABELS.items() if metrics.get(name) is not None
    )


def format_judge_evaluation(result: dict[str, Any]) -> str:
    rows = [[f"{row['predicted']:.3f}", f"{row['actual']:.3f}", f"{row['pairs']:,}"] for row in result["calibration"]]
    return "\n\n".join([
        f"On {result['eval_pairs']:,} pairs: {format_judge_metrics(result)}\n"
        "Accuracy excludes ties. The length baseline prefers the longer completion. Guessing has log loss 0.693.",
        format_table([["predicted win probability", "observed win rate", "pairs"], *rows]),
        format_paragraph(_format_position_bias(result["position_bias"])),
        *map(format_paragraph, build_length_baseline_warnings(result)),
    ])  # fmt: skip


def _format_position_bias(bias: dict[str, float] | None) -> str:
    if bias is None:
        return "Position bias: not measured, because this judge does not read two completions in an order."
    return (
        "Position bias: the first completion wins {first_wins:.1%} of judgments, by {log_odds:+.2f} in log-odds. "
        "Swapping the order flips the judgment on {flips:.1%} of pairs. The metrics above combine both orders, which "
        "cancels this bias."
    ).format(**bias)
