"""Parsers for the value of one cell: text, a number or a list."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any
from unicodedata import normalize

from mchf_llm.errors import InputError

Row = Mapping[str, Any]

MAX_TEXT_LENGTH = 10_000_000
MISSING_VALUES = frozenset({"", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "nan", "none", "null"})
SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")


class UnusableRowError(Exception):
    """A well-formed row with no training signal. It is dropped and counted; a malformed row raises `InputError`."""


class MissingColumnError(Exception):
    """A required column is absent. The message names the column."""


class JsonNumber(str):
    """A number as it is written in a JSON file, so that the completion 1.50 does not become 1.5."""

    __slots__ = ()


class SerializedMessages(str):
    """A cell that contains serialized messages, as a saved data frame has. It is not literal text."""

    __slots__ = ()


class VerbatimText(str):
    """A completion exactly as a model generated it, which is not normalized."""

    __slots__ = ()


decode_json = json.JSONDecoder(parse_float=JsonNumber, parse_int=JsonNumber, parse_constant=lambda _: None).decode


def normalize_name(name: object) -> str:
    """Convert `name` to snake case: `Response A` becomes `response_a`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def get_cell(row: Row, column: str) -> Any:
    if column not in row:
        raise MissingColumnError(repr(column))
    return row[column]


def parse_text(value: Any, column: str) -> str:
    """Return a string or a number as NFC-normalized text."""
    if isinstance(value, str):
        if len(value) > MAX_TEXT_LENGTH:
            raise InputError(f"{column!r} has {len(value):,} characters; the limit is {MAX_TEXT_LENGTH:,}")
        if not value.isascii() and (surrogate := SURROGATE_PATTERN.search(value)):
            raise InputError(
                f"{column!r} has the lone surrogate {surrogate[0]!a} at index {surrogate.start()}, which is not valid "
                "Unicode; remove it or restore the truncated character"
            )
        return str(value) if isinstance(value, VerbatimText) else normalize("NFC", str(value))
    if value is None or value != value:
        raise UnusableRowError(f"{column!r} has no value")
    if isinstance(value, Real) and not isinstance(value, bool):
        return str(value)
    raise InputError(f"{column!r} must be text, or messages with a role and a content; it is {value!r:.60}")


def is_missing(value: Any) -> bool:
    """Return whether `value` is null or empty, in any of the forms that JSON, Arrow and CSV files have."""
    if isinstance(value, str):
        return value.strip() == "[]" or value.strip().lower() in MISSING_VALUES
    if isinstance(value, list | dict):
        return all(item is None for item in (value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def parse_number(cell: str) -> float | None:
    """Return the number in `cell`, NaN for a missing value, or None if it is not a number.

    A comma is a decimal separator. A value in which it could be a thousands separator ("1,234") gives None.
    """
    with suppress(ValueError):
        return float(cell)
    cell = cell.strip().replace("\N{MINUS SIGN}", "-")
    if cell.lower() in MISSING_VALUES:
        return math.nan
    if not re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell):
        with suppress(ValueError):
            return float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)
    return None


def parse_finite_number(value: Any, column: str) -> float:
    number = parse_number(str(int(value) if isinstance(value, bool) else value))
    if number is None or math.isinf(number):
        raise InputError(f"{column!r} is {value!r:.60}; it must be a number")
    if math.isnan(number):
        raise UnusableRowError(f"{column!r} has no value")
    return number


def parse_list(value: Any, column: str) -> list[Any]:
    """Return a list, decoding it from JSON if it comes from a CSV cell."""
    if value is None or value == "":
        raise UnusableRowError(f"{column!r} has no value")
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, list):
        raise InputError(f"{column!r} must be a list, written as JSON in a CSV cell; it is {value!r:.60}")
    return value
