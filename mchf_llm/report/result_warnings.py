"""Warnings that a result may not be an improvement, each with its remedy, for the terminal and the reports."""

from collections.abc import Mapping
from typing import Any

MAX_TRUNCATED_FRACTION = 0.5


def build_length_baseline_warnings(metrics: Mapping[str, Any]) -> list[str]:
    """`metrics` are a judge's, on labelled pairs."""
    accuracy, baseline = metrics.get("eval_accuracy"), metrics.get("length_baseline_accuracy")
    if accuracy is None or baseline is None or accuracy >= baseline:
        return []
    return [
        f'The judge is worse than "longer wins": its accuracy is {accuracy:.3f} against {baseline:.3f}, on '
        f"{metrics['eval_pairs']:,} pairs. Use a larger judge, or train it on more pairs or with a higher "
        "num_train_epochs or max_length."
    ]


def build_win_rate_warnings(metrics: Mapping[str, Any]) -> list[str]:
    """`metrics` is the row of `metrics.jsonl` of the step that is the run's result."""
    if "win_rate" not in metrics or metrics["win_rate_low"] > 0.5:
        return []
    subject = "Step {step}: the win rate's 95% interval, {win_rate_low:.3f} to {win_rate_high:.3f},".format(**metrics)
    if metrics["win_rate_high"] < 0.5:
        return [
            f"{subject} is below 0.5, so the policy is worse than the reference model. Lower learning_rate or raise "
            "beta, and check that the evaluation judge agrees with the training labels."
        ]
    return [
        f"{subject} includes 0.5, so no improvement is shown. For a larger change, train on more prompts, or raise "
        "learning_rate or target_kl, or lower beta. For a narrower interval, evaluate on more prompts."
    ]


def build_evaluation_warnings(policies: list[dict[str, Any]]) -> list[str]:
    """`policies` are the rows of an evaluation or a comparison. The first is the reference model."""
    warnings = []
    if names := [row["name"] for row in policies if row["cut_off"] > MAX_TRUNCATED_FRACTION]:
        warnings.append(
            f"Most completions are truncated for {'; '.join(names)}, so the judge compares unfinished texts. "
            "Raise max_completion_length."
        )
    if names := [row["name"] for row in policies[1:] if row["win_rate_low"] <= 0.5 <= row["win_rate_high"]]:
        warnings.append(
            f"The win rate's interval includes 0.5 for {'; '.join(names)}, so no improvement is shown. Evaluate on "
            "more prompts, or train with a higher learning_rate or a lower beta."
        )
    return warnings
