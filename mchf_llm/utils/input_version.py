"""The version of the rules that turn a job's inputs into tokens and texts. A job keeps its version when it resumes.

Version 1 differs from version 2 as follows:

- Datasets: a list of paths is a list of prompts, a file ignores a slice, a one-line CSV cell is stripped, and equal
  scores are not a tie. Evaluation prompts may also be trained on. Tools, tool calls, reasoning, turn lists
  and the columns that `infer_columns` finds are ignored.
- Chat templates: the end-of-turn token is not a stop token, a rendered prompt is rendered again, and offline DPO
  appends the bare completion to the prompt.
- Judges receive no special tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

LATEST_INPUT_VERSION = 2

_input_version = ContextVar("input_version", default=LATEST_INPUT_VERSION)


def get_input_version() -> int:
    return _input_version.get()


def uses_legacy_inputs() -> bool:
    return get_input_version() == 1


@contextmanager
def use_input_version(version: int) -> Iterator[None]:
    """Apply `version` to the datasets that are read, and the objects that are constructed, in this block."""
    token = _input_version.set(version)
    try:
        yield
    finally:
        _input_version.reset(token)
