"""The shards in which a step's records are saved as they are produced, so that a resumed run repeats none."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path

import pyarrow.parquet as pq

from mchf_llm.runs.directory import TEMPORARY_DIRECTORY
from mchf_llm.runs.pool import (
    POOL_FILE,
    PROMPT_JSON_COLUMN,
    REFERENCE_TOKEN_COLUMNS,
    SCHEMA,
    JudgedGroup,
    SampledGroup,
    ScoredGroup,
    decode_fields,
    encode_records,
    read_parquet_column,
)
from mchf_llm.utils.atomic_io import write_atomically

_UNJUDGED_METADATA = {"unjudged": "yes"}


class Shards:
    """Numbered Parquet files in a step's temporary directory."""

    def __init__(self, step_directory: Path, name: str = "shards") -> None:
        self.step_directory = step_directory
        self.directory = step_directory / TEMPORARY_DIRECTORY / name

    def list_numbers(self) -> list[int]:
        return sorted(int(path.stem) for path in self.directory.glob("*.parquet"))

    def list_unjudged_numbers(self) -> list[int]:
        return [number for number in self.list_numbers() if pq.read_schema(self._get_path(number)).metadata]

    def write_groups(self, number: int, groups: Sequence[SampledGroup]) -> None:
        metadata = None if all(isinstance(group, JudgedGroup) for group in groups) else _UNJUDGED_METADATA
        with write_atomically(self._get_path(number)) as temporary_path:
            pq.write_table(encode_records(groups).replace_schema_metadata(metadata), temporary_path)

    def read_groups(self, number: int) -> list[ScoredGroup]:
        """Return a `JudgedGroup` for each row that has a utility. A shard may mix reused rows with unjudged ones."""
        columns = [*(field.name for field in fields(JudgedGroup)), PROMPT_JSON_COLUMN, *REFERENCE_TOKEN_COLUMNS]
        groups: list[ScoredGroup] = []
        for row in decode_fields(pq.ParquetFile(self._get_path(number)).read(columns)):
            record_class = JudgedGroup if len(row["utility"]) else ScoredGroup
            names = {field.name for field in fields(record_class)} & row.keys()
            groups.append(record_class(**{name: row[name] for name in names}))
        return groups

    def read_judged_groups(self, number: int) -> list[JudgedGroup]:
        groups = self.read_groups(number)
        judged = [group for group in groups if isinstance(group, JudgedGroup)]
        assert len(judged) == len(groups), f"{self._get_path(number)} has unjudged rows"
        return judged

    def read_column(self, name: str) -> list:
        return [value for number in self.list_numbers() for value in read_parquet_column(self._get_path(number), name)]

    def _get_path(self, number: int) -> Path:
        return self.directory / f"{number:09}.parquet"


def write_pool(step_directory: Path, row_groups: Iterable[Sequence[SampledGroup]]) -> None:
    """Write a step's pool, with only one of `row_groups` in memory at a time."""
    with (
        write_atomically(step_directory / POOL_FILE) as temporary_path,
        pq.ParquetWriter(temporary_path, SCHEMA) as writer,
    ):
        for rows in row_groups:
            writer.write_table(encode_records(rows))
