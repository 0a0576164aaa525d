"""Dispatch a command, and report each expected error as one line with its exit status."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from mchf_llm.errors import DiskFullError, InputError, is_disk_full
from mchf_llm.report.console.text import escape_control_characters

COMMANDS = {
    "quickstart": "run the full pipeline on bundled data",
    "train-preference": "train a preference model on labelled pairs",
    "train": "align a language model to a judge",
    "diagnose": "measure, before training, whether a reward model can represent a judge",
    "sample": "run the Markov chain at inference time, without training",
    "evaluate": "measure the win rates of runs and models, or a judge's accuracy on labelled pairs",
    "compare": "train several methods and compare them in one table",
    "report": "write report.html for a run, an evaluation or a comparison",
    "push": "upload a run or a preference model to the Hub",
    "export": "merge an adapter into its base model",
    "export-pairs": "write the pairs of a run whose votes would be most informative",
    "data": "show how a dataset is parsed",
    "solve": "solve a preference matrix or a file of votes exactly",
}
EXIT_OUT_OF_MEMORY = 1
EXIT_INTERRUPTED = 130
DISK_FULL_MESSAGE = "the disk is full; free some space, and rerun the same command"
OUT_OF_MEMORY_MESSAGE = (
    "the GPU is out of memory; lower cache_tokens or tokens_per_pass, or set --activation_checkpointing"
)


class Parser(argparse.ArgumentParser):
    """Raises `InputError` for an invalid flag, so that it is reported like any other invalid input."""

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def expand_home(path: str) -> str:
    """Expand a leading `~`, which the shell leaves unchanged in a recipe and after `--flag=`."""
    # `Path.expanduser` raises for an unknown user, and normalizes text that is a Hub id or a URL.
    return os.path.expanduser(path)  # noqa: PTH111


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    parser = argparse.ArgumentParser(prog="mchf", description="Align language models to pairwise preferences.")
    parser.add_argument("--version", action="version", version=version("mchf-llm"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, description in COMMANDS.items():
        subparsers.add_parser(name, help=description, add_help=False)
    args, flags = parser.parse_known_args(argv)
    _configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A completion can contain characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        import_module(f"mchf_llm.cli.{args.command.replace('-', '_')}").run_command(flags)
    except Exception as error:
        if os.environ.get("MCHF_TRACEBACK") or (failure := _classify_error(error)) is None:
            raise
        message, exit_status = failure
        # A message can quote a file name, a dataset cell or a server response.
        print(f"mchf {args.command}: error: {escape_control_characters(message)}", file=sys.stderr)
        return exit_status
    except KeyboardInterrupt:
        print(f"mchf {args.command}: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0


def _classify_error(error: Exception) -> tuple[str, int] | None:
    """Return the message and exit status of an expected error, or None for one that needs a traceback."""
    if isinstance(error, InputError):
        return str(error), error.exit_status
    if is_disk_full(error):
        return DISK_FULL_MESSAGE, DiskFullError.exit_status
    if type(error).__name__ == "OutOfMemoryError":  # Matched by name, to avoid importing torch.
        return OUT_OF_MEMORY_MESSAGE, EXIT_OUT_OF_MEMORY
    return None


class _TqdmHandler(logging.Handler):
    """Writes log records above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write("\n".join(map(escape_control_characters, self.format(record).split("\n"))), file=sys.stderr)


def _configure_logging() -> None:
    """Log from rank 0 only, and clear the libraries' progress bars when they finish."""
    os.environ.setdefault("TQDM_LEAVE", "")
    logger = logging.getLogger("mchf_llm")
    logger.handlers = [_TqdmHandler()]
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
