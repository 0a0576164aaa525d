"""Callbacks shared by the optimization loop and the baselines' TRL trainers."""

import time
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mchf_llm.errors import DivergenceError
from mchf_llm.utils.distributed import all_reduce_max
from mchf_llm.utils.progress import create_progress_bar
from mchf_llm.utils.signals import StopRequested


class ProgressBarCallback(TrainerCallback):
    """Shows one progress bar, with the last logged loss."""

    def __init__(self, description: str) -> None:
        self.description = description

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar = create_progress_bar(args, self.description, state.max_steps, "update", state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if "loss" in logs:
            self.bar.set_postfix(loss=logs["loss"], refresh=False)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.close()


class CheckpointCallback(TrainerCallback):
    """Requests a checkpoint every `seconds`, every `save_steps` updates, after the last update and after a signal.

    `signals` is the list that `defer_signals` yields. Checkpoints are requested only at a `multiple` of updates.
    """

    def __init__(self, seconds: float, signals: list[int], multiple: int = 1) -> None:
        self.seconds, self.signals, self.multiple = seconds, signals, multiple
        self.last_save_time, self.is_stopping = time.monotonic(), False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step % self.multiple:
            return
        is_time_due, signal_number = all_reduce_max(
            args, time.monotonic() - self.last_save_time >= self.seconds, max(self.signals, default=0)
        )
        self.is_stopping = signal_number > 0
        if self.is_stopping:
            self.signals[:] = [signal_number]
        is_step_due = state.save_steps > 0 and state.global_step % state.save_steps < self.multiple
        if is_time_due or is_step_due or self.is_stopping or state.global_step == state.max_steps:
            # A checkpoint does not store the loss accumulated since the last log.
            control.should_save = control.should_log = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.last_save_time = time.monotonic()
        if self.is_stopping:
            raise StopRequested


def has_finite_weights(model: nn.Module) -> bool:
    """Return whether every trainable weight is finite. This synchronizes with the device."""
    weights = [weight.detach() for weight in model.parameters() if weight.requires_grad]
    return bool(torch.nn.utils.get_total_norm(weights).isfinite())


class FiniteWeightsCallback(TrainerCallback):
    """Raises `DivergenceError` after an update that makes a weight non-finite, before any checkpoint stores it."""

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **_: Any
    ) -> None:
        if not has_finite_weights(model):
            raise DivergenceError(
                f"training diverged at update {state.global_step + 1}; lower learning_rate={args.learning_rate}"
            )


class LogLastUpdateCallback(TrainerCallback):
    """Logs the last update, because `transformers.Trainer` averages the loss over processes only when it logs."""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_log |= state.global_step == state.max_steps or control.should_training_stop
