"""Prompts that carry their row's other columns, such as a gold answer, from the dataset to a judge.

Such a prompt equals the unmodified string or message list and serializes like it, so no digest or stored file changes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

Columns = Mapping[str, Any]


class _TextPrompt(str):
    rows: Sequence[Columns]


class _ChatPrompt(list[dict[str, Any]]):
    rows: Sequence[Columns]


def attach_rows(prompt: Any, rows: Sequence[Columns]) -> Any:
    """Return a copy of `prompt` with the columns of each dataset row in which it occurs."""
    if not any(rows):
        return str(prompt) if isinstance(prompt, str) else list(prompt)
    copy = _TextPrompt(prompt) if isinstance(prompt, str) else _ChatPrompt(prompt)
    copy.rows = rows
    return copy


def get_rows(prompt: object) -> Sequence[Columns]:
    return prompt.rows if isinstance(prompt, _TextPrompt | _ChatPrompt) else ({},)


def attach_columns(prompt: Any, columns: Mapping[str, Any]) -> Any:
    """Add columns to a prompt, to call a judge that reads them without a dataset.

    Args:
        prompt: A string or a list of chat messages.
        columns: The value of each column, by name.

    Returns:
        A prompt that equals `prompt`.
    """
    return attach_rows(prompt, (columns,))


def get_columns(prompt: object) -> Mapping[str, Any]:
    """Return the columns of a prompt's dataset row.

    Args:
        prompt: A prompt that a judge has received.

    Returns:
        The value of each column in the judge's `column_names`, by name.
    """
    return get_rows(prompt)[0]


def keep_first_row(prompt: Any) -> Any:
    return attach_columns(prompt, get_columns(prompt))
