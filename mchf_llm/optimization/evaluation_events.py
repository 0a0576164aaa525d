"""A trainer's callbacks, its `TrainerState` for the entire run, and the events of its evaluations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import DefaultFlowCallback, EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler

from mchf_llm.config.base import OptimizationConfig
from mchf_llm.errors import InputError
from mchf_llm.runs.selection import EVAL_PREFIX, Criterion
from mchf_llm.utils.distributed import all_reduce_max


def prefix_metrics(metrics: Mapping[str, Any], prefix: str = "eval") -> dict[str, Any]:
    """Name the metrics as `transformers.Trainer.evaluate` does, and omit those that were not measured."""
    return {f"{prefix}_{name.removeprefix(EVAL_PREFIX)}": value for name, value in metrics.items() if value is not None}


class EvaluationEvents:
    """Every process must make the same calls."""

    def __init__(self, args: OptimizationConfig, callbacks: Sequence[TrainerCallback]) -> None:
        self.args, self.criterion = args, Criterion.from_config(args)
        self.handler = CallbackHandler([DefaultFlowCallback(), *(callbacks or ())], None, None, None, None)
        self.reset_state()

    @property
    def early_stopping_callbacks(self) -> list[TrainerCallback]:
        return [callback for callback in self.handler.callbacks if isinstance(callback, EarlyStoppingCallback)]

    @property
    def fit_callbacks(self) -> list[TrainerCallback]:
        """The callbacks of each fit. `EarlyStoppingCallback` would reject a fit, as a fit has no `eval_strategy`."""
        excluded_classes = (DefaultFlowCallback, EarlyStoppingCallback)
        return [callback for callback in self.handler.callbacks if not isinstance(callback, excluded_classes)]

    @property
    def metric_consumer(self) -> str | None:
        """The feature that needs `metric_for_best_model`, if any."""
        if self.args.load_best_model_at_end:
            return "load_best_model_at_end"
        return "EarlyStoppingCallback" if self.early_stopping_callbacks else None

    @property
    def has_listener(self) -> bool:
        return any(type(callback).on_evaluate is not TrainerCallback.on_evaluate for callback in self.handler.callbacks)

    def reset_state(self) -> None:
        self.state = TrainerState(
            is_world_process_zero=self.args.process_index == 0, is_local_process_zero=self.args.local_process_index == 0
        )
        self.reset_best_model()

    def reset_best_model(self) -> None:
        self._best_metrics: dict[str, Any] = {}
        self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None

    def send_evaluation(self, metrics: dict[str, Any], is_replay: bool = False) -> bool:
        """Log `metrics` at `state.global_step`, and return whether a callback of any process requests a stop.

        A replayed evaluation was sent before a resume. It only restores the counters of early stopping.
        """
        args, state, control = self.args, self.state, TrainerControl()
        state.log_history.append({**metrics, "step": state.global_step})
        if is_replay:
            for callback in self.early_stopping_callbacks:
                callback.on_evaluate(args, state, control, metrics=dict(metrics))
        else:
            control = self.handler.on_log(args, state, control, dict(metrics))
            control = self.handler.on_evaluate(args, state, control, dict(metrics))
        return bool(all_reduce_max(args, control.should_training_stop)[0])

    def add_candidate(self, metrics: dict[str, Any], checkpoint: Path | None, is_replay: bool = False) -> bool:
        """`send_evaluation`, then update the best model: `EarlyStoppingCallback` compares with the previous best."""
        value = self.criterion.get_value(metrics)
        if value is None and self.metric_consumer and not is_replay:
            raise InputError(
                f"metric_for_best_model is {self.args.metric_for_best_model!r}, which was not measured; "
                f"set it to one of {', '.join(name.removeprefix(EVAL_PREFIX) for name in metrics)}"
            )
        should_stop, state = self.send_evaluation(metrics, is_replay), self.state
        if self.criterion.find_best([self._best_metrics, metrics]) is metrics:
            self._best_metrics, state.best_metric, state.best_global_step = metrics, value, state.global_step
            state.best_model_checkpoint = str(checkpoint) if checkpoint else None
        return should_stop
