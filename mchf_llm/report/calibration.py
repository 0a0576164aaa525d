"""Plot a judge's calibration curve."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def save_calibration_plot(result: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(5, 5.4), layout="constrained")
    curve, histogram = figure.subplots(2, 1, sharex=True, height_ratios=(4, 1))
    predicted, actual, pairs = ([row[key] for row in result["calibration"]] for key in ("predicted", "actual", "pairs"))
    curve.plot([0.5, 1], [0.5, 1], ":", color="0.4", label="perfect calibration")
    curve.plot(predicted, actual, "o-", label="this judge")
    curve.set(title=f"Calibration error {result['eval_calibration_error']:.3f}", ylabel="observed win rate")
    curve.legend(frameon=False)
    histogram.bar(predicted, pairs, width=0.02, color="0.6")
    histogram.set(xlabel="predicted win probability of the preferred completion", ylabel="pairs")
    figure.savefig(path, dpi=120)
