"""Follows a run's finished steps: the trainer's state, early stopping, the best step and the terminal output."""

import logging
from collections.abc import Sequence
from typing import Any

from tqdm.auto import tqdm

from mchf_llm.errors import InputError
from mchf_llm.optimization.evaluation_events import EvaluationEvents, prefix_metrics
from mchf_llm.report.console.steps import format_step_metrics
from mchf_llm.report.result_warnings import build_length_baseline_warnings, build_win_rate_warnings
from mchf_llm.report.step_warnings import build_step_warnings
from mchf_llm.runs.directory import RunDirectory, read_versioned_json
from mchf_llm.runs.selection import CRITERION_KEY, find_best_step, list_judge_change_steps
from mchf_llm.training.config import EVALUATION_METRICS, JUDGED_METRICS
from mchf_llm.training.step import Metrics
from mchf_llm.utils.distributed import broadcast_object

logger = logging.getLogger(__name__)


def validate_best_model_metric(events: EvaluationEvents, has_eval_judge: bool) -> None:
    """Raise before any training if the run needs a metric that it will not measure."""
    if events.metric_consumer and JUDGED_METRICS.fullmatch(events.criterion.metric) and not has_eval_judge:
        raise InputError(
            f"{events.metric_consumer} needs metric_for_best_model={events.criterion.metric!r}, which needs a judge "
            "and held-out prompts; pass a preference_model, and set num_eval_prompts or pass an evaluation dataset"
        )


class RunProgress:
    """Lives for one call of `train`, after the run's record is written. Every process must make the same calls."""

    def __init__(self, events: EvaluationEvents, run: RunDirectory, pool_size: int) -> None:
        self.events, self.args, self.run, self.pool_size = events, events.args, run, pool_size
        self.record = broadcast_object(self.args, read_versioned_json(run.record_path))
        self._stored_count = broadcast_object(self.args, len(run.read_metrics()))
        self._rows: list[Metrics] = []
        events.reset_state()
        self._log_warnings(build_length_baseline_warnings(self.record.get("preference_metrics") or {}))

    def find_result_step(self, rows: Sequence[Metrics]) -> int:
        return find_best_step(self.record, rows) or len(rows)

    def add_steps(self, rows: list[Metrics]) -> bool:
        """Handle those of `rows` that are new, and return whether a callback stops the run."""
        if self.args.process_index == 0:
            tqdm.write(format_step_metrics(rows[-1], self.pool_size))
        self._log_warnings(build_step_warnings(rows[-1], self.record["settings"]))
        stop_requests = [self._add_step(row) for row in rows[len(self._rows) :]]
        self._rows = rows
        if stop_requests[-1]:
            logger.info("Stopping after step %d, as a callback requests.", len(rows))
        return stop_requests[-1]

    def log_result(self) -> None:
        step = self.find_result_step(self._rows)
        if self.record[CRITERION_KEY]:
            logger.info("The result is step %d of %d, with the %s.", step, len(self._rows), self.events.criterion)
        self._log_warnings(build_win_rate_warnings(self._rows[step - 1]))

    def _add_step(self, row: Metrics) -> bool:
        events, step = self.events, row["step"]
        events.state.global_step += row["updates"]
        events.state.log_history += self.run.read_history(step)
        if step - 1 in list_judge_change_steps(self.record):
            events.reset_best_model()
        metrics = prefix_metrics(_select_evaluation_metrics(row))
        return events.add_candidate(metrics, self.run.get_step_path(step), is_replay=step <= self._stored_count)

    def _log_warnings(self, warnings: Sequence[str]) -> None:
        for warning in warnings if self.args.process_index == 0 else ():
            logger.warning("%s", warning)


def _select_evaluation_metrics(row: Metrics) -> dict[str, Any]:
    return {name: value for name, value in row.items() if EVALUATION_METRICS.fullmatch(name)}
