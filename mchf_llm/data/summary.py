"""Dataset statistics, computed while streaming the records."""

import json
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mchf_llm.data.mixtures import apply_weight
from mchf_llm.data.reading import DatasetReader, get_prompt
from mchf_llm.data.records import Comparison, Prompt, StructuredCompletion, get_prompt_key, split_tools

SAMPLE_SIZE = 2000
LENGTH_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


class DatasetStatistics:
    """Counts over all records. `sample` is a reservoir sample, for metrics too expensive to compute on all."""

    def __init__(self, readers: list[DatasetReader]) -> None:
        self.readers = readers
        self.record_counts: list[int] = []
        self.record_count = self.pair_count = self.tie_count = self.empty_completion_count = 0
        self.first_row: dict[str, Any] = {}
        self.sample: list[dict[str, Any]] = []
        self._prompt_hashes: set[int] = set()
        self._pair_hashes: set[int] = set()
        self._generator = random.Random(0)

    def iterate_rows(self) -> Iterator[dict[str, Any]]:
        """Yield every record in the layout that `--output` writes, and update the counts."""
        for reader in self.readers:
            for record in apply_weight(reader.iterate_records(reader.parse_by_first_layout), reader.source, get_prompt):
                row = record._asdict() if isinstance(record, Comparison) else {"prompt": record}
                self._count_row(row)
                yield row
            self.record_counts.append(self.record_count - sum(self.record_counts))

    def _count_row(self, row: dict[str, Any]) -> None:
        self.record_count += 1
        self.first_row = self.first_row or row
        self._prompt_hashes.add(prompt_hash := hash(get_prompt_key(row["prompt"])))
        if "p_a" in row:
            completions = row["response_a"], row["response_b"]
            self._pair_hashes.add(hash((prompt_hash, frozenset(completions))))
            self.pair_count += 1
            self.tie_count += row["p_a"] == 0.5
            self.empty_completion_count += not all(map(str.strip, completions))
        if len(self.sample) < SAMPLE_SIZE:
            self.sample.append(row)
        elif (index := int(self._generator.random() * self.record_count)) < SAMPLE_SIZE:
            self.sample[index] = row

    def get_counts(self) -> dict[str, Any]:
        """The layout and the columns are those of the first dataset. A mixture also has them for each in `datasets`."""
        descriptions = list(map(_describe_dataset, self.readers, self.record_counts))
        return {
            **{key: descriptions[0][key] for key in ("layout", "columns", "unused_columns")},
            **({"datasets": descriptions} if len(descriptions) > 1 else {}),
            "rows": sum(reader.row_count for reader in self.readers),
            "prompts": len(self._prompt_hashes),
            "pairs": self.pair_count,
            "ties": self.tie_count,
            "repeated_pairs": self.pair_count - len(self._pair_hashes),
            "pairs_with_an_empty_answer": self.empty_completion_count,
            "dropped": [
                {"reason": reason, "rows": count, "first": reader.first_drop_locations[reason]}
                for reader in self.readers
                for reason, count in reader.drop_counts.most_common()
            ],
            "example": convert_to_messages(self.first_row),
        }

    def compute_lengths(
        self, measure_prompts: Callable[[list[Prompt]], list[int]], measure_texts: Callable[[list[str]], list[int]]
    ) -> dict[str, dict[str, int]]:
        """Return the length percentiles of the sampled prompts and completions."""
        lengths = {"prompts": measure_prompts([row["prompt"] for row in self.sample])}
        if completions := [row[key] for row in self.sample for key in ("response_a", "response_b") if key in row]:
            lengths["answers"] = measure_texts(completions)
        return {
            key: {name: round(np.percentile(values, level)) for name, level in LENGTH_PERCENTILES.items()}
            for key, values in lengths.items()
        }


def _describe_dataset(reader: DatasetReader, record_count: int) -> dict[str, Any]:
    unused = (name for schema in reader.schemas.values() for name in schema.list_unused_columns())
    return {
        "name": str(reader.source),
        "weight": reader.source.weight,
        "records": record_count,
        "layout": reader.layout.name,
        "columns": reader.first_schema.used_columns,
        "unused_columns": list(dict.fromkeys(unused)),
    }


def convert_to_messages(row: dict[str, Any]) -> dict[str, Any]:
    """Return `row` with its prompt, and each structured completion, as a list of messages, and with any `tools`."""
    messages, tools = split_tools(row["prompt"])
    completions = {key: [value.message] for key, value in row.items() if isinstance(value, StructuredCompletion)}
    return row | completions | {"prompt": messages} | ({"tools": tools} if tools else {})


def format_json_line(row: dict[str, Any]) -> str:
    return json.dumps(convert_to_messages(row), ensure_ascii=False) + "\n"
