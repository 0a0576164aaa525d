"""The part of `transformers.Trainer`'s interface that all trainers share."""

from collections.abc import Sequence

from transformers import TrainerCallback, TrainerState

from mchf_llm.config.base import OptimizationConfig
from mchf_llm.optimization.evaluation_events import EvaluationEvents


class BaseTrainer:
    def __init__(self, args: OptimizationConfig, callbacks: Sequence[TrainerCallback]) -> None:
        self._events = EvaluationEvents(args, callbacks)
        self.callback_handler = self._events.handler

    @property
    def state(self) -> TrainerState:
        """The `TrainerState` of the entire run: `global_step`, `log_history` and the `best_*` attributes."""
        return self._events.state

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        """Add a callback, before `train` is called.

        Args:
            callback: A `TrainerCallback`, or a class to instantiate.
        """
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> TrainerCallback | None:
        """Remove a callback, and return it.

        Args:
            callback: A `TrainerCallback`, or a class whose first instance is removed.

        Returns:
            The callback, or `None` if the trainer does not have it.
        """
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        """Remove a callback.

        Args:
            callback: A `TrainerCallback`, or a class whose first instance is removed.
        """
        self.callback_handler.remove_callback(callback)
