"""Parquet files, directories and Hub ids, loaded with `datasets`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from datasets import ReadInstruction, load_dataset, load_dataset_builder, load_from_disk
from datasets.exceptions import DatasetsError

from mchf_llm.errors import InputError, summarize_error


class TextFiles(NamedTuple):
    """Files for this package's readers. `datasets` infers cell types, which alters texts such as 007 or N/A."""

    urls: list[str]


def load_split(name: str, split: str, config: str | None) -> Iterable[Any] | TextFiles:
    path = Path(name).expanduser()
    try:
        if path.suffix.lower() == ".parquet":
            return load_dataset("parquet", data_files=str(path), split="train")
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return select_split(load_from_disk(path), split, name)
        name = str(path) if path.exists() else name
        builder = load_dataset_builder(name, config)
        if builder.name == "csv" and not {"+", "["} & set(split):
            return TextFiles(list(select_split(builder.config.data_files, split, name)))
        return load_dataset(name, config, split=split)
    except DatasetsError as error:
        raise InputError(f"cannot read the dataset {name}: {summarize_error(error.__cause__ or error)}") from error


def resolve_slice(sliced_split: str, row_count: int) -> range:
    """Return the row indices that a split such as `train[:80%]` selects, with the rounding of `datasets`."""
    [bounds] = ReadInstruction.from_spec(sliced_split).to_absolute({sliced_split.partition("[")[0]: row_count})
    return range(bounds.from_, bounds.to)


def select_split(data: Any, split: str, name: str) -> Any:
    if not isinstance(data, Mapping):
        return data
    if split not in data:
        raise InputError(f"{name} has no split {split!r}; it has {', '.join(map(str, data))}")
    return data[split]
