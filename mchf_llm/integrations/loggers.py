"""The loggers of `report_to`, opened once for the entire run instead of once per Markov step."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.integrations import TensorBoardCallback, get_reporting_integration_callbacks

from mchf_llm.config.base import OptimizationConfig
from mchf_llm.errors import InputError, summarize_error
from mchf_llm.integrations.wandb import WandbRun
from mchf_llm.runs.directory import RunDirectory, read_versioned_json

logger = logging.getLogger(__name__)


class Loggers(TrainerCallback):
    """Forwards metrics to the loggers in `report_to` and to `user_callbacks`. A logger's failure is only a warning."""

    def __init__(self, args: OptimizationConfig, model: Any, user_callbacks: Sequence[TrainerCallback] = ()) -> None:
        self.args, self.model = args, model
        self.user_callbacks = [callback() if isinstance(callback, type) else callback for callback in user_callbacks]
        is_main_process = args.process_index == 0
        self.state = TrainerState(
            is_world_process_zero=is_main_process, is_local_process_zero=args.local_process_index == 0
        )
        self.names = args.report_to if is_main_process else []
        self.integrations: list[TrainerCallback] = []
        self.wandb: WandbRun | None = None
        self._has_warned = False

    @property
    def callbacks(self) -> list[TrainerCallback]:
        """The callbacks to pass to each optimization loop."""
        return [self, *self.user_callbacks]

    @contextmanager
    def open_integrations(self, record_path: Path) -> Iterator[None]:
        classes = get_reporting_integration_callbacks([name for name in self.names if name != "wandb"])
        self.integrations = [cls() for cls in classes]
        for integration in self.integrations:
            if isinstance(integration, TensorBoardCallback):
                integration.logging_dir = integration.logging_dir or str(record_path.parent / "tensorboard")
        if "wandb" in self.names:
            self.wandb = self._call_logger(WandbRun, read_versioned_json(record_path))
        self._dispatch_event("on_init_end")
        self._dispatch_event("on_train_begin")
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            self._dispatch_event("on_train_end")
            if self.wandb:
                self._call_logger(self.wandb.finish, has_failed)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self.wandb:
            self._call_logger(self.wandb.log_updates, state.log_history)

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        self.state.global_step, self.state.epoch = state.global_step, state.epoch
        self._dispatch_event("on_log", logs=logs)
        if self.wandb:
            self._call_logger(self.wandb.log_updates, [{**logs, "step": state.global_step}])

    def log_step(self, run: RunDirectory, rows: Sequence[dict[str, Any]]) -> None:
        """Log the last row of metrics, and backfill the earlier rows that W&B has not received."""
        self.state.global_step = sum(row["updates"] for row in rows)
        self._log_metrics({f"chain/{name}": value for name, value in rows[-1].items() if value is not None})
        if self.wandb:
            self._call_logger(self.wandb.log_steps, run, rows)

    def log_results(self, metrics: dict[str, Any]) -> None:
        """Log the final metrics of a preference model."""
        self._log_metrics(logs := {name: value for name, value in metrics.items() if value is not None})
        if self.wandb:
            self._call_logger(self.wandb.log_results, logs)

    def _log_metrics(self, logs: dict[str, float]) -> None:
        self._dispatch_event("on_log", logs=logs)
        for callback in self.user_callbacks:
            callback.on_log(self.args, self.state, TrainerControl(), logs=logs, model=self.model)

    def _dispatch_event(self, event: str, **kwargs: Any) -> None:
        for integration in self.integrations:
            self._call_logger(
                getattr(integration, event), self.args, self.state, TrainerControl(), model=self.model, **kwargs
            )

    def _call_logger(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except InputError:
            raise
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("A logger in report_to failed; the run continues without it: %s", summarize_error(error))
            return None
