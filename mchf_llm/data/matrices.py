"""Readers for square matrices, with or without item names, and for reference weights."""

import logging
import math
import re
from collections.abc import Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mchf_llm.data.cells import parse_number
from mchf_llm.data.columns import ColumnResolver
from mchf_llm.data.records import reject_name_variants
from mchf_llm.data.sources import open_text, wrap_read_errors
from mchf_llm.data.tables import read_csv_records
from mchf_llm.errors import InputError

logger = logging.getLogger(__name__)

# Two rates rounded to two decimals can sum to 1.01.
ROUNDING_TOLERANCE = 0.0101
MAX_ITEMS = 2000
MAX_TITLE_ROWS = 10


class Matrix(NamedTuple):
    """A blank cell is NaN. Unnamed items are named by their zero-based index."""

    names: list[str]
    values: NDArray[np.float64]


def read_cells(path: Path, max_rows: int | None = None) -> list[tuple[str, list[str]]]:
    """Return each row with its location, without header detection. The delimiter maximizes the count of numbers."""

    def score_row(row: list[str]) -> int:
        return 2 * ColumnResolver().count_recognized(row) + sum(parse_number(cell) is not None for cell in row)

    rows: list[tuple[str, list[str]]] = []
    with wrap_read_errors(path), open_text(path) as lines:
        for line, row in islice(read_csv_records(str(path), lines, score_row), max_rows):
            if max(len(row), len(rows)) > MAX_ITEMS + 2:
                raise InputError(f"{path}, line {line}: too many items; the limit is {MAX_ITEMS}")
            rows.append((f"{path}, line {line}", row))
    if not rows:
        raise InputError(f"{path} has no rows")
    return rows


def _are_names(cells: Sequence[str]) -> bool:
    return bool(cells) and all(parse_number(cell) is None for cell in cells)


def _is_range_index(cells: Sequence[str]) -> bool:
    """Return whether `cells` are 0, 1, 2, ..., which is how pandas labels an unnamed axis."""
    return list(cells) == [str(index) for index in range(len(cells))]


def _detect_labels(rows: Sequence[list[str]]) -> tuple[bool, bool]:
    """Return whether the first row, and whether the first column, contains item names."""
    first_row, first_column = rows[0], [row[0] for row in rows]
    labels = first_row[1:] if len(first_row) == len(rows) else first_row
    if len(set(labels)) == len(labels) > 1 and (
        labels == first_column[1:]
        or (sorted(labels) == sorted(first_column[1:]) and any(parse_number(cell) is None for cell in labels))
    ):
        return True, True
    has_header = _are_names(first_row[1:]) or (_is_range_index(first_row) and len(rows) == len(first_row) + 1)
    return has_header, _are_names(first_column[has_header:])


def _count_title_rows(rows: Sequence[list[str]]) -> int:
    """Count the rows above a header that repeats the row names, or else the surplus rows that resemble a title."""
    for index, row in enumerate(rows[: min(MAX_TITLE_ROWS + 1, len(rows) - 2)]):
        names = sorted(other_row[0].strip() for other_row in rows[index + 1 :])
        if _are_names(names) and names == sorted(filter(None, map(str.strip, row[1:]))):
            return index
    width = len(rows[-1])
    for index, (row, next_row) in enumerate(pairwise(rows[: MAX_TITLE_ROWS + 1])):
        texts = [cell for cell in row if cell.strip() and not re.fullmatch(r"\s*(19|20)\d\d", cell)]
        precedes_header = _are_names([cell for cell in next_row[1:] if cell.strip()])
        is_short = sum(map(bool, row)) < max(2, width - 1)
        if not (_are_names(texts) and len(rows) - index >= width and (is_short or precedes_header)):
            return index
    return 0


def read_matrix(path: Path) -> Matrix:
    """Read a square matrix whose item names are in the first row, the first column, both or neither."""
    locations, rows = zip(*read_cells(path), strict=True)
    if title_count := _count_title_rows(rows):
        logger.warning("%s: the matrix starts here; skipped the %d rows above it.", locations[title_count], title_count)
    locations, rows = locations[title_count:], tuple([cell.strip() for cell in row] for row in rows[title_count:])
    # Drop a trailing delimiter. A triangular matrix also has a blank last column, but its first row ends in two blanks.
    if any(rows[0][-2:]) and not any(row[-1] for row in rows):
        rows = tuple(row[:-1] for row in rows)
    has_header, has_index = _detect_labels(rows)

    item_count, values = len(rows) - has_header, []
    for location, row in list(zip(locations, rows, strict=True))[has_header:]:
        if len(row) - has_index != item_count:
            raise InputError(f"{location}: {len(row) - has_index} numbers, but the matrix has {item_count} rows")
        values.append([parse_number(cell) for cell in row[has_index:]])
        if None in values[-1]:
            raise InputError(f"{location}: {row[has_index + values[-1].index(None)]!r} is not a number")
    if item_count < 2:
        raise InputError(f"{path} must have at least 2 rows of numbers")

    column_names = rows[0][has_index and len(rows[0]) > item_count :] if has_header else None
    row_names = [row[0] for row in rows[has_header:]] if has_index else None
    names = row_names or column_names or [str(index) for index in range(item_count)]
    if len(set(names)) < len(names):
        raise InputError(f"{path} has two items named {next(name for name in names if names.count(name) > 1)!r}")
    reject_name_variants(names)
    if len(names) != item_count or (column_names and sorted(column_names) != sorted(names)):
        raise InputError(f"{path}: the column names do not match the {item_count} rows")
    order = [column_names.index(name) for name in names] if column_names else slice(None)
    return Matrix(names, np.array(values, dtype=np.float64)[:, order])


def is_utility_matrix(matrix: Matrix) -> bool:
    """Infer the type of a complete matrix: utilities come in opposite signs, and win rates are never negative."""
    if np.isnan(_get_off_diagonal(matrix.values)).any():
        raise InputError("the matrix has blank cells, so its type is ambiguous; pass --input utility or win_rates")
    return bool((matrix.values < 0).any() or not _get_off_diagonal(matrix.values).any())


def _get_off_diagonal(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return values[~np.eye(len(values), dtype=bool)]


def _fill_blanks(matrix: Matrix, total: float) -> NDArray[np.float64]:
    """Fill each blank cell so that `[i, j]` and `[j, i]` sum to `total`."""
    values = np.where(np.isnan(matrix.values), total - matrix.values.T, matrix.values)
    np.fill_diagonal(values, total / 2)
    reject_pairs(matrix, ~np.isfinite(values), "every pair needs a finite number")
    return values


def reject_pairs(matrix: Matrix, is_invalid: NDArray[np.bool_], reason: str) -> None:
    """Raise an error that names the first pair of items for which `is_invalid` is set."""
    if is_invalid.any():
        i, j = np.argwhere(is_invalid)[0]
        cells = f"{matrix.values[i, j]:g} and {matrix.values[j, i]:g}".replace("nan", "blank")
        raise InputError(f"the cells for items {matrix.names[i]} and {matrix.names[j]} are {cells}; {reason}")


def convert_to_utilities(matrix: Matrix, require_antisymmetry: bool) -> NDArray[np.float64]:
    """Symmetrize a matrix that is antisymmetric up to rounding, filling its blanks. Return any other unchanged."""
    values = _fill_blanks(matrix, 0)
    np.fill_diagonal(values, np.nan_to_num(matrix.values.diagonal()))
    is_asymmetric = np.abs(values + values.T) > ROUNDING_TOLERANCE * min(1, np.abs(values).max())
    if not is_asymmetric.any():
        return (values - values.T) / 2
    if require_antisymmetry:
        reject_pairs(matrix, is_asymmetric, "as log-odds they sum to 0; pass --input utility to solve a general U")
    reject_pairs(matrix, ~np.isfinite(matrix.values), "a U that is not antisymmetric needs a number in every cell")
    return matrix.values


def convert_to_win_rates(matrix: Matrix, is_declared: bool) -> NDArray[np.float64]:
    """Accept fractions or percentages. If two rates sum to less than 1, the rest are ties, which count half.

    `is_declared` means that the user has given the matrix's type, so it cannot be one of counts.
    """
    total = 100 if (_get_off_diagonal(matrix.values) > 2).any() else 1
    rates = _fill_blanks(matrix, total) / total
    reject_pairs(matrix, (rates < 0) | (rates > 1), "a win rate must be from 0 to 1")
    reject_pairs(matrix, rates + rates.T > 1 + ROUNDING_TOLERANCE, f"win rates must sum to at most {total}")
    reject_pairs(matrix, rates + rates.T == 0, "a pair that was never compared has no win rate; pass the votes instead")
    # Spreadsheets fill missing cells with 0, which would otherwise be read as ties and change the ranking.
    has_ties, has_zero = rates + rates.T < 1 - ROUNDING_TOLERANCE, (rates == 0) | (rates.T == 0)
    if not (has_ties & ~has_zero).any():
        reason = (
            "the 0 may be a missing value, or no wins with the rest tied; leave missing cells blank and pass "
            "--input win_rates, or count each tie as half a win"
        )
        reject_pairs(matrix, has_ties, reason)
    if has_ties.any() and np.isnan(_get_off_diagonal(matrix.values)).any():
        logger.warning("Some pairs have ties, but a pair with a blank cell is read as having none.")
    if total == 100 and has_ties.any() and not is_declared:
        # Counts are likely if every pair has the same total, or if most comparisons of a pair would be ties.
        sums = rates + rates.T
        is_constant = len(rates) > 2 and np.ptp(_get_off_diagonal(sums)) < ROUNDING_TOLERANCE / 2
        reason = "counts of wins are not rates; if these are percentages and the rest are ties, pass --input win_rates"
        reject_pairs(matrix, has_ties & (is_constant | (sums < 0.5)), reason)
        logger.warning("Read the matrix as percentages, and the rest of each pair's 100 as ties, not as win counts.")
    return (rates + (1 - rates.T)) / 2


def read_weights(source: str, names: Sequence[str]) -> list[float]:
    """Read comma-separated numbers, a file of numbers, or a file with `name,weight` on each line."""
    rows = [source.split(",")]
    if any(parse_number(cell.strip()) is None for cell in rows[0]):
        rows = [row for _, row in read_cells(Path(source).expanduser())]
    rows = [[cell.strip() for cell in row] for row in rows]
    rows = rows[_are_names(rows[0][-1:]) :]
    if len(rows) > 1 and all(len(row) == 2 for row in rows):
        if sorted(name for name, _ in rows) != sorted(names):
            mismatched = sorted({name for name, _ in rows} ^ set(names))
            hint = f"; see {mismatched[0]!r}" if mismatched else ""
            raise InputError(f"reference={source!r} must name each item once{hint}")
        rows = [[weight] for _, weight in sorted(rows, key=lambda row: names.index(row[0]))]
    weights = [parse_number(cell) for row in rows for cell in row]
    return [math.nan if weight is None else weight for weight in weights]
