"""What a set of column names determines: the layout, the standard columns and the label parser."""

from collections.abc import Mapping
from functools import cached_property

from mchf_llm.data.cells import Row, UnusableRowError, get_cell, normalize_name, parse_text
from mchf_llm.data.columns import ColumnResolver, get_nested_value, split_path
from mchf_llm.data.exported_pairs import ID_COLUMN, JSON_COLUMN, decode_pair, is_exported_pair
from mchf_llm.data.labels import LabelParser, WinnerValues
from mchf_llm.data.layouts import LABELLED_LAYOUT, detect_layout
from mchf_llm.data.records import Comparison, Prompt, Vote
from mchf_llm.data.row_columns import attach_rows, get_rows
from mchf_llm.data.turns import CONTEXT_COLUMNS
from mchf_llm.errors import InputError


class Schema:
    """Parses the rows that have the same column names as `first_row`."""

    def __init__(self, first_row: Row, resolver: ColumnResolver, winners: WinnerValues) -> None:
        self.columns = resolver.resolve_names(first_row)
        self.layout, self._names = detect_layout(self.columns), list(first_row)
        self._labels = LabelParser(self.columns, winners)
        self._flat_columns = [(standard, name) for standard, name in self.columns.items() if name in first_row]
        self._paths = {standard: split_path(path) for standard, path in self.columns.items() if path not in first_row}
        self._export_columns = {
            standard: name for name in first_row if (standard := normalize_name(name)) in (ID_COLUMN, JSON_COLUMN)
        }
        self._has_exported_pairs = False
        # The keys inside a column are listed separately if a path selects one of them.
        roots = {root for root, *_ in self._paths.values() if isinstance(first_row.get(root), Mapping)}
        roots -= {name for _, name in self._flat_columns}
        self._fields = [
            field
            for name in first_row
            for field in ([(name, key) for key in first_row[name]] if name in roots else [(name,)])
        ]

    def standardize_row(self, row: Row) -> Row:
        standardized = {standard: row[name] for standard, name in self._flat_columns}
        for standard, (root, *keys) in self._paths.items():
            standardized[standard] = get_nested_value(get_cell(row, root), keys, self.columns[standard])
        if self.layout is LABELLED_LAYOUT:
            extended = standardized | {standard: row[name] for standard, name in self._export_columns.items()}
            if is_exported_pair(extended):
                self._has_exported_pairs = True
                return decode_pair(extended)
        return standardized

    @property
    def used_columns(self) -> dict[str, str]:
        """The dataset's name for each standard column that the layout reads."""
        used = {"prompt" if "prompt" in self.columns else "messages", "input", *CONTEXT_COLUMNS}
        used |= {*self.layout.completion_columns, *self.layout.score_columns}
        used |= set(self._labels.used_columns if self.layout is LABELLED_LAYOUT else ())
        export_columns = self._export_columns if self._has_exported_pairs else {}
        return {standard: name for standard, name in self.columns.items() if standard in used} | export_columns

    def list_unused_columns(self) -> list[str]:
        paths = [tuple(self._paths.get(standard, [name])) for standard, name in self.used_columns.items()]
        unused = (field for field in self._fields if all(path[: len(field)] != field for path in paths))
        return [name for field in unused if (name := ".".join(map(str, field)))]

    @cached_property
    def _other_names(self) -> list[str]:
        """The dataset's columns except the prompt, the completions and their labels."""
        own_columns = self.used_columns.items()
        excluded = {name for standard, name in own_columns if standard not in {"input", "messages", *CONTEXT_COLUMNS}}
        return [name for name in self._names if name not in excluded]

    def attach_other_columns(self, prompt: Prompt, row: Row) -> Prompt:
        """`row` is the dataset's own. A prompt that has been read before keeps the columns that it has."""
        rows = get_rows(row.get("prompt"))
        return attach_rows(prompt, rows if any(rows) else [{str(name): row[name] for name in self._other_names}])

    def parse_prompts(self, row: Row) -> list[Prompt]:
        return [self.layout.parse_prompt(row)]

    def parse_comparisons(self, row: Row) -> list[Comparison]:
        return self.layout.parse_comparisons(row, self._labels)

    @cached_property
    def _vote_labels(self) -> LabelParser:
        return LabelParser(self.columns, self._labels.values, preferred="winner")

    def parse_votes(self, row: Row) -> list[Vote]:
        model_a, model_b = (parse_text(get_cell(row, key), key).strip() for key in ("model_a", "model_b"))
        if not model_a or not model_b:
            raise UnusableRowError("'model_a' or 'model_b' is empty")
        labels = self._vote_labels.parse_labels(row)
        if fractions := [p_a for p_a in labels if p_a not in (0, 0.5, 1)]:
            raise InputError(f"the label gives 'model_a' {fractions[0]:g} of a vote; a vote is a win, a loss or a tie")
        question = row.get("question_id")
        return [
            Vote(model_a, model_b, p_a, None if question in (None, "") else str(question).strip()) for p_a in labels
        ]
