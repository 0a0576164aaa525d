"""Rows from a file, a directory, the Hub or memory, each with a location for error messages."""

import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import fsspec

from mchf_llm.data.columns import ColumnResolver
from mchf_llm.data.json_rows import read_json_rows
from mchf_llm.data.label_studio import expand_tasks
from mchf_llm.data.tables import read_csv_rows
from mchf_llm.data.tools import remove_null_fields
from mchf_llm.errors import InputError, summarize_error
from mchf_llm.utils.input_version import uses_legacy_inputs


@dataclass(frozen=True)
class DataSet:
    """A dataset together with the options for reading it. It is accepted wherever a dataset is.

    Args:
        data: The path of a JSON, JSON Lines, CSV, TSV or Parquet file, a directory, a Hub id, a `datasets.Dataset` or
            `DatasetDict`, an iterable of rows or prompts, a list of paths, which are concatenated in order, or
            a list of `DataSet` objects, which form a mixture.
        split: The split of a directory, a Hub dataset or a `DatasetDict`. Defaults to "train" for training data and
            "test" for evaluation data. A file has a single split of any name. A slice such as "train[:80%]" selects
            rows of any type of `data`.
        config: The configuration name of a Hub dataset.
        columns: A mapping from standard column names to the dataset's, such as `{"prompt": "question"}`. A value
            may be a nested path such as "input.messages", or "" to ignore the standard column.
        winners: A mapping from the outcomes "a", "b", "tie" and "skip" to a value of the winner column, or to a list of
            values, such as `{"a": [-1, -2], "b": [1, 2], "tie": 0}`.
        weight: How often each record is used: 2 repeats it, and 0.5 selects about half of the prompts.
    """

    data: str | Path | Iterable[Any]
    split: str | None = None
    config: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    winners: Mapping[str, Any] = field(default_factory=dict)
    weight: float = 1.0

    def __str__(self) -> str:
        if isinstance(self.data, str | Path):
            return str(self.data)
        return " + ".join(map(get_dataset_name, self.data)) if is_mixture(self.data) else "the dataset"


Source = str | Path | DataSet | Iterable[Any]
LocatedRow = tuple[str, Any]

TEXT_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json_rows),
    **dict.fromkeys((".csv", ".tsv"), read_csv_rows),
}
SUFFIX_REGEX = rf"({'|'.join(map(re.escape, [*TEXT_READERS, '.parquet']))})(\.gz)?"
# A name of this form is a path even if it does not exist, so that a typo is reported and not trained on.
FILE_NAME_PATTERN = re.compile(rf"\S+{SUFFIX_REGEX}", re.IGNORECASE)
PATH_HINT_PATTERN = re.compile(rf"/|{SUFFIX_REGEX}\Z", re.IGNORECASE)
MAX_PATH_LENGTH = 4096


def is_mixture(data: object) -> bool:
    return isinstance(data, list | tuple) and DataSet in map(type, data)


def get_dataset_name(source: Source) -> str:
    """Return the name under which a run records `source`."""
    source = DataSet(source) if not isinstance(source, DataSet) and is_mixture(source) else source
    return str(source) if isinstance(source, str | Path | DataSet) else type(source).__name__


def get_file_format(path: str | Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a final `.gz`."""
    return Path(str(path).lower().removesuffix(".gz")).suffix


def read_rows(source: DataSet, default_split: str) -> Iterator[LocatedRow]:
    """Yield rows lazily, so that a large file is never loaded at once unless its split is sliced."""
    split = source.split or default_split
    with wrap_read_errors(source):
        is_sliced = "[" in split and not uses_legacy_inputs()
        yield from expand_tasks(_read_slices(source, split) if is_sliced else _open_split(source, split))


def _read_slices(source: DataSet, split: str) -> Iterator[LocatedRow]:
    """Apply a split such as `train[:80%]` or `train[:10]+test[-10:]` to any type of source."""
    from mchf_llm.data import stores

    rows_by_split: dict[str, _IndexedRows | list[LocatedRow]] = {}
    for sliced_split in split.replace(" ", "").split("+"):
        if (name := sliced_split.partition("[")[0]) not in rows_by_split:
            opened = _open_split(source, name)
            rows_by_split[name] = opened if isinstance(opened, _IndexedRows) else list(opened)
        rows = rows_by_split[name]
        yield from (rows[index] for index in stores.resolve_slice(sliced_split, len(rows)))


@dataclass(frozen=True)
class _IndexedRows:
    """The rows of a `datasets.Dataset`, which can be sliced without loading them all."""

    name: str
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> LocatedRow:
        return f"{self.name}, row {index + 1}", self._remove_padding(self.dataset[index])

    def __iter__(self) -> Iterator[LocatedRow]:
        return _number_rows(self.name, map(self._remove_padding, self.dataset))

    @cached_property
    def _has_tools(self) -> bool:
        return any(f"{key}: " in str(self.dataset.features.arrow_schema.types) for key in ("arguments", "parameters"))

    def _remove_padding(self, row: Any) -> Any:
        return remove_null_fields(row) if self._has_tools else row


def _number_rows(name: str, rows: Iterable[Any]) -> Iterator[LocatedRow]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, start=1))


def _open_split(source: DataSet, split: str) -> Iterable[LocatedRow]:
    name, is_path = str(source), isinstance(source.data, str | Path)
    if is_path and get_file_format(name) in TEXT_READERS:
        return _read_text_rows(name, source)
    if is_path and get_file_format(name) != ".parquet" and Path(name).expanduser().is_file():
        raise InputError(f"{name}: a data file must end in {', '.join(TEXT_READERS)} or .parquet")

    # `datasets` takes seconds to import, and text files do not need it.
    from datasets import Dataset

    from mchf_llm.data import stores

    rows = stores.load_split(name, split, source.config) if is_path else stores.select_split(source.data, split, name)
    if isinstance(rows, stores.TextFiles):
        return chain.from_iterable(_read_text_rows(url, source) for url in rows.urls)
    if isinstance(rows, Dataset):
        return _IndexedRows(name, rows)
    return _number_rows(name, rows) if uses_legacy_inputs() else _read_iterable(source, rows, split)


def _read_text_rows(name: str, source: DataSet) -> Iterator[LocatedRow]:
    with open_text(name) as lines:
        yield from TEXT_READERS.get(get_file_format(name), read_csv_rows)(name, lines, ColumnResolver(source.columns))


def _read_iterable(source: DataSet, elements: Iterable[Any], split: str) -> Iterator[LocatedRow]:
    """Concatenate the files if every element is a path. Otherwise the elements are rows or prompts."""
    # The order of a set of strings differs between processes, and it determines the seeds and the digest.
    iterator = iter(sorted(elements, key=str) if isinstance(elements, set | frozenset) else elements)
    head = []
    for element in iterator:
        head.append(element)
        if not (_is_existing_path(element) or (isinstance(element, str) and FILE_NAME_PATTERN.fullmatch(element))):
            break
    else:
        for path in head:
            yield from read_rows(replace(source, data=path, split=split), split)
        return
    for location, row in _number_rows(str(source), chain(head, iterator)):
        if _is_existing_path(row):
            raise InputError(
                f"{location}: {str(row)!r} is a path, but other elements are not; pass only paths, or write "
                "{'prompt': ...} for a literal prompt"
            )
        yield location, row


def _is_existing_path(element: object) -> bool:
    """A string counts only with a data file suffix or a directory separator: the prompt "tests" is not a path."""
    if not isinstance(element, str):
        return isinstance(element, Path)
    if len(element) > MAX_PATH_LENGTH or not (PATH_HINT_PATTERN.search(element) and element.strip("/.~")):
        return False
    # Unlike `Path`, these functions do not raise for a name that is too long or for an unknown user.
    return os.path.exists(os.path.expanduser(element))  # noqa: PTH110, PTH111


@contextmanager
def open_text(name: str | Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, decompressing it according to its suffix."""
    with fsspec.open(str(name), "rt", compression="infer", encoding="utf-8-sig") as lines:
        yield lines


@contextmanager
def wrap_read_errors(name: object) -> Iterator[None]:
    """Convert a failure to read the dataset `name` to a one-line `InputError`."""
    try:
        yield
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"cannot read the dataset {name}: {summarize_error(error)}") from error
