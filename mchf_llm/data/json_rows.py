"""JSON Lines and JSON readers. The content decides the format, because `datasets` writes lines to `.json` files."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from mchf_llm.data.cells import decode_json
from mchf_llm.data.column_inference import CONTEXT_NAMES
from mchf_llm.data.columns import ColumnResolver
from mchf_llm.errors import InputError


def read_json_rows(name: str, lines: Iterable[str], columns: ColumnResolver) -> Iterator[tuple[str, Any]]:
    """Yield each row with its location in the file."""
    numbered = ((number, line) for number, line in enumerate(lines, start=1))
    non_blank = ((number, line) for number, line in numbered if not line.isspace())
    if (first := next(non_blank, None)) is None:
        return
    try:
        document = decode_json(first[1])
    except (json.JSONDecodeError, RecursionError):
        document = _parse_json(first[1] + "".join(line for _, line in numbered), name, first[0])
    if (second := next(non_blank, None)) is None:
        for number, row in enumerate(_extract_rows(document, columns), start=1):
            yield f"{name}, row {number}", row
    else:
        for number, line in chain([first, second], non_blank):
            yield f"{name}, line {number}", _parse_json(line.rstrip(), name, number)


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return decode_json(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from error
    except RecursionError:
        raise InputError(f"{name}, line {first_line}: the JSON value is nested too deeply") from None


def _extract_rows(document: Any, columns: ColumnResolver) -> list[Any]:
    """Accept a list of rows, an object that wraps one such list, a column-oriented table, or a single row."""
    if isinstance(document, list):
        # A list of messages is one prompt, not a list of rows.
        return [document] if document and isinstance(document[0], dict) and "role" in document[0] else document
    if not isinstance(document, dict):
        return [document]
    values = list(document.values())
    lists = [value for key, value in document.items() if isinstance(value, list) and key not in CONTEXT_NAMES]
    if len(lists) == 1 and not columns.count_recognized(document, includes_inferred=False):
        return lists[0]
    if not columns.count_recognized(document):
        return [document]
    if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        return [{column: cells[key] for column, cells in document.items()} for key in values[0]]
    return [document]
