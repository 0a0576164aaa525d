"""Columns that are recognized by convention, and only in combination with others. All names are normalized."""

import re
from collections.abc import Iterable, Sequence
from itertools import product

from mchf_llm.data.cells import normalize_name

Columns = dict[str, str]

CONTEXT_NAMES = {
    "history": ("history",),
    "tools": ("tools",),
    "images": ("images", "image", "image_url", "image_urls", "image_path", "image_paths"),
    "videos": ("videos", "video"),
    "audios": ("audios", "audio"),
}
PROMPT_NAMES = ("instruction", "input")
CHOSEN_NAMES = ("chosen_response", "response_chosen", "chosen_messages", "preferred_output")
REJECTED_NAMES = ("rejected_response", "response_rejected", "rejected_messages", "non_preferred_output")
LABEL_NAMES = ("label", "preference")
ANNOTATOR_PATTERN = re.compile(r"(annotator|rater|labell?er|judge|worker)_?\d+")


def _list_name_pairs(stems: Iterable[str]) -> list[tuple[str, ...]]:
    """Return the names of two columns, followed by names that would make them part of a longer series."""
    series = (("a", "b", "c"), ("0", "1", "2"), ("1", "2", "0", "3"), ("left", "right"))
    return [
        tuple(stem + separator + suffix for suffix in suffixes)
        for stem, separator, suffixes in product(stems, ("_", ""), series)
    ]


COMPLETION_PAIRS = _list_name_pairs(("response", "output", "answer", "completion"))
MODEL_PAIRS = [*_list_name_pairs(("model", "generator", "item")), ("left_model", "right_model"), ("left", "right")]
ONE_HOT_PAIRS = _list_name_pairs(("winner_model", "winner_response", "winner"))
# The names that identify a header row.
INFERRED_NAMES = {*PROMPT_NAMES, *CHOSEN_NAMES, *REJECTED_NAMES} | {
    name for pair in (*COMPLETION_PAIRS, *MODEL_PAIRS, *ONE_HOT_PAIRS) for name in pair[:2]
}


def name_repeated_columns(standard: str, names: Sequence[str]) -> Columns:
    """Give columns of one role distinct standard names: `winner`, `winner 2` and so on."""
    return {f"{standard} {number}" if number > 1 else standard: name for number, name in enumerate(names, start=1)}


def get_role(standard: str) -> str:
    """Remove the number that `name_repeated_columns` appends."""
    return standard.partition(" ")[0]


def infer_columns(resolved: Columns, unused: Columns) -> Columns:
    """Return `resolved`, extended from `unused`, which maps normalized names to the dataset's."""
    columns = dict(resolved)

    def add_first(standard: str, candidates: Iterable[str]) -> None:
        if name := next((unused[name] for name in candidates if name in unused), None):
            columns.setdefault(standard, name)

    for standard, candidates in CONTEXT_NAMES.items():
        add_first(standard, candidates)
    if "messages" not in columns:
        add_first("prompt", PROMPT_NAMES)
    if normalize_name(columns.get("prompt")) == "instruction":
        add_first("input", ["input"])
    add_first("rejected", REJECTED_NAMES)
    if "rejected" in columns:
        add_first("chosen", CHOSEN_NAMES if "messages" in columns else (*CHOSEN_NAMES, "response", "output"))
    _infer_labels(columns, unused)
    # Without a label, `answer_a` and `answer_b` may be anything.
    if columns.keys() & {"winner", "p_a", "winner_a"}:
        _infer_pair(columns, unused, ("model_a", "model_b"), MODEL_PAIRS)
        if not columns.keys() & {"chosen", "rejected", "responses"}:
            _infer_pair(columns, unused, ("response_a", "response_b"), COMPLETION_PAIRS)
    return columns


def _infer_labels(columns: Columns, unused: Columns) -> None:
    for standard in ("p_a", "winner"):
        # One column of a one-hot winner would turn each tie into a loss.
        name = normalize_name(columns.get(standard))
        if sibling := next((pair[1] for pair in ONE_HOT_PAIRS if pair[0] == name and pair[1] in unused), None):
            columns |= {"winner_a": columns.pop(standard), "winner_b": unused[sibling]}
    if not columns.keys() & {"p_a", "winner"}:
        _infer_pair(columns, unused, ("winner_a", "winner_b"), ONE_HOT_PAIRS)
    if "winner_a" in columns:
        ties = [actual for name, actual in unused.items() if re.match(r"tie\Z|winner_(tie|draw|both)", name)]
        columns |= {} if "winner_tie" in columns else name_repeated_columns("winner_tie", ties)
    elif not columns.keys() & {"p_a", "winner"}:
        annotators = [unused[name] for name in sorted(unused) if ANNOTATOR_PATTERN.fullmatch(name)]
        labels = [unused[name] for name in LABEL_NAMES if name in unused]
        columns |= name_repeated_columns("winner", labels[:1] or annotators)


def _infer_pair(columns: Columns, unused: Columns, standard: tuple[str, str], pairs: list[tuple[str, ...]]) -> None:
    for first, second, *others in pairs:
        if first in unused and second in unused and not unused.keys() & others and not columns.keys() & standard:
            columns |= dict(zip(standard, (unused[first], unused[second]), strict=True))
