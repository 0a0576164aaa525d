"""Format the means of reward functions, which metrics hold under the keys `rewards/NAME/mean`."""

import re
from collections.abc import Mapping
from typing import Any

from mchf_llm.report.console.text import sanitize_line


def get_mean_rewards(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    matches = ((re.fullmatch(f"{prefix}rewards/(.+)/mean", key), value) for key, value in metrics.items())
    return {sanitize_line(match[1]): value for match, value in matches if match and value is not None}


def format_step_rewards(metrics: Mapping[str, Any]) -> list[str]:
    """Prefer the held-out mean. That of the training samples precedes the step's update."""
    held_out, reference = get_mean_rewards(metrics), get_mean_rewards(metrics, "reference_")
    training = {name: f"{name} {mean:.3f} (training)" for name, mean in get_mean_rewards(metrics, "train_").items()}
    evaluated = {
        name: f"{name} {mean:.3f}" + (f" (reference {reference[name]:.3f})" if name in reference else "")
        for name, mean in held_out.items()
    }
    return list((training | evaluated).values())


def build_reward_table(policies: list[dict[str, Any]]) -> list[list[str]]:
    """Return one row for each model, or nothing if there are no reward functions."""
    means = {sanitize_line(row["name"]): get_mean_rewards(row) for row in policies}
    if not (names := list(dict.fromkeys(name for row in means.values() for name in row))):
        return []
    rows = [[model, *(f"{row[name]:.3f}" if name in row else "" for name in names)] for model, row in means.items()]
    return [["mean reward", *names], *rows]
