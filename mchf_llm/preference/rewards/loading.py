"""Loading of `reward_funcs` from callables, files and import paths."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from mchf_llm.errors import InputError, summarize_error
from mchf_llm.preference.imports import is_installed
from mchf_llm.preference.judges.function import run_python_file
from mchf_llm.preference.names import hash_python_file
from mchf_llm.preference.rewards.function import RewardFunction
from mchf_llm.preference.spec import parse_judge_name

RewardSource = str | Callable[..., Any] | RewardFunction
RewardSources = RewardSource | Sequence[RewardSource] | None

IMPORT_PATH = re.compile(r"\w+([.:]\w+)*")
SOURCE_HINT = "use a function, FILE.py:FUNCTION or an import path, and pass a reward model as preference_model"


def load_reward_functions(sources: RewardSources) -> list[RewardFunction]:
    """A file that defines several of the functions runs once."""
    read_globals = cache(partial(run_python_file, role="reward function"))
    listed: Sequence[Any] = sources if isinstance(sources, list | tuple) else [] if sources is None else [sources]
    return [source if isinstance(source, RewardFunction) else _load_function(source, read_globals) for source in listed]


def _load_function(source: Any, read_globals: Callable[[Path], dict[str, Any]]) -> RewardFunction:
    function, name, file = source, "", None
    if isinstance(source, str | Path):
        scheme, location, name = parse_judge_name(str(source))
        if scheme != "python":
            function, name = _import_function(str(source)), re.split("[.:]", str(source))[-1]
            file = _find_local_file(function)
        elif not name:
            raise InputError(f"reward_funcs has {location}, which names no function; write {location}:FUNCTION")
        elif (function := read_globals(file := Path(location)).get(name)) is None:
            raise InputError(f"{location} defines no function {name!r}")
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise InputError(f"reward_funcs has a {type(function).__name__}; {SOURCE_HINT}")
    inner = _unwrap_partial(function)
    name = name or str(getattr(inner, "__name__", type(inner).__name__))
    return RewardFunction(function, name, [name, hash_python_file(file) if file else _identify_callable(function)])


def _import_function(name: str) -> Any:
    """As in TRL's scripts, a bare name is in `trl.rewards`, and a module may be in the working directory."""
    if not IMPORT_PATH.fullmatch(name):
        raise InputError(f"reward_funcs has {name!r}; {SOURCE_HINT}")
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(f"trl.rewards:{name}" if name.isidentifier() else name)
    except Exception as error:
        raise InputError(f"cannot import {name!r} of reward_funcs ({summarize_error(error)}); {SOURCE_HINT}") from error


def _unwrap_partial(function: Any) -> Any:
    return _unwrap_partial(function.func) if isinstance(function, partial) else function


def _get_definition(function: Any) -> Any:
    function = inspect.unwrap(_unwrap_partial(function))
    return function if inspect.isroutine(function) else type(function)


def _find_local_file(function: Any) -> Path | None:
    with suppress(TypeError, OSError):
        path = Path(inspect.getfile(_get_definition(function)))
        return path if path.is_file() and not is_installed(path) else None
    return None


def _identify_callable(function: Any) -> list[Any]:
    """Return the source and the bound scalars. A library's source is omitted, so that an upgrade blocks no resume."""
    inner, definition, source = _unwrap_partial(function), _get_definition(function), None
    with suppress(TypeError, OSError):
        source = None if is_installed(Path(inspect.getfile(definition))) else inspect.getsource(definition)
    bound = {
        **getattr(getattr(inner, "__self__", inner), "__dict__", {}),
        **(inspect.getclosurevars(inner).nonlocals if inspect.isfunction(inner) else {}),
        **(function.keywords if isinstance(function, partial) else {}),
    }
    return [source, {name: value for name, value in bound.items() if isinstance(value, str | int | float)}]
