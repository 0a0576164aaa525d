"""Evaluation after each epoch of one fit, with early stopping and the best epoch's weights."""

import logging
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mchf_llm.optimization.checkpointing import load_trainable_weights, save_trainable_weights
from mchf_llm.optimization.evaluation_events import EvaluationEvents
from mchf_llm.optimization.history import FitResult
from mchf_llm.utils.atomic_io import read_json, write_into_directory, write_json
from mchf_llm.utils.distributed import broadcast_object, wait_for_everyone

logger = logging.getLogger(__name__)

EVALUATIONS_FILE = "evaluations.json"


class EpochEvaluation(TrainerCallback):
    """Keeps `events.state` up to date, and calls `evaluate`, if given, after each epoch.

    It acts in `on_step_end`, which precedes a checkpoint, so `directory` has every evaluation that a resume skips.
    """

    def __init__(
        self,
        events: EvaluationEvents,
        module: nn.Module,
        directory: Path,
        evaluate: Callable[[], dict[str, Any]] | None,
    ) -> None:
        self.events, self.args, self.module = events, events.args, module
        self.directory, self.evaluate = directory, evaluate
        path = directory / EVALUATIONS_FILE
        self._evaluations: list[dict[str, Any]] = broadcast_object(self.args, read_json(path) if path.exists() else [])

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_training_stop |= self._restore_state(state.log_history, state.global_step)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.events.state.log_history.append(state.log_history[-1])

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        events, step = self.events, state.global_step
        events.state.global_step, events.state.epoch = step, state.epoch
        if self.evaluate is None or (state.epoch % 1 and not control.should_training_stop):
            return
        metrics = broadcast_object(self.args, self.evaluate())
        control.should_training_stop |= events.add_candidate(metrics, None)
        self._evaluations.append({"step": step, "metrics": metrics})
        if (value := events.criterion.get_value(metrics)) is not None:
            logger.info("Epoch %.3g: the validation %s is %.3f.", state.epoch, events.criterion.metric, value)
        if self.args.process_index == 0:
            if self.args.load_best_model_at_end and events.state.best_global_step == step:
                with write_into_directory(self._get_weights_directory(step)) as temporary_directory:
                    save_trainable_weights(self.module, temporary_directory)
            write_json(self.directory / EVALUATIONS_FILE, self._evaluations)

    def finish_fit(self, result: FitResult) -> None:
        """Load the best weights if requested. A fit that resumes after its last update sends no events."""
        self._restore_state(result.history, result.update_count)
        if self.args.load_best_model_at_end and (step := self.events.state.best_global_step):
            logger.info("The result is update %d of %d, with the %s.", step, result.update_count, self.events.criterion)
            wait_for_everyone(self.args)
            load_trainable_weights(self.module, self._get_weights_directory(step))
            wait_for_everyone(self.args)

    def _get_weights_directory(self, step: int) -> Path:
        """An earlier best is kept, because a resume from an earlier checkpoint may need it."""
        return self.directory / f"best-{step}"

    def _restore_state(self, history: Sequence[dict[str, Any]], global_step: int) -> bool:
        """Replay the evaluations up to `global_step`, and return whether the last one stopped the fit."""
        events, epoch, should_stop = self.events, self.events.state.epoch, False
        events.reset_state()
        self._evaluations = [entry for entry in self._evaluations if entry["step"] <= global_step]
        for entry in self._evaluations:
            events.state.global_step = entry["step"]
            should_stop = events.add_candidate(entry["metrics"], None, is_replay=True)
        events.state.global_step, events.state.epoch = global_step, epoch
        events.state.log_history = sorted([*history, *events.state.log_history], key=itemgetter("step"))
        return should_stop
