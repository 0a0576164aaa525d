"""CSV and TSV readers with delimiter and header detection. Cells are never converted from text."""

import csv
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, tee

from mchf_llm.data.cells import SerializedMessages, decode_json, normalize_name
from mchf_llm.data.columns import ColumnResolver
from mchf_llm.errors import InputError
from mchf_llm.utils.input_version import uses_legacy_inputs

logger = logging.getLogger(__name__)

CsvRecord = tuple[int, list[str]]

DELIMITERS = ",\t;|"
SNIFF_LINE_COUNT = 20
MIN_INDENT = 2
MAX_FIELD_SIZE = 2**31 - 1
JSON_PREFIX = re.compile(r" *[\[{]")
MESSAGES_PREFIX = re.compile(r""" *\[\s*\{\s*["'](role|content|from|value|tool_calls|reasoning_content)["']\s*:""")


def read_csv_records(name: str, lines: Iterable[str], score_row: Callable[[list[str]], int]) -> Iterator[CsvRecord]:
    """Yield each non-blank row with its first line number. The delimiter maximizes `score_row` on the first lines."""
    csv.field_size_limit(MAX_FIELD_SIZE)
    lines = iter(lines)
    head = list(islice(lines, SNIFF_LINE_COUNT))

    def score_delimiter(delimiter: str) -> int:
        return max(map(score_row, csv.reader(head, delimiter=delimiter, skipinitialspace=True)), default=0)

    delimiter = max("\t" + DELIMITERS if ".tsv" in name.lower() else DELIMITERS, key=score_delimiter)
    if head and re.fullmatch(r"sep=.\s*", head[0]):
        delimiter, head[0] = head[0][4], "\n"
    header = max(csv.reader(head, delimiter=delimiter), key=score_row, default=[])
    is_padded = any(cell.startswith(" ") for cell in header)
    parsed_lines, raw_lines = tee(chain(head, lines))
    reader, line = csv.reader(parsed_lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for record in reader:
            raw_record = "".join(islice(raw_lines, reader.line_num + 1 - line))
            if any(map(str.strip, record)):
                yield line, _strip_padding(record, raw_record, is_padded)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}; check its quotation marks") from error


def _strip_padding(record: list[str], raw_record: str, is_padded: bool) -> list[str]:
    """Strip the spaces around unquoted cells. `csv` does not report quoting, so each cell is located in `raw_record`.

    CSV writers do not quote a cell for its leading spaces. So an unquoted cell keeps an indentation of `MIN_INDENT` or
    more, unless the header shows that the file pads its cells (`is_padded`).
    """
    if uses_legacy_inputs():
        return [cell if "\n" in cell else cell.strip(" ") for cell in record]
    cells, position = [], 0
    for cell in record:
        start = position
        while raw_record.startswith(" ", position):
            position += 1
        if raw_record.startswith('"', position):
            cells.append(cell)
            position += 2 + cell.count('"')
        elif cell and not is_padded and position - start >= MIN_INDENT:
            cells.append(raw_record[start:position] + cell.rstrip(" "))
        else:
            cells.append(cell.rstrip(" "))
        position += len(cell) + 1
    return cells


def read_csv_rows(name: str, lines: Iterable[str], columns: ColumnResolver) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row with its location. The header is the first row with the most recognized column names."""
    records = read_csv_records(name, lines, columns.count_recognized)
    if not (head := list(islice(records, SNIFF_LINE_COUNT))):
        return
    header_index = max(range(len(head)), key=lambda index: columns.count_recognized(head[index][1]))
    line, header = head[header_index][0], [cell.strip() for cell in head[header_index][1]]
    if header_index:
        logger.warning("%s: the header is on line %d; skipped the %d rows above it.", name, line, header_index)
    _reject_duplicate_columns(name, header)
    for line, cells in chain(head[header_index + 1 :], records):
        if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
            raise InputError(f"{name}, line {line}: {len(cells)} cells, but the header has {len(header)}")
        if [cell.strip() for cell in cells] != header:
            cells = [_mark_messages(cell) if JSON_PREFIX.match(cell) else cell for cell in cells]
            yield f"{name}, line {line}", dict(zip(header, cells, strict=False))
        else:
            logger.warning("%s, line %d: skipped a repeated header.", name, line)


def _mark_messages(cell: str) -> str:
    """Other JSON is literal text, as a completion may well be JSON."""
    if MESSAGES_PREFIX.match(cell):
        return SerializedMessages(cell)
    try:
        value = None if uses_legacy_inputs() else decode_json(cell)
    except (ValueError, RecursionError):
        return cell
    match value:
        case (
            {"role": "assistant" | "user"}
            | {"from": "gpt" | "function_call", "value": _}
            | {"messages": [{"role": _}, *_]}
            | [{"role": "system" | "user" | "assistant"}, *_]
            | [{"type": "text", "text": _} | {"type": "image" | "image_url"}, *_]
        ):
            return SerializedMessages(cell)
    return cell


def _reject_duplicate_columns(name: str, header: Sequence[str]) -> None:
    names = list(map(normalize_name, header))
    if duplicates := [column for column in names if column and names.count(column) > 1]:
        raise InputError(f"{name} has two columns named {duplicates[0]!r}")
