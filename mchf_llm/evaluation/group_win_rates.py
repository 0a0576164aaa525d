"""The win rate of each voter group, under flat keys of the form `METRIC/GROUP` that any logger accepts."""

from collections.abc import Callable

from mchf_llm.evaluation.judging import FloatArray
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.groups import get_group_names


def estimate_group_win_rates(
    judge: PreferenceModel, rates: FloatArray, estimate: Callable[[FloatArray], dict[str, float]]
) -> dict[str, float]:
    """`rates` is prompts × groups, and `estimate` maps one column to a win rate and its interval."""
    estimates = dict(zip(get_group_names(judge), map(estimate, rates.T), strict=True))
    if not estimates:
        return {}
    metrics = {f"{key}/{name}": value for name, row in estimates.items() for key, value in row.items()}
    return {"worst_group_win_rate": min(row["win_rate"] for row in estimates.values()), **metrics}
