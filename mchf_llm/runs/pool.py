"""Rollout records, and the Parquet file that stores a step's pool: one row per prompt, with its K completions.

A record is immutable. Each stage of a step returns a new one with more fields:
`SampledGroup` -> `ScoredGroup` -> `JudgedGroup` -> `PoolRow`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from torch import Tensor

from mchf_llm.runs.completions import SampledCompletion, attach_tokens

POOL_FILE = "pool.parquet"
# The complete prompt if it has more than roles and contents, which are all that `prompt` holds. Otherwise null.
PROMPT_JSON_COLUMN = "prompt_json"
# The tokens of `reference_completions`, which a record holds as attributes of those texts.
REFERENCE_TOKEN_COLUMNS = ("reference_completion_ids", "reference_finished")
# As Python objects, rows take about ten times their size in Arrow.
MAX_DECODED_BYTES = 2**23
# A row's utilities grow with K², to 34 MB at K = 1,024. Above this total, they stay on disk.
MAX_LOADED_UTILITY_BYTES = 2**28


class Judgment(NamedTuple):
    """The fields that judging adds to a group."""

    utility: NDArray[np.float64]
    seminorm: float
    skipped: bool = False
    rewards: str | None = None


@dataclass(frozen=True)
class SampledGroup:
    """A prompt and its completions. A completion is `finished` unless it was truncated."""

    prompt_index: int
    prompt: list[dict[str, Any]]
    prompt_ids: Sequence[int]
    completion_ids: Sequence[Sequence[int]]
    completions: Sequence[str]
    finished: Sequence[bool]

    @property
    def samples(self) -> list[SampledCompletion]:
        """The `completions`, with their tokens."""
        return list(map(attach_tokens, self.completions, self.completion_ids, self.finished))

    def with_log_probs(
        self,
        *,
        proposal: Sequence[float],
        reference: Sequence[float],
        policy: Sequence[float],
        reference_completions: Sequence[str] = (),
    ) -> "ScoredGroup":
        log_probs = {"log_proposal": proposal, "log_reference": reference, "log_policy": policy}
        return ScoredGroup(**self._merge_fields(**log_probs, reference_completions=reference_completions))

    def _merge_fields(self, **values: Any) -> dict[str, Any]:
        return vars(self) | values


@dataclass(frozen=True)
class ScoredGroup(SampledGroup):
    """Adds each completion's log-probability under the proposal, the reference model and the policy.

    `reference_completions` are samples of the reference model to judge the completions against. There are none if the
    completions are such samples themselves, or if the method needs none.
    """

    log_proposal: Sequence[float]
    log_reference: Sequence[float]
    log_policy: Sequence[float]
    reference_completions: Sequence[str]

    def with_judgment(self, judgment: Judgment) -> "JudgedGroup":
        return JudgedGroup(**self._merge_fields(**judgment._asdict()))


@dataclass(frozen=True)
class JudgedGroup(ScoredGroup):
    """Adds `utility`: U, after the link and beta, among `completions` followed by `reference_completions`.

    If the judge declined the prompt, the group is `skipped` and its utilities are 0. `rewards` is the JSON
    record of the reward functions' outputs, if there are any.
    """

    utility: NDArray[np.float64]
    seminorm: float
    skipped: bool = field(default=False, kw_only=True)
    rewards: str | None = field(default=None, kw_only=True)

    def with_target(
        self, *, target: Sequence[float], weights: Sequence[float], moves: Sequence[float], ess: float
    ) -> "PoolRow":
        return PoolRow(**self._merge_fields(target=target, weights=weights, moves=moves, ess=ess))


@dataclass(frozen=True)
class PoolRow(JudgedGroup):
    """Adds the step's target: its log-ratio to the reference model, and the resampling weights that follow from it."""

    target: Sequence[float]
    weights: Sequence[float]
    moves: Sequence[float]
    ess: float

    @property
    def is_judged(self) -> bool:
        """False for a labelled pair of offline DPO, whose row stores `weights` and no other numbers."""
        return len(self.utility) > 0


def stack_column(rows: Sequence[SampledGroup], column: str) -> Tensor:
    return torch.from_numpy(np.array([getattr(row, column) for row in rows], dtype=np.float64))


_IDS, _TEXTS, _NUMBERS = pa.list_(pa.int32()), pa.list_(pa.string()), pa.list_(pa.float64())
SCHEMA = pa.schema({
    "prompt_index": pa.int64(),
    "prompt": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
    "prompt_ids": _IDS,
    "completion_ids": pa.list_(_IDS),
    "completions": _TEXTS,
    "finished": pa.list_(pa.bool_()),
    "log_proposal": _NUMBERS,
    "log_reference": _NUMBERS,
    "log_policy": _NUMBERS,
    "reference_completions": _TEXTS,
    "utility": pa.list_(_NUMBERS),
    "target": _NUMBERS,
    "weights": _NUMBERS,
    "moves": _NUMBERS,
    "ess": pa.float64(),
    "seminorm": pa.float64(),
    "skipped": pa.bool_(),
    PROMPT_JSON_COLUMN: pa.string(),
    "rewards": pa.string(),
    "reference_completion_ids": pa.list_(_IDS),
    "reference_finished": pa.list_(pa.bool_()),
})  # fmt: skip
# Every file has every column, except that older files lack the last five. These values stand for absent fields.
_PLACEHOLDERS: dict[str, Any] = {
    column.name: {pa.float64(): 0.0, pa.bool_(): False, pa.string(): None}.get(column.type, []) for column in SCHEMA
}


def encode_records(records: Sequence[SampledGroup]) -> pa.Table:
    rows: list[dict[str, Any]] = [
        _PLACEHOLDERS | vars(record) | {PROMPT_JSON_COLUMN: _encode_prompt(record.prompt)} for record in records
    ]
    return pa.Table.from_pylist(
        [row | {"utility": list(row["utility"])} | _encode_reference_tokens(row) for row in rows], SCHEMA
    )


def _encode_reference_tokens(row: dict[str, Any]) -> dict[str, Any]:
    samples = [text for text in row["reference_completions"] if isinstance(text, SampledCompletion)]
    columns = [sample.ids for sample in samples], [sample.finished for sample in samples]
    return dict(zip(REFERENCE_TOKEN_COLUMNS, columns, strict=True))


def _encode_prompt(prompt: list[dict[str, Any]]) -> str | None:
    return json.dumps(prompt, ensure_ascii=False) if any(len(message) > 2 for message in prompt) else None


def _convert_to_dicts(table: pa.Table) -> list[dict[str, Any]]:
    rows = table.to_pylist()
    for row in rows:
        if serialized := row.pop(PROMPT_JSON_COLUMN, None):
            row["prompt"] = json.loads(serialized)
        ids, finished = (row.pop(name, None) for name in REFERENCE_TOKEN_COLUMNS)
        if ids:
            row["reference_completions"] = list(map(attach_tokens, row["reference_completions"], ids, finished))
    return rows


def decode_fields(table: pa.Table) -> list[dict[str, Any]]:
    """Return each row as a dict. `utility` becomes an array, as K² Python floats would dominate the cost of a row."""
    if "utility" not in table.schema.names:
        return _convert_to_dicts(table)
    matrices = (np.array(matrix.values.flatten()).reshape(len(matrix), len(matrix)) for matrix in table["utility"])
    rows = _convert_to_dicts(table.drop_columns("utility"))
    return [row | {"utility": matrix} for row, matrix in zip(rows, matrices, strict=True)]


def _decode_rows(table: pa.Table) -> list[PoolRow]:
    empty_utility: dict[str, Any] = {"utility": np.zeros((0, 0))}
    return [PoolRow(**empty_utility | row) for row in decode_fields(table)]


class Pool:
    """A sequence of `PoolRow`s, which stay in Arrow's compact form until they are indexed."""

    def __init__(self, table: pa.Table, file: pq.ParquetFile | None = None) -> None:
        """With `file`, `table` lacks the utilities, and indexing reads the row from the file."""
        self.table, self._file = table, file
        self._read_row_group = lru_cache(maxsize=1)(file.read_row_group) if file else None

    @classmethod
    def read(cls, step_directory: Path) -> "Pool":
        file = pq.ParquetFile(step_directory / POOL_FILE)
        row_groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = (group.column(index) for group in row_groups for index in range(group.num_columns))
        utility_count = sum(chunk.num_values for chunk in chunks if chunk.path_in_schema.startswith("utility."))
        if 8 * utility_count <= MAX_LOADED_UTILITY_BYTES:
            return cls(file.read())
        return cls(file.read([name for name in file.schema_arrow.names if name != "utility"]), file)

    def without_utility(self) -> "Pool":
        """Return a view whose rows have an empty `utility`, and are faster to index."""
        return Pool(self.table if self._file else self.table.drop_columns("utility"))

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> PoolRow:
        table = self.table
        if self._read_row_group:
            row_group, index = _locate_row(self._file, index)
            table = self._read_row_group(row_group)
        return _decode_rows(table.slice(index, 1))[0]

    def decode_if_small(self) -> "Pool | list[PoolRow]":
        """Return the rows as a list if they fit `MAX_DECODED_BYTES`, which is faster than indexing each."""
        return _decode_rows(self.table) if self.table.nbytes <= MAX_DECODED_BYTES and not self._file else self

    def column(self, name: str) -> list:
        return self.table[name].to_pylist()

    def has_column(self, name: str) -> bool:
        return name in self.table.schema.names

    def count_skipped_prompts(self) -> int:
        if not self.has_column("skipped"):
            return 0
        return len(self.table["prompt_index"].filter(self.table["skipped"]).unique())


def read_parquet_column(path: Path, name: str) -> list:
    if name == "prompt":
        return [row[name] for row in _convert_to_dicts(pq.ParquetFile(path).read([name, PROMPT_JSON_COLUMN]))]
    return pq.ParquetFile(path).read([name])[name].to_pylist()


def read_column(step_directory: Path, name: str) -> list:
    """Read one column of a step's pool. Return an empty list if the pool has been deleted."""
    path = step_directory / POOL_FILE
    return read_parquet_column(path, name) if path.exists() else []


def read_row(step_directory: Path, index: int) -> PoolRow:
    """Read one row of a step's pool, loading only its row group."""
    file = pq.ParquetFile(step_directory / POOL_FILE)
    row_group, index = _locate_row(file, index)
    return Pool(file.read_row_group(row_group))[index]


def _locate_row(file: pq.ParquetFile, index: int) -> tuple[int, int]:
    """Return the row group of row `index`, and the row's index within it."""
    row_group = 0
    while index >= (row_count := file.metadata.row_group(row_group).num_rows):
        index, row_group = index - row_count, row_group + 1
    return row_group, index
