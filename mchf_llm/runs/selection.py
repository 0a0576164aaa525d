"""Which step is a run's result: the last one or, with `load_best_model_at_end`, the best."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mchf_llm.runs.directory import RunDirectory, read_versioned_json

EVAL_PREFIX = "eval_"
# The key in run.json of the `Criterion` that selects the result. It is null or absent if the last step is the result.
CRITERION_KEY = "best_model"


class Criterion(NamedTuple):
    """`metric` has no `EVAL_PREFIX`."""

    metric: str
    greater_is_better: bool

    @classmethod
    def from_config(cls, args: Any) -> "Criterion":
        return cls(args.metric_for_best_model.removeprefix(EVAL_PREFIX), bool(args.greater_is_better))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Criterion | None":
        return cls(**record[CRITERION_KEY]) if record.get(CRITERION_KEY) else None

    def __str__(self) -> str:
        return f"{'highest' if self.greater_is_better else 'lowest'} {self.metric}"

    def get_value(self, metrics: Mapping[str, Any]) -> float | None:
        return metrics.get(EVAL_PREFIX + self.metric, metrics.get(self.metric))

    def find_best(self, candidates: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
        """Return the first of the best `candidates`, or None if none has the metric."""
        values = {index: value for index, row in enumerate(candidates) if (value := self.get_value(row)) is not None}
        return candidates[(max if self.greater_is_better else min)(values, key=values.__getitem__)] if values else None


def list_judge_change_steps(record: Mapping[str, Any]) -> list[int]:
    """Return the last step of each evaluation judge that was replaced. Later metrics are not comparable with its."""
    replaced_judges = record.get("replaced_judges", [])
    return [judge["last_step"] for judge in replaced_judges if judge["option"] == "eval_preference_model"]


def find_best_step(record: Mapping[str, Any], rows: Sequence[dict[str, Any]]) -> int | None:
    """Return the step that `load_best_model_at_end` selects among `rows`, or None if the run does not use it."""
    criterion = Criterion.from_record(record)
    start = max((step for step in list_judge_change_steps(record) if step < len(rows)), default=0)
    best_row = criterion.find_best(rows[start:]) if criterion else None
    return best_row["step"] if best_row else None


def find_result_step(run: RunDirectory) -> int:
    """Return the step that the run's directory stands for. The run must have a finished step."""
    return find_best_step(read_versioned_json(run.record_path), run.read_metrics()) or run.list_finished_steps()[-1]
