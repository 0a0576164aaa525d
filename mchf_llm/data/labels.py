"""The label of a pair: a probability, a one-hot winner, or one winner column for each annotator."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mchf_llm.data import cells
from mchf_llm.data.cells import MissingColumnError, Row, UnusableRowError, normalize_name
from mchf_llm.data.column_inference import get_role
from mchf_llm.errors import InputError

logger = logging.getLogger(__name__)

P_A_BY_WINNER = {
    **dict.fromkeys(("a", "model_a", "response_a"), 1.0),
    **dict.fromkeys(("b", "model_b", "response_b"), 0.0),
    **dict.fromkeys(("tie", "draw", "equal", "both_bad", "bothbad", "both_good"), 0.5),
}
P_A_BY_OUTCOME = {"a": 1.0, "b": 0.0, "tie": 0.5, "skip": math.nan}
# The columns that each type of label reads.
LABEL_TYPES = {
    "p_a": ("p_a",),
    "winner": ("winner", "model_a", "model_b"),
    "winner_a": ("winner_a", "winner_b", "winner_tie"),
}
MAPPING_HINT = "map the values with dataset_winners, as in a=1 b=0 tie=2"
SUM_TOLERANCE = 0.02


def _normalize_label(label: object) -> str | float:
    """Return a key that is equal for `1` and `1.0`, and for `Model A` and `model_a`."""
    number = cells.parse_number(str(label))
    return normalize_name(label) if number is None or not math.isfinite(number) else number


def _parse_flag(value: Any, column: str) -> float:
    value = {"true": 1, "false": 0}.get(normalize_name(value), value)
    return 0.0 if cells.is_missing(value) else cells.parse_finite_number(value, column)


class WinnerValues:
    """The meaning of one dataset's winner values. `winners` maps each outcome to a value, or to a list of values."""

    def __init__(self, winners: Mapping[str, Any]) -> None:
        self.mapped: dict[str | float, float] = {}
        # The numbers that were read as counted from 1.
        self.seen_numbers: set[float] = set()
        for outcome, values in winners.items():
            if outcome not in P_A_BY_OUTCOME:
                raise InputError(
                    f"dataset_winners maps {outcome!r}; write OUTCOME=VALUE with an outcome of "
                    f"{', '.join(P_A_BY_OUTCOME)}, as in a=1 b=0"
                )
            for value in values if isinstance(values, list | tuple | set) else [values]:
                if (label := _normalize_label(value)) in self.mapped:
                    raise InputError(f"dataset_winners maps the value {value!r} twice")
                self.mapped[label] = P_A_BY_OUTCOME[outcome]

    def check_numbering(self, name: object) -> None:
        """Check, after the last row, that the winners are counted from 1 if their columns are."""
        if 0 in self.seen_numbers and 2 not in self.seen_numbers:
            raise InputError(
                f"{name}: the columns are numbered 1 and 2, but the winners include 0 and no 2; set dataset_winners "
                "a=0 b=1 if they are indices, a=1 b=0 if 1 means that the first won, or a=1 b=2 tie=0"
            )
        if 0 in self.seen_numbers:
            message = "%s: read the winner 0 as a tie, since the columns are numbered 1 and 2; otherwise %s."
            logger.warning(message, name, MAPPING_HINT)


class LabelParser:
    """Parses the label columns among `columns`, which maps standard names to the dataset's."""

    def __init__(self, columns: Mapping[str, str], values: WinnerValues, preferred: str | None = None) -> None:
        self.columns, self.values = columns, values
        self.label_type = next((name for name in (preferred, *columns) if name in columns and name in LABEL_TYPES), "")
        self.used_columns = [name for name in columns if get_role(name) in LABEL_TYPES.get(self.label_type, ())]
        self._repeated_columns = [name for name in self.used_columns if get_role(name) in ("winner", "winner_tie")]
        self._named_labels: dict[str | float, float] = {}
        self._numbers: list[float] = []
        for pair in (("response_a", "response_b"), ("model_a", "model_b")):
            if all(name in columns for name in pair):
                self._add_column_labels([normalize_name(columns[name]) for name in pair])

    def _add_column_labels(self, names: Sequence[str]) -> None:
        """A winner may be a column's name, or the part in which the two names differ: `left`, or the 2 of `output2`."""
        first, second = (re.findall(r"\d+|[^\W\d_]+", name) for name in names)
        suffixes = [
            _normalize_label("_".join(token for token in tokens if token not in other_tokens))
            for tokens, other_tokens in ((first, second), (second, first))
        ]
        if not self._numbers:
            numbers = [suffix for suffix in suffixes if isinstance(suffix, float)]
            self._numbers = numbers if len(set(numbers)) == 2 else []
        for label, p_a in zip([*names, *suffixes], (1.0, 0.0, 1.0, 0.0), strict=True):
            if isinstance(label, str) and label:
                self._named_labels.setdefault(label, p_a)

    def parse_labels(self, row: Row) -> list[float]:
        """Return `p_a` for each vote in `row`."""
        if self.label_type == "p_a":
            if not 0 <= (p_a := cells.parse_finite_number(row["p_a"], "p_a")) <= 1:
                raise InputError(f"'p_a' is {row['p_a']!r}; it must be a number from 0 to 1")
            return [p_a]
        if self.label_type == "winner_a":
            return [self._parse_one_hot(row)]
        if not self.label_type:
            raise MissingColumnError("'winner' or 'p_a'")
        labels = [self._parse_winner(row, column) for column in self._repeated_columns]
        if not (votes := [p_a for p_a in labels if not math.isnan(p_a)]):
            raise UnusableRowError("'winner' has no value")
        return votes

    def _parse_one_hot(self, row: Row) -> float:
        columns = ("winner_a", "winner_b", *self._repeated_columns)
        values = [cells.get_cell(row, column) for column in columns]
        weights = [_parse_flag(value, self.columns[column]) for value, column in zip(values, columns, strict=True)]
        if not any(weights):
            raise UnusableRowError("no winner column is set")
        if min(weights) < 0 or abs(sum(weights) - 1) > SUM_TOLERANCE:
            names = ", ".join(self.columns[column] for column in columns)
            raise InputError(f"{names} are {', '.join(map(str, values))}; exactly one of them must be 1")
        return (weights[0] + sum(weights[2:]) / 2) / sum(weights)

    def _parse_winner(self, row: Row, column: str) -> float:
        """Return NaN if there is no vote."""
        value = row[column]
        text = "" if value is None or value != value else str(value).strip()
        if self.values.mapped and (p_a := self.values.mapped.get(_normalize_label(text))) is not None:
            return p_a
        # Names take precedence, so that a model named "A" is not read as model_a.
        names = [str(row.get(key)).strip() for key in ("model_a", "model_b") if key in row]
        if text and names.count(text) == 1:
            if self._numbers and not self.values.mapped and text in ("0", "1", "2"):
                raise InputError(
                    f"{self.columns[column]!r} is {text!r}, which may be an item's name or a column's number; "
                    f"{MAPPING_HINT}, or only the ties if the winners are names"
                )
            return float(text == str(row.get("model_a")).strip())
        # A parenthesized suffix, as in "tie (bothbad)", is ignored.
        label = normalize_name(text.partition("(")[0])
        if (p_a := P_A_BY_WINNER.get(label, self._named_labels.get(label))) is not None:
            return p_a
        if not text or (len(self._repeated_columns) > 1 and cells.is_missing(text)):
            return math.nan
        if (p_a := self._parse_number(text)) is None:
            raise InputError(
                f"{self.columns[column]!r} is {text!r:.60}; it must be one of a, b, tie or an item's name, or else "
                f"{MAPPING_HINT}"
            )
        return p_a

    def _parse_number(self, text: str) -> float | None:
        """Read a number as the columns are numbered. One between the two numbers is a fraction of the votes."""
        if not self._numbers or self.values.mapped or (number := cells.parse_number(text)) is None:
            return None
        number_a, number_b = self._numbers
        if sorted(self._numbers) == [1, 2] and number in (0, 2):
            self.values.seen_numbers.add(number)
            if number == 0:
                return 0.5
        return (
            abs((number_b - number) / (number_b - number_a))
            if min(self._numbers) <= number <= max(self._numbers)
            else None
        )
