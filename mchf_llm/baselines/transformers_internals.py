"""Every use of the private API of transformers' `Trainer` and `TrainingArguments`."""

from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainingArguments

from mchf_llm.baselines.private_api import replace_attribute, require_methods
from mchf_llm.optimization.callbacks import (
    CheckpointCallback,
    FiniteWeightsCallback,
    LogLastUpdateCallback,
    ProgressBarCallback,
)
from mchf_llm.optimization.checkpointing import (
    find_latest_checkpoint,
    load_trainable_weights,
    load_trainer_state,
    write_checkpoint,
)
from mchf_llm.optimization.history import FitResult, offset_global_step
from mchf_llm.training.step import Step
from mchf_llm.utils.signals import defer_signals

TRAINER_METHODS = {
    "_save_checkpoint": "model, trial",
    "_load_from_checkpoint": "resume_from_checkpoint, model",
    "_save_rng_state": "output_dir",
    "_save_optimizer_and_scheduler": "output_dir",
}


def check_transformers_api() -> None:
    require_methods("transformers", Trainer, TRAINER_METHODS)


def copy_device_config(source: TrainingArguments, destination: TrainingArguments) -> None:
    """Copy the precision and the GPU count. With several visible GPUs, `Trainer` would otherwise use DataParallel."""
    replace_attribute("transformers", destination, "mixed_precision", source.mixed_precision)
    replace_attribute("transformers", destination, "_n_gpu", source.n_gpu)


class ResumableTrainer(Trainer):
    """A `Trainer` with the checkpoints, callbacks and update numbering of the optimization loop.

    `Trainer`'s standard checkpoints include frozen weights, pickle the config, and are not written atomically.
    """

    def fit_step(self, step: Step, description: str, checkpoint_seconds: float, multiple: int = 1) -> FitResult:
        """Train, resuming from the step's checkpoint if any. Checkpoints are saved at a `multiple` of updates only."""
        self._markov_step = step
        checkpoint = find_latest_checkpoint(step.checkpoint_directory, self.args)
        if checkpoint and (state := load_trainer_state(checkpoint)).global_step == state.max_steps:
            load_trainable_weights(self.model, checkpoint)
            return FitResult.from_state(state, step.update_offset)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.add_callback(ProgressBarCallback(f"Step {step.number}: {description}"))
        self.add_callback(FiniteWeightsCallback())
        self.add_callback(LogLastUpdateCallback())
        with defer_signals() as signals:
            self.add_callback(CheckpointCallback(checkpoint_seconds, signals, multiple))
            self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        return FitResult.from_state(self.state, step.update_offset)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        with offset_global_step(self.state, self._markov_step.update_offset):
            super().log(logs, start_time)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with write_checkpoint(self._markov_step.checkpoint_directory, self.args, self.model, self.state) as path:
            self._save_rng_state(str(path))
            if self.args.process_index == 0:
                self._save_optimizer_and_scheduler(str(path))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load_trainable_weights(self.model, Path(resume_from_checkpoint))
