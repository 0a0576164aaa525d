"""Log a training run to one W&B run. Metrics missed during a restart or an outage are backfilled from disk."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mchf_llm.errors import InputError, summarize_error
from mchf_llm.integrations.wandb_tables import build_step_tables
from mchf_llm.runs.directory import RunDirectory

DEFAULT_PROJECT = "mchf-llm"
UPDATE_AXIS, STEP_AXIS = "train/global_step", "chain/step"
LOGGED_RECORD_KEYS = (
    "method",
    "base_model",
    "backbone",
    "preference_model",
    "dataset",
    "processes",
    "versions",
    "changed_from",
)


class WandbRun:
    """Reuses a W&B run that the user has already started, and leaves that one open."""

    def __init__(self, record: dict[str, Any]) -> None:
        import wandb

        self.wandb, config = wandb, record["settings"]
        self.owns_run = wandb.run is None
        try:
            self.run = wandb.run or wandb.init(
                id=record["id"],
                resume="allow",
                project=os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
                name=config["run_name"] or os.environ.get("WANDB_NAME") or Path(config["output_dir"]).resolve().name,
                group=config["run_group"],
                job_type=record.get("method", "preference"),
                # The metadata includes the command line, which may contain a token.
                settings=wandb.Settings(x_disable_meta=True),
            )
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise InputError(f"W&B rejected the run: {summarize_error(error)}") from error
        self.run.config.update(
            config | {key: record[key] for key in LOGGED_RECORD_KEYS if key in record}, allow_val_change=True
        )
        for axis, metrics in ((UPDATE_AXIS, "train/*"), (STEP_AXIS, "chain/*")):
            self.run.define_metric(axis)
            self.run.define_metric(metrics, step_metric=axis)
        self._last_logged = {
            axis: self.run.summary.get(axis, 0) if self.owns_run else 0 for axis in (UPDATE_AXIS, STEP_AXIS)
        }

    def log_updates(self, history: Sequence[dict[str, Any]]) -> None:
        """Log the rows not logged yet. `history` has the format of `TrainerState.log_history`."""
        for row in history:
            if "loss" in row and row["step"] > self._last_logged[UPDATE_AXIS]:
                self._last_logged[UPDATE_AXIS] = row["step"]
                self.run.log({UPDATE_AXIS if name == "step" else f"train/{name}": value for name, value in row.items()})

    def log_steps(self, run: RunDirectory, rows: Sequence[dict[str, Any]]) -> None:
        for row in rows[self._last_logged[STEP_AXIS] :]:
            step = self._last_logged[STEP_AXIS] = row["step"]
            self.log_updates(run.read_history(step))
            tables = {
                f"tables/{name}": self._build_table(table)
                for name, table in build_step_tables(run, step).items()
                if table
            }
            self.run.log({f"chain/{name}": value for name, value in row.items() if value is not None} | tables)

    def log_results(self, metrics: dict[str, float]) -> None:
        self.run.summary.update({name.replace("eval_", "eval/"): value for name, value in metrics.items()})

    def _build_table(self, rows: Sequence[dict[str, Any]]) -> Any:
        return self.wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])

    def finish(self, has_failed: bool) -> None:
        if self.owns_run:
            self.run.finish(exit_code=int(has_failed))
