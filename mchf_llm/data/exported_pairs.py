"""The rows that `export_pairs` writes: cells that a spreadsheet leaves unchanged, and their exact inverse.

The usual guard against formulas, a leading apostrophe, is not invertible: some spreadsheets remove it and others keep
it. So each text has a visible prefix instead, and a checksum detects any other change.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from mchf_llm.data.cells import Row, UnusableRowError, VerbatimText
from mchf_llm.data.records import Prompt, as_messages, as_text
from mchf_llm.data.turns import TRANSCRIPT_PREFIX
from mchf_llm.errors import InputError

# Changing any of these makes earlier exports unreadable.
ID_COLUMN, ID_PREFIX, ID_LENGTH = "pair_id", "mchf-", 12
JSON_COLUMN = "prompt_json"
TEXT_COLUMNS = ("prompt", "response_a", "response_b")
CELL_PREFIXES = {"prompt": "[Prompt] ", "response_a": "[A] ", "response_b": "[B] ", JSON_COLUMN: "[JSON] "}
# What spreadsheets or CSV readers alter: control characters, tabs, line separators other than \n, trailing whitespace.
UNSAFE_PATTERN = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]|\s\Z|\{(?=U\+)")
ESCAPE_PATTERN = re.compile(r"\{U\+((?!D[89A-F])[0-9A-F]{4})\}")
# Opened with another delimiter, a file has new cells at these positions. A leading space makes each of them text.
FORMULA_START_PATTERN = re.compile(r'(?<=[,;\n])(?=[ "]*[=+\-@])')
FORMULA_GUARD_PATTERN = re.compile(r'(?<=[,;\n]) (?=[ "]*[=+\-@])')


def encode_cell(column: str, text: str) -> str:
    escaped = UNSAFE_PATTERN.sub(lambda match: f"{{U+{ord(match[0]):04X}}}", text)
    return (CELL_PREFIXES[column] + FORMULA_START_PATTERN.sub(" ", escaped)).rstrip(" ")


def decode_cell(column: str, cell: str) -> str:
    escaped = FORMULA_GUARD_PATTERN.sub("", f"{cell.strip()} ".removeprefix(CELL_PREFIXES[column])[:-1])
    return ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), escaped)


def compute_pair_id(texts: Mapping[str, str]) -> str:
    content = json.dumps([texts[column] for column in CELL_PREFIXES])
    return ID_PREFIX + hashlib.sha256(content.encode()).hexdigest()[:ID_LENGTH]


def encode_pair(prompt: Prompt, completion_a: str, completion_b: str) -> dict[str, str]:
    """`prompt` is readable text. Unless it is a single user turn, `prompt_json` has its messages."""
    messages, text = as_messages(prompt), as_text(prompt)
    is_text = messages == as_messages(text) and not text.startswith(TRANSCRIPT_PREFIX)
    serialized = "" if is_text else json.dumps(messages, ensure_ascii=False)
    texts = dict(zip(CELL_PREFIXES, (text, completion_a, completion_b, serialized), strict=True))
    cells = {column: encode_cell(column, value) for column, value in texts.items() if value or column != JSON_COLUMN}
    return cells | {ID_COLUMN: compute_pair_id(texts)}


def is_exported_pair(row: Row) -> bool:
    """Either marker suffices, since an annotator may have deleted a column or a prefix."""
    return _has_prefix(row.get(ID_COLUMN), ID_PREFIX) or all(
        _has_prefix(row.get(column), CELL_PREFIXES[column].rstrip()) for column in TEXT_COLUMNS
    )


def _has_prefix(value: Any, prefix: str) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(prefix)


def decode_pair(row: Row) -> Row:
    """Return `row` with its original texts, in forms that the layouts do not reinterpret."""
    texts = {column: decode_cell(column, _get_text(row, column)) for column in CELL_PREFIXES}
    if (pair_id := _get_text(row, ID_COLUMN).strip()).startswith(ID_PREFIX) and pair_id != compute_pair_id(texts):
        raise UnusableRowError(
            f"the texts have changed since the export; restore them, or clear {ID_COLUMN!r} to accept the change"
        )
    try:
        prompt = json.loads(texts[JSON_COLUMN]) if texts[JSON_COLUMN] else texts["prompt"]
    except ValueError as error:
        raise InputError(f"{JSON_COLUMN!r} is not valid JSON ({error}); restore it from the export") from error
    completions = {
        column: [{"role": "assistant", "content": VerbatimText(texts[column])}] for column in TEXT_COLUMNS[1:]
    }
    return {**row, "prompt": prompt, **completions}


def _get_text(row: Row, column: str) -> str:
    """A data frame has None or NaN for an empty cell."""
    return value if isinstance(value := row.get(column), str) else ""
