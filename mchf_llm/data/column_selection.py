"""Selection of the dataset columns that a judge reads. Other columns affect no digest, cache key or prompt count."""

import json
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any

from mchf_llm.data.cells import JsonNumber
from mchf_llm.data.columns import format_names
from mchf_llm.data.records import Prompt, get_prompt_key
from mchf_llm.data.row_columns import Columns, attach_columns, get_columns, get_rows
from mchf_llm.errors import InputError


@dataclass(frozen=True)
class ColumnRequest:
    """The columns that a judge reads. An `optional` one is read if the dataset has it."""

    required: frozenset[str] = frozenset()
    optional: frozenset[str] = frozenset()
    reads_all: bool = False

    @classmethod
    def from_signature(cls, function: Callable[..., Any], positional_count: int = 0) -> "ColumnRequest":
        """Request the keyword parameters of `function` that follow its first `positional_count` arguments."""
        try:
            parameters = list(signature(function).parameters.values())
        except (TypeError, ValueError):
            return cls()
        named = [
            parameter
            for index, parameter in enumerate(parameters)
            if parameter.kind is Parameter.KEYWORD_ONLY
            or (parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and index >= positional_count)
        ]
        required = frozenset(parameter.name for parameter in named if parameter.default is Parameter.empty)
        kinds = {parameter.kind for parameter in parameters}
        # A decorator's `*args, **kwargs` does not show that the wrapped function accepts columns.
        is_wrapper = positional_count > 0 and Parameter.VAR_POSITIONAL in kinds
        optional = frozenset(parameter.name for parameter in named) - required
        return cls(required, optional, Parameter.VAR_KEYWORD in kinds and not is_wrapper)

    @classmethod
    def merge_requests(cls, requests: Iterable["ColumnRequest"]) -> "ColumnRequest":
        requests = list(requests)
        return cls(
            frozenset(name for request in requests for name in request.required),
            frozenset(name for request in requests for name in request.optional),
            any(request.reads_all for request in requests),
        )

    def __contains__(self, name: str) -> bool:
        return self.reads_all or name in self.required or name in self.optional

    def filter_columns(self, columns: Columns) -> dict[str, Any]:
        return {name: value for name, value in columns.items() if name in self}

    def resolve_names(self, prompts: Iterable[Prompt], dataset_name: str = "the dataset") -> list[str]:
        """Return the requested columns that `prompts` have. Raise if they lack a required one."""
        available = list_column_names(prompts)
        if missing := sorted(self.required - set(available)):
            raise InputError(
                f"the judge or a reward function reads the column {missing[0]!r}, but {dataset_name} has "
                f"{f'only {format_names(available)}' if available else 'no column'} besides the prompt; add that column"
            )
        return [name for name in available if name in self]

    def select_columns(self, prompts: Sequence[Prompt], dataset_name: str = "the dataset") -> list[Prompt]:
        return expand_rows(prompts, self.resolve_names(prompts, dataset_name) if prompts else ())


def list_column_names(prompts: Iterable[Prompt]) -> list[str]:
    return sorted({name for prompt in prompts for row in get_rows(prompt) for name in row})


def expand_rows(prompts: Iterable[Prompt], names: Collection[str]) -> list[Prompt]:
    """Keep only the columns `names`, with None where a row lacks one.

    A prompt that was merged from several rows occurs once for each distinct combination of their values.
    """
    if not names:
        return [attach_columns(prompt, {}) for prompt in prompts]
    expanded = []
    for prompt in prompts:
        rows = ({name: _restore_json_types(row.get(name)) for name in names} for row in get_rows(prompt))
        expanded += [attach_columns(prompt, row) for row in {_serialize_columns(row): row for row in rows}.values()]
    return expanded


def get_row_key(prompt: Prompt) -> Hashable:
    """Return a key that differs between equal prompts with different columns."""
    columns = get_columns(prompt)
    return get_prompt_key(prompt), _serialize_columns(columns) if columns else ""


def _serialize_columns(columns: Columns) -> str:
    return json.dumps(columns, default=str)


def _restore_json_types(value: Any) -> Any:
    """The JSON reader keeps numbers as text, for prompts and completions. A column gets Python numbers."""
    if isinstance(value, str):
        return json.loads(value) if isinstance(value, JsonNumber) else str(value)
    if isinstance(value, Mapping):
        return {key: _restore_json_types(element) for key, element in value.items()}
    return list(map(_restore_json_types, value)) if isinstance(value, list) else value
