"""The optimization loop of every rule and of the preference model."""

import math
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import (
    DefaultFlowCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    enable_full_determinism,
    set_seed,
)
from transformers.trainer_callback import CallbackHandler

from mchf_llm.config.base import OptimizationConfig
from mchf_llm.errors import DivergenceError
from mchf_llm.optimization.batching import BatchSchedule, Update
from mchf_llm.optimization.callbacks import CheckpointCallback, ProgressBarCallback, has_finite_weights
from mchf_llm.optimization.checkpointing import (
    find_latest_checkpoint,
    load_trainable_weights,
    load_trainer_state,
    write_checkpoint,
)
from mchf_llm.optimization.deepspeed_engine import DeepSpeedEngine
from mchf_llm.optimization.engine import Engine, ParameterGroup
from mchf_llm.optimization.history import FitResult, offset_global_step
from mchf_llm.utils.distributed import all_gather_objects
from mchf_llm.utils.signals import defer_signals

Item = TypeVar("Item")
Item_co = TypeVar("Item_co", covariant=True)


class Items(Protocol[Item_co]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Item_co: ...


class Objective(Protocol[Item]):
    """What to train: a module, and a loss over batches of `batch_size` items."""

    @property
    def module(self) -> nn.Module: ...
    @property
    def batch_size(self) -> int: ...

    def build_parameter_groups(self) -> list[ParameterGroup]: ...

    def accumulate_gradients(self, engine: Engine, batch: list[Item], normalizer: float, synchronize: bool) -> Tensor:
        """Backpropagate the sum of the losses of `batch` divided by `normalizer`, and return it detached.

        If `synchronize` is set, exactly one micro-batch, the last, must synchronize, even if `batch` is empty.
        """

    def shrink_micro_batches(self, batch: list[Item]) -> bool:
        """Use less memory from now on, because `batch` ran out of it. Return False if that is impossible."""


class OptimizationLoop(Generic[Item]):
    """Lives for the entire run, with one accelerator and one prepared model. Each Markov step calls `fit` once."""

    def __init__(self, objective: Objective[Item], args: OptimizationConfig) -> None:
        self.objective, self.args = objective, args

    @cached_property
    def engine(self) -> Engine:
        module, groups = self.objective.module.to(self.args.device), self.objective.build_parameter_groups()
        if self.args.sharding == "deepspeed":
            return DeepSpeedEngine(module, groups, self.args, self.objective.batch_size)
        return Engine(module, groups, self.args)

    def fit(
        self,
        items: Items[Item],
        *,
        checkpoint_directory: Path,
        seed: int,
        description: str,
        update_offset: int = 0,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> FitResult:
        """Train on `items`, resuming from the latest checkpoint in `checkpoint_directory` if there is one.

        Args:
            items: The training items.
            checkpoint_directory: Where checkpoints are written.
            seed: Seeds the global generators, and the shuffle unless `data_seed` is set.
            description: The label of the progress bar.
            update_offset: The number of updates in earlier Markov steps, which is added to logged step numbers.
            callbacks: Receive the events that `transformers.Trainer` would send during training.

        Raises:
            DivergenceError: A loss or a weight became non-finite. No checkpoint stores such weights.
        """
        args, engine = self.args, self.engine
        (enable_full_determinism if args.full_determinism else set_seed)(seed)
        schedule = BatchSchedule(len(items), self.objective.batch_size, seed, args)
        checkpoint = find_latest_checkpoint(checkpoint_directory, args)
        state = self._create_state(schedule, checkpoint)
        if checkpoint:
            load_trainable_weights(engine.module, checkpoint)
        if state.global_step < state.max_steps:
            engine.restore_accelerator()
            try:
                engine.restart_optimizer(state.max_steps)
                if checkpoint:
                    engine.load_optimizer(checkpoint)
                with defer_signals() as signals:
                    progress_bar = ProgressBarCallback(description)
                    callbacks = [*callbacks, progress_bar, CheckpointCallback(args.checkpoint_seconds, signals)]
                    fit = _Fit(self.objective, engine, state, callbacks, checkpoint_directory, update_offset)
                    fit.run_epochs(items, schedule)
            finally:
                engine.release_optimizer()
        return FitResult.from_state(state, update_offset)

    def _create_state(self, schedule: BatchSchedule, checkpoint: Path | None) -> TrainerState:
        state = load_trainer_state(checkpoint) if checkpoint else TrainerState(train_batch_size=schedule.batch_size)
        state.max_steps, state.num_train_epochs = schedule.update_count, schedule.epoch_count
        state.is_world_process_zero = self.args.process_index == 0
        state.is_local_process_zero = self.args.local_process_index == 0
        state.compute_steps(self.args, state.max_steps)
        return state


class _Fit(Generic[Item]):
    """One call of `OptimizationLoop.fit`. Values stay on the device until they are logged."""

    def __init__(
        self,
        objective: Objective[Item],
        engine: Engine,
        state: TrainerState,
        callbacks: Sequence[TrainerCallback],
        checkpoint_directory: Path,
        update_offset: int,
    ) -> None:
        self.objective, self.engine, self.args, self.state = objective, engine, engine.args, state
        self.checkpoint_directory, self.update_offset = checkpoint_directory, update_offset
        self.control = TrainerControl()
        self.handler = CallbackHandler(
            [DefaultFlowCallback(), *callbacks], engine.module, None, engine.optimizer, engine.scheduler
        )
        self.last_logged_step, self.unlogged_loss = state.global_step, torch.zeros((), device=self.args.device)
        self.update_metrics: dict[str, Any] = {}

    def run_epochs(self, items: Items[Item], schedule: BatchSchedule) -> None:
        start_time = time.perf_counter()
        self._send_event("on_init_end")
        self._send_event("on_train_begin")
        first_epoch, skipped_update_count = divmod(self.state.global_step, schedule.updates_per_epoch)
        for epoch in range(first_epoch, schedule.epoch_count):
            if self.control.should_training_stop and self.state.global_step:
                break
            self._send_event("on_epoch_begin")
            for update in schedule.list_updates(epoch)[skipped_update_count if epoch == first_epoch else 0 :]:
                self._run_update(items, update)
                self._log_and_save_if_requested()
                if self.control.should_epoch_stop or self.control.should_training_stop:
                    break
            self._send_event("on_epoch_end")
            self._log_and_save_if_requested()
        self._log_loss()
        mean_loss = FitResult.from_state(self.state, self.update_offset).mean_loss
        self._log_metrics({"train_runtime": time.perf_counter() - start_time, "train_loss": mean_loss})
        self._send_event("on_train_end")

    def _run_update(self, items: Items[Item], update: Update) -> None:
        engine, state = self.engine, self.state
        self._send_event("on_step_begin")
        while (loss := self._accumulate_gradients(items, update)) is None:
            clear_device_cache(garbage_collection=True)
        self.unlogged_loss += loss
        gradient_norm = engine.clip_gradients()
        self._send_event("on_pre_optimizer_step")
        engine.optimizer.step()
        self._send_event("on_optimizer_step")
        self.update_metrics = {"grad_norm": gradient_norm, "learning_rate": engine.scheduler.get_last_lr()[0]}
        engine.scheduler.step()
        engine.model.zero_grad()
        state.global_step, state.epoch = state.global_step + 1, update.epoch
        if self.args.torch_empty_cache_steps and state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        self._send_event("on_step_end")

    def _accumulate_gradients(self, items: Items[Item], update: Update) -> Tensor | None:
        """Return the update's loss, or None if it ran out of memory and must be repeated in smaller micro-batches."""
        engine, loss = self.engine, torch.zeros_like(self.unlogged_loss)
        engine.start_update()
        for batch_number, indices in enumerate(update.batches, start=1):
            batch, is_last = [items[index] for index in indices], batch_number == len(update.batches)
            try:
                loss += self.objective.accumulate_gradients(engine, batch, update.items_per_process, is_last)
            except torch.OutOfMemoryError:
                if engine.can_restart_update and self.objective.shrink_micro_batches(batch):
                    return None
                raise
            if not is_last:
                self._send_event("on_substep_end")
        return loss

    def _log_and_save_if_requested(self) -> None:
        # Logging also checks for divergence, so it must precede every checkpoint.
        if self.control.should_log or self.control.should_save:
            self._log_loss()
        if self.control.should_save:
            with write_checkpoint(self.checkpoint_directory, self.args, self.engine.module, self.state) as checkpoint:
                # After the last update, a resume reads only the weights and the history.
                if self.state.global_step < self.state.max_steps:
                    self.engine.save_optimizer(checkpoint)
            self._send_event("on_save")

    def _log_loss(self) -> None:
        """Log the mean loss of the updates since the last log, over all processes."""
        first_step, last_step = self.last_logged_step + 1, self.state.global_step
        if last_step < first_step:
            return
        process_losses = all_gather_objects(self.args, [self.unlogged_loss.item()])
        loss = sum(process_losses) / len(process_losses) / (last_step - self.last_logged_step)
        if not (math.isfinite(loss) and has_finite_weights(self.engine.module)):
            updates = f"at update {last_step}" if first_step == last_step else f"in updates {first_step} to {last_step}"
            raise DivergenceError(
                f"training diverged {updates}: the loss or a weight is not finite; "
                f"lower learning_rate={self.args.learning_rate}"
            )
        self.last_logged_step = last_step
        self.unlogged_loss.zero_()
        metrics = {name: float(value) for name, value in self.update_metrics.items() if value is not None}
        self._log_metrics({"loss": loss, **metrics})

    def _log_metrics(self, metrics: dict[str, float]) -> None:
        logs = {**metrics, "epoch": self.state.epoch}
        with offset_global_step(self.state, self.update_offset):
            self.state.log_history.append({**logs, "step": self.state.global_step})
            self._send_event("on_log", logs=logs)

    def _send_event(self, event: str, **arguments: Any) -> None:
        self.control = getattr(self.handler, event)(self.args, self.state, self.control, **arguments)
