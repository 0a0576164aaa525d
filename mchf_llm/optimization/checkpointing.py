"""Atomic checkpoints of the trainable weights and the `TrainerState`, from which training resumes exactly."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TrainerState

from mchf_llm.utils.atomic_io import TEMPORARY_PATTERN, remove_path, write_atomically
from mchf_llm.utils.distributed import Process, broadcast_object, wait_for_everyone

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "trained.safetensors"
TRAINER_STATE_FILE = "trainer_state.json"


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in `directory`, oldest first."""
    return sorted(directory.glob("checkpoint-*"))


def find_latest_checkpoint(directory: Path, args: Process) -> Path | None:
    """Return the newest checkpoint that the main process sees, on every process."""
    return broadcast_object(args, max(list_checkpoints(directory), default=None))


def get_round_directory(directory: Path, number: int) -> Path:
    """Return the checkpoint directory of one of several consecutive fits, numbered from 1."""
    return directory if number == 1 else directory / f"round-{number}"


def discard_checkpoints(directory: Path) -> None:
    """Discard those of every round."""
    for checkpoint in [*directory.glob("round-*/checkpoint-*"), *list_checkpoints(directory)]:
        _discard_checkpoint(checkpoint)


def _discard_checkpoint(checkpoint: Path) -> None:
    """Rename it first, so that a partly removed checkpoint is never listed."""
    remove_path(checkpoint.rename(checkpoint.with_name(TEMPORARY_PATTERN.replace("*", checkpoint.name))))


def _get_trainable_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}


@contextmanager
def write_checkpoint(directory: Path, args: Process, model: nn.Module, state: TrainerState) -> Iterator[Path]:
    """Save the trainable weights and `state`, then remove older checkpoints. Every process must enter the block.

    Yields the checkpoint's temporary directory, in which the caller saves the optimizer state.
    """
    path = directory / f"checkpoint-{state.global_step:09}"
    is_main_process = args.process_index == 0
    with write_atomically(path, Exception) if is_main_process else nullcontext(path) as temporary_path:
        if is_main_process:
            temporary_path.mkdir()
        temporary_path = broadcast_object(args, temporary_path)
        yield temporary_path
        if is_main_process:
            save_trainable_weights(model, temporary_path)
            state.save_to_json(temporary_path / TRAINER_STATE_FILE)
        wait_for_everyone(args)
    if is_main_process:
        for older_checkpoint in list_checkpoints(directory)[:-1]:
            _discard_checkpoint(older_checkpoint)
    # The launcher kills every process as soon as one exits.
    wait_for_everyone(args)


def load_trainer_state(checkpoint: Path) -> TrainerState:
    state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_FILE)
    logger.info("Resuming after update %d of %d.", state.global_step, state.max_steps)
    return state


def save_trainable_weights(model: nn.Module, directory: Path) -> None:
    copies = {name: weight.to("cpu", copy=True) for name, weight in _get_trainable_weights(model).items()}
    save_file({name: weight.contiguous() for name, weight in copies.items()}, directory / WEIGHTS_FILE)


def load_trainable_weights(model: nn.Module, checkpoint: str | Path) -> None:
    saved_weights = load_file(Path(checkpoint, WEIGHTS_FILE))
    for name, weight in _get_trainable_weights(model).items():
        weight.copy_(saved_weights[name])
