"""Dataset iteration. Every row is converted, counted as dropped, or reported in an error."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from mchf_llm.data.cells import MissingColumnError, Row, UnusableRowError, parse_text
from mchf_llm.data.columns import VOTER_COLUMN, ColumnResolver, format_names
from mchf_llm.data.labels import WinnerValues
from mchf_llm.data.layouts import PROMPT_LAYOUT, Layout
from mchf_llm.data.mixtures import apply_weight, list_components
from mchf_llm.data.records import Comparison, Prompt, Vote, VoterComparison, deduplicate_prompts
from mchf_llm.data.schemas import Schema
from mchf_llm.data.sources import DataSet, Source, read_rows
from mchf_llm.data.turns import lacks_instruction
from mchf_llm.errors import InputError

logger = logging.getLogger(__name__)

Record = TypeVar("Record")
RowParser = Callable[[Schema, Row], list[Record]]


class DatasetReader:
    """Reads a dataset once and counts its rows. `split` applies if `source` has several splits and names none.

    With `keeps_columns`, each record's prompt carries the other columns of its row.
    """

    def __init__(self, source: DataSet, split: str = "train", keeps_columns: bool = False) -> None:
        self.source, self.split, self.keeps_columns = source, split, keeps_columns
        self.row_count = 0
        self.drop_counts: Counter[str] = Counter()
        self.first_drop_locations: dict[str, str] = {}
        self.schemas: dict[tuple[str, ...], Schema] = {}
        self._resolver, self._winners = ColumnResolver(source.columns), WinnerValues(source.winners)

    @property
    def first_schema(self) -> Schema:
        return next(iter(self.schemas.values()))

    @property
    def layout(self) -> Layout:
        """The layout of the first row."""
        return self.first_schema.layout

    def iterate_records(self, parse_row: RowParser[Record]) -> Iterator[Record]:
        """Yield the records of every row once, regardless of the dataset's weight."""
        input_only_locations: list[str] = []
        for location, row in read_rows(self.source, self.split):
            self.row_count += 1
            row = row if type(row) is dict or isinstance(row, Mapping) else {"prompt": row}
            try:
                if (schema := self.schemas.get(names := tuple(row))) is None:
                    schema = self.schemas[names] = Schema(row, self._resolver, self._winners)
                records = parse_row(schema, standardized := schema.standardize_row(row))
                if lacks_instruction(standardized):
                    input_only_locations.append(location)
                yield from (
                    [_attach_columns(record, schema, row) for record in records] if self.keeps_columns else records
                )
            except UnusableRowError as reason:
                self.drop_counts[str(reason)] += 1
                self.first_drop_locations.setdefault(str(reason), location)
            except MissingColumnError as column:
                example = {"'model_a'": "model_a=left", "'winner' or 'p_a'": "winner=vote"}.get(str(column))
                hint = f"dataset_columns maps other names, as in {example or 'prompt=question'}"
                raise InputError(f"{location}: no column {column} among {format_names(row)}; {hint}") from None
            except InputError as error:
                raise InputError(f"{location}: {error}") from None
            except RecursionError:
                raise InputError(f"{location}: a value is nested too deeply") from None
        if not self.row_count:
            raise InputError(f"{self.source} has no rows")
        if self.drop_counts.total() == self.row_count:
            [(top_reason, _)] = self.drop_counts.most_common(1)
            raise InputError(f"no row can be used; {self.first_drop_locations[top_reason]}: {top_reason}")
        self._winners.check_numbering(self.source)
        if input_only_locations:
            message = "%d of %d rows have an empty instruction, so their prompt is only the input (first at %s)."
            logger.warning(message, len(input_only_locations), self.row_count, input_only_locations[0])

    def read_records(self, parse_row: RowParser[Record]) -> list[Record]:
        """Return all records, and log a warning for each reason that rows were dropped."""
        records = list(self.iterate_records(parse_row))
        for reason, count in self.drop_counts.most_common():
            location = self.first_drop_locations[reason]
            logger.warning("Dropped %d of %d rows: %s (first at %s).", count, self.row_count, reason, location)
        return records

    def parse_by_first_layout(self, schema: Schema, row: Row) -> list[Any]:
        """Parse `row` as a prompt if the first row had no completions, and as comparisons otherwise."""
        return schema.parse_prompts(row) if self.layout is PROMPT_LAYOUT else schema.parse_comparisons(row)


def _attach_columns(record: Any, schema: Schema, row: Row) -> Any:
    prompt = schema.attach_other_columns(get_prompt(record), row)
    return record._replace(prompt=prompt) if isinstance(record, Comparison) else prompt


def open_readers(source: Source, split: str = "train", keeps_columns: bool = False) -> list[DatasetReader]:
    """Return a reader for each dataset of a mixture, or else one for `source`."""
    return [DatasetReader(component, split, keeps_columns) for component in list_components(source)]


def get_prompt(record: Comparison | Prompt) -> Prompt:
    return record.prompt if isinstance(record, Comparison) else record


def _parse_voter(value: Any, column: str) -> str:
    """Only an empty cell is missing, because "NA" or "none" may name a group."""
    if voter := parse_text(str(value).lower() if isinstance(value, bool) else value, column).strip():
        return voter
    raise UnusableRowError(f"{column!r} has no value")


def read_comparisons(
    source: Source, split: str = "train", voter_column: str | None = None, keeps_columns: bool = False
) -> list[Comparison]:
    """With `voter_column`, each result is a `VoterComparison`."""
    interned: dict[str, str] = {}

    def intern_text(text: Any) -> Any:
        """Store a text that occurs in many rows once. A `StructuredCompletion` equals its text, so it is excluded."""
        return interned.setdefault(text, text) if type(text) is str else text

    def parse_and_intern(schema: Schema, row: Row) -> list[Comparison]:
        pairs = [
            Comparison(intern_text(prompt), intern_text(completion_a), intern_text(completion_b), p_a)
            for prompt, completion_a, completion_b, p_a in schema.parse_comparisons(row)
        ]
        if voter_column is None:
            return pairs
        voter = intern_text(_parse_voter(row[VOTER_COLUMN], voter_column))
        return [VoterComparison.from_pair(pair, voter) for pair in pairs]

    comparisons: list[Comparison] = []
    for dataset in list_components(source):
        voter_mapping = {} if voter_column is None else {VOTER_COLUMN: voter_column}
        reader = DatasetReader(replace(dataset, columns={**dataset.columns, **voter_mapping}), split, keeps_columns)
        comparisons += apply_weight(reader.read_records(parse_and_intern), reader.source, get_prompt)
    return comparisons


def _select_prompts(reader: DatasetReader, records: list[Any]) -> Iterator[Prompt]:
    prompts = list(map(get_prompt, records))
    prompts = prompts if reader.layout is PROMPT_LAYOUT else deduplicate_prompts(prompts)
    return apply_weight(prompts, reader.source, get_prompt)


def read_prompts(source: Source, split: str = "train") -> list[Prompt]:
    """Return the prompts, with their columns. Duplicates are kept in a prompt dataset, and merged in one of pairs."""
    prompts: list[Prompt] = []
    for reader in open_readers(source, split, keeps_columns=True):
        prompts += _select_prompts(reader, reader.read_records(Schema.parse_prompts))
    return prompts


def read_pairs_if_any(source: Source) -> tuple[list[Prompt], list[Comparison]]:
    """Return the prompts, as `read_prompts` does, and the comparisons, if every dataset of `source` has some."""
    prompts: list[Prompt] = []
    comparisons: list[Comparison] = []
    for reader in (readers := open_readers(source, keeps_columns=True)):
        records = reader.read_records(reader.parse_by_first_layout)
        prompts += _select_prompts(reader, records)
        if reader.layout is not PROMPT_LAYOUT:
            comparisons += apply_weight(records, reader.source, get_prompt)
    if comparisons and (unlabelled := [reader.source for reader in readers if reader.layout is PROMPT_LAYOUT]):
        logger.warning("%s has no labelled pairs, so only the prompts of the mixture are used.", unlabelled[0])
        return prompts, []
    return prompts, comparisons


def read_votes(source: Source) -> list[Vote]:
    readers = open_readers(source)
    if weighted := [reader.source for reader in readers if reader.source.weight != 1]:
        raise InputError(f"the weight of {weighted[0]} is {weighted[0].weight:g}, but each vote counts once; omit it")
    return [vote for reader in readers for vote in reader.read_records(Schema.parse_votes)]
