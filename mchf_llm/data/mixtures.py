"""Mixtures: lists of datasets, each with its own options and weight."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import TypeVar

from mchf_llm.data.records import Prompt, as_messages, flatten_prompt
from mchf_llm.data.sources import DataSet, Source, is_mixture
from mchf_llm.errors import InputError

Record = TypeVar("Record")

MAX_WEIGHT = 1000


def list_components(source: Source) -> list[DataSet]:
    """Return the datasets of a mixture, or else `source` alone. A mixture's options are the defaults of each."""
    outer = source if isinstance(source, DataSet) else DataSet(source)
    if not (isinstance(outer.weight, int | float) and 0 < outer.weight <= MAX_WEIGHT):
        raise InputError(f"the weight of {outer} is {outer.weight!r}; it must be above 0 and at most {MAX_WEIGHT}")
    if isinstance(outer.data, str | Path) or not is_mixture(outer.data):
        return [outer]
    return [
        replace(
            inner,
            split=inner.split or outer.split,
            config=inner.config or outer.config,
            columns=inner.columns or outer.columns,
            winners=inner.winners or outer.winners,
            weight=inner.weight * outer.weight,
        )
        for element in outer.data
        for inner in list_components(element)
    ]


def apply_weight(
    records: Iterable[Record], source: DataSet, get_prompt: Callable[[Record], Prompt]
) -> Iterator[Record]:
    """Yield each record `source.weight` times on average.

    A fractional weight selects by a hash of the prompt, so that every command selects the same prompts, each with all
    of its pairs.
    """
    if source.weight == 1:
        yield from records
        return
    min_count, fraction = divmod(source.weight, 1)
    is_empty = True
    for record in records:
        digest = hashlib.sha256(json.dumps(as_messages(flatten_prompt(get_prompt(record)))).encode()).digest()
        count = int(min_count) + (int.from_bytes(digest[:8], "big") < fraction * 2**64)
        is_empty = is_empty and not count
        yield from repeat(record, count)
    if is_empty:
        raise InputError(f"the weight of {source} is {source.weight:g}, which selects none of its prompts; raise it")
