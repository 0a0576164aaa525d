"""The dataset options that all commands share, and the YAML file of a mixture. It does not import transformers."""

from argparse import ArgumentParser
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mchf_llm.cli.main import expand_home
from mchf_llm.config.yaml import read_yaml_mapping
from mchf_llm.data.cells import parse_number
from mchf_llm.data.sources import DataSet, get_file_format
from mchf_llm.errors import InputError

CONFIG_HELP = "The configuration name of a Hub dataset."
SPLIT_HELP = "The split to read from a dataset directory or Hub dataset."
COLUMNS_HELP = (
    "Map standard column names to the dataset's columns or nested paths, as in prompt=input.text chosen=best."
)
WINNERS_HELP = "Map the outcomes a, b, tie and skip to values of the winner column, as in a=-1,-2 b=1,2 tie=0."
COMPONENT_TYPES = {"path": str, "weight": str, "split": str, "config": str, "columns": dict, "winners": dict}


def add_dataset_options(parser: ArgumentParser) -> None:
    parser.add_argument("--dataset_config", help=CONFIG_HELP)
    parser.add_argument("--dataset_split", help=f"{SPLIT_HELP} Default: train.")
    parser.add_argument("--dataset_columns", nargs="+", metavar="NAME=COLUMN", help=COLUMNS_HELP)
    parser.add_argument("--dataset_winners", nargs="+", metavar="OUTCOME=VALUES", help=WINNERS_HELP)


def build_dataset(name: str, split: str | None, options: Any) -> DataSet:
    """`options` has the attributes `dataset_config`, `dataset_columns` and `dataset_winners`."""
    columns = dict(_split_assignments(options.dataset_columns, "dataset_columns", "NAME=COLUMN, as in prompt=question"))
    winners = _split_assignments(options.dataset_winners, "dataset_winners", "OUTCOME=VALUES, as in a=1 b=0")
    return DataSet(resolve_dataset_name(name), split, options.dataset_config, columns, _group_winner_values(winners))


def resolve_dataset_name(name: str) -> str | list[DataSet]:
    return _read_mixture(Path(name)) if get_file_format(name) in (".yaml", ".yml") else name


def _split_assignments(items: Iterable[str] | None, option: str, usage: str) -> list[tuple[str, str]]:
    if invalid := [item for item in items or () if "=" not in item]:
        raise InputError(f"{option} contains {invalid[0]!r}; write {usage}")
    return [(name, value) for name, _, value in (item.partition("=") for item in items or ())]


def _group_winner_values(assignments: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    winners: dict[str, list[str]] = {}
    for outcome, values in assignments:
        winners.setdefault(outcome, []).extend(values.split(","))
    return winners


def _read_mixture(path: Path) -> list[DataSet]:
    content = read_yaml_mapping(path, "mixture", text_keys=["datasets"])
    if list(content) != ["datasets"] or not isinstance(content["datasets"], list) or not content["datasets"]:
        raise InputError(f"{path} must have only the key `datasets`, with a list such as [{{path: a.csv, weight: 2}}]")
    components = enumerate(content["datasets"], start=1)
    return [_parse_component(entry, path.parent, f"{path}, dataset {number}") for number, entry in components]


def _parse_component(entry: Any, directory: Path, location: str) -> DataSet:
    if not isinstance(entry, dict) or "path" not in entry:
        raise InputError(f"{location}: {entry!r:.60} must be a mapping with a `path`")
    for key, value in entry.items():
        if key not in COMPONENT_TYPES:
            raise InputError(f"{location}: unknown key {key!r}; the keys are {', '.join(COMPONENT_TYPES)}")
        is_flat = not isinstance(value, dict) or all(isinstance(item, str | None) for item in value.values())
        if not isinstance(value, COMPONENT_TYPES[key]) or not is_flat:
            expected = "a mapping to single values" if COMPONENT_TYPES[key] is dict else "a single value"
            raise InputError(f"{location}: {key} is {value!r:.60}; it must be {expected}")
    if (weight := parse_number(entry.get("weight", "1"))) is None:
        raise InputError(f"{location}: weight is {entry['weight']!r}; it must be a number")
    columns, winners = (
        {name: value or "" for name, value in entry.get(key, {}).items()} for key in ("columns", "winners")
    )
    name = expand_home(entry["path"])
    dataset = DataSet(
        name, entry.get("split"), entry.get("config"), columns, _group_winner_values(winners.items()), weight
    )
    # A relative path starts at the mixture file. A name that does not exist there may be a Hub id.
    return replace(dataset, data=str(directory / name)) if (directory / name).exists() else dataset
