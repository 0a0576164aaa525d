"""The standard column names, and the mapping to a dataset's own names."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from mchf_llm.data.cells import decode_json, normalize_name
from mchf_llm.data.column_inference import INFERRED_NAMES, infer_columns, name_repeated_columns
from mchf_llm.errors import InputError
from mchf_llm.utils.input_version import uses_legacy_inputs

STANDARD_COLUMNS = (
    "prompt", "system", "chosen", "rejected", "response_a", "response_b", "p_a", "winner", "responses", "scores",
    "model_a", "model_b", "question_id", "messages", "score_chosen", "score_rejected",
)  # fmt: skip
# `infer_columns` finds these, as their meaning depends on the other columns.
INFERRED_COLUMNS = ("input", "history", "tools", "images", "videos", "audios", "winner_a", "winner_b", "winner_tie")
# Never inferred: `read_comparisons` maps it to the `group_column` or `annotator_column` of a preference model.
VOTER_COLUMN = "voter"
ALIASES = {
    "conversation_a": "response_a",
    "conversation_b": "response_b",
    "conversations": "messages",
    "system_prompt": "system",
    "chosen_score": "score_chosen",
    "rejected_score": "score_rejected",
    "chosen_rating": "score_chosen",
    "rejected_rating": "score_rejected",
}


class ColumnResolver:
    """Finds the standard columns in a dataset.

    `mapping` maps a standard name to a column, to a nested path, or to "" for none.
    """

    def __init__(self, mapping: Mapping[str, str] | None = None) -> None:
        self.mapping = {ALIASES.get(standard, standard): actual for standard, actual in (mapping or {}).items()}
        mappable = (*STANDARD_COLUMNS, *INFERRED_COLUMNS)
        if unknown := [standard for standard in self.mapping if standard not in (*mappable, VOTER_COLUMN)]:
            raise InputError(f"dataset_columns maps {unknown[0]!r}; the columns to map are {', '.join(mappable)}")
        self._mapped_names = {normalize_name(actual) for actual in self.mapping.values() if actual}
        mapped_roots = {split_path(path)[0] for name in self._mapped_names for path in name.split(",")}
        self._standard_names = {*STANDARD_COLUMNS, *ALIASES, *self._mapped_names, *mapped_roots} - {""}
        self._recognized_names = self._standard_names | (set() if uses_legacy_inputs() else INFERRED_NAMES)

    def count_recognized(self, names: Iterable[object], includes_inferred: bool = True) -> int:
        recognized = self._recognized_names if includes_inferred else self._standard_names
        return sum(normalize_name(name) in recognized for name in names)

    def resolve_names(self, names: Collection[str]) -> dict[str, str]:
        """Map each standard column that occurs in `names` to its name or path there. Mapped columns come first."""
        actual_names = {normalize_name(name): name for name in names} | {name: name for name in names}

        def resolve_path(path: str) -> str | None:
            if name := actual_names.get(path) or actual_names.get(normalize_name(path)):
                return name
            root = split_path(path)[0]
            name = actual_names.get(root) or actual_names.get(normalize_name(root))
            return name and name + path.removeprefix(root)

        resolved: dict[str, str] = {}
        for standard, actual in self.mapping.items():
            is_list = standard == "winner" and "," in actual and actual not in actual_names
            paths = []
            for path in filter(None, actual.split(",") if is_list else [actual]):
                if (resolved_path := resolve_path(path)) is None:
                    raise InputError(f"no column {path!r} among {format_names(names)}")
                paths.append(resolved_path)
            resolved |= name_repeated_columns(standard, paths)
        for name in (*STANDARD_COLUMNS, *ALIASES):
            if name in actual_names and name not in self._mapped_names and ALIASES.get(name, name) not in self.mapping:
                resolved.setdefault(ALIASES.get(name, name), actual_names[name])
        if not uses_legacy_inputs():
            unused = {normalize_name(name): name for name in names if name not in resolved.values()}
            resolved = infer_columns(resolved, unused)
        return {standard: path for standard, path in resolved.items() if self.mapping.get(standard) != ""}


def split_path(path: str) -> list[str]:
    """Split `answers[0].text` or `answers.0.text` into a column and its keys."""
    return re.split(r"[.\[]", path.replace("]", ""))


def get_nested_value(value: Any, keys: list[str], path: str) -> Any:
    """Follow `keys`, of which `*` selects every element. A null, or an index beyond a list, gives None."""
    if not keys:
        return value
    if isinstance(value, str):
        with suppress(ValueError):
            value = decode_json(value or "null")
    key, *inner_keys = keys
    if value is None:
        return None
    if isinstance(value, Mapping) and key in value:
        return get_nested_value(value[key], inner_keys, path)
    if isinstance(value, list) and key == "*":
        return [get_nested_value(element, inner_keys, path) for element in value]
    if isinstance(value, list) and re.fullmatch(r"-?\d+", key):
        return get_nested_value(value[int(key)], inner_keys, path) if -len(value) <= int(key) < len(value) else None
    content = f"the keys {format_names(value)}" if isinstance(value, Mapping) else f"{value!r:.60}"
    raise InputError(f"dataset_columns has the path {path!r}, but there is no {key!r} in {content}")


def format_names(names: Iterable[object]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names)
