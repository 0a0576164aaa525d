"""The interface between the Markov loop and a training method."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from transformers import TrainerCallback

from mchf_llm.optimization.history import FitResult
from mchf_llm.runs.directory import TEMPORARY_DIRECTORY
from mchf_llm.training.config import MCHFConfig
from mchf_llm.utils.seeding import Stream, derive_seed

Metrics = dict[str, Any]


class Step(NamedTuple):
    """One Markov step to run.

    `directory` receives the pool, and may hold shards and a checkpoint of an interrupted attempt. `update_offset` is
    the number of optimizer updates in earlier steps. `beta` is the config's, unless `target_kl` adapts it.
    """

    number: int
    directory: Path
    update_offset: int
    callbacks: Sequence[TrainerCallback]
    beta: float

    @property
    def checkpoint_directory(self) -> Path:
        return self.directory / TEMPORARY_DIRECTORY

    def derive_seed(self, args: MCHFConfig) -> int:
        return derive_seed(args.seed, Stream.DISTILLATION, self.number) % 2**31


class Outcome(NamedTuple):
    """The result of a step. `compute_metrics` runs on rank 0 only, and does not count towards the step's `seconds`."""

    fit: FitResult
    compute_metrics: Callable[[], Metrics]


class Method(Protocol):
    def run_step(self, step: Step) -> Outcome:
        """Update the policy in place, and write the step's pool."""
