"""The logged history of one fit, on an update axis that spans the run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple, Self

from transformers import TrainerState


class FitResult(NamedTuple):
    """Includes the updates before a resume. The `step` of a `history` row counts the updates of the entire run."""

    history: list[dict[str, float]]
    update_count: int
    mean_loss: float

    @classmethod
    def from_state(cls, state: TrainerState, update_offset: int = 0) -> Self:
        history = [row for row in state.log_history if "loss" in row]
        intervals = pairwise([update_offset, *(row["step"] for row in history)])
        total_loss = sum(row["loss"] * (end - start) for row, (start, end) in zip(history, intervals, strict=True))
        return cls(history, state.global_step, float(total_loss / state.global_step))

    @classmethod
    def concatenate_fits(cls, fits: Sequence[Self]) -> Self:
        """Return the result of consecutive `fits` as that of one."""
        update_count = sum(fit.update_count for fit in fits)
        mean_loss = sum(fit.mean_loss * (fit.update_count / update_count) for fit in fits)
        return cls([row for fit in fits for row in fit.history], update_count, mean_loss)


@contextmanager
def offset_global_step(state: TrainerState, update_offset: int) -> Iterator[None]:
    """Add the updates of earlier Markov steps while logging, so that loggers see one increasing axis."""
    state.global_step += update_offset
    try:
        yield
    finally:
        state.global_step -= update_offset
