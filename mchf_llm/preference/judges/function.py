"""A judge written in Python, as a function that returns the complete matrix."""

import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mchf_llm.data.column_selection import ColumnRequest
from mchf_llm.data.records import Prompt
from mchf_llm.data.row_columns import get_columns
from mchf_llm.errors import InputError, ServiceUnavailableError, summarize_error
from mchf_llm.preference.base import PreferenceModel

JudgeFunction = Callable[..., Any]

_loading_files: set[Path] = set()


def run_python_file(path: Path, role: str) -> dict[str, Any]:
    """Return the globals of the file `path`. `role` names what it defines, for error messages."""
    if not path.is_file():
        raise InputError(f"the {role}'s file {path} does not exist")
    if (resolved := path.resolve()) in _loading_files:
        raise InputError(f"the judge file {path} includes itself")
    _loading_files.add(resolved)
    # Like a script, the file may import modules from its own directory.
    sys.path.append(str(resolved.parent))
    try:
        return runpy.run_path(str(path))
    except ServiceUnavailableError:
        raise
    except Exception as error:
        raise InputError(f"{path} failed to load with {type(error).__name__}: {summarize_error(error)}") from error
    finally:
        _loading_files.remove(resolved)


def build_column_request(function: Callable[..., Any]) -> ColumnRequest:
    """A parameter with a default is the function's own option, which a column of that name must not override."""
    return replace(ColumnRequest.from_signature(function, 2), optional=frozenset())


class FunctionJudge(PreferenceModel):
    """`function(prompt, responses, **columns)` returns an n × n array of log-odds."""

    def __init__(self, function: JudgeFunction, request: ColumnRequest | None = None) -> None:
        self.function, self._request = function, request or build_column_request(function)

    @property
    def column_request(self) -> ColumnRequest:
        return self._request

    @classmethod
    def load_from_file(cls, path: Path, name: str) -> PreferenceModel:
        """Run the file `path`, and return its function or `PreferenceModel` instance called `name`."""
        function = run_python_file(path, "preference model").get(name)
        if isinstance(function, PreferenceModel):
            return function
        if not callable(function):
            raise InputError(f"{path} defines no function {name!r}")
        return cls(function)

    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        return [self._compute_matrix(prompt, list(group)) for prompt, group in zip(prompts, responses, strict=True)]

    def _compute_matrix(self, prompt: Prompt, completions: list[str]) -> Tensor:
        columns = self._request.filter_columns(get_columns(prompt))
        try:
            result = self.function(prompt, completions, **columns)
        except ServiceUnavailableError:
            raise
        except Exception as error:
            raise InputError(
                f"the preference function raised {type(error).__name__}: {summarize_error(error)}"
            ) from error
        try:
            return result if isinstance(result, Tensor) else torch.from_numpy(np.array(result, dtype=np.float32))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"the preference function returned the wrong shape or type: {summarize_error(error)}"
            ) from error
