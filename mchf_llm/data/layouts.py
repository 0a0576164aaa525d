"""Conversion of a row with standard column names to prompts and comparisons."""

import json
from collections.abc import Callable, Collection
from itertools import combinations
from typing import NamedTuple

from mchf_llm.data import cells
from mchf_llm.data.cells import MissingColumnError, Row, UnusableRowError, get_cell
from mchf_llm.data.labels import LabelParser
from mchf_llm.data.records import Comparison, Message, Prompt
from mchf_llm.data.turns import build_prompt, interleave_turn_lists, parse_completion
from mchf_llm.errors import InputError
from mchf_llm.utils.input_version import uses_legacy_inputs

ParsedCompletion = tuple[list[Message], str]

RESPONSE_COLUMNS = ("response_a", "response_b")
SCORE_COLUMNS = ("score_chosen", "score_rejected")


def _build_pairs(row: Row, first: ParsedCompletion, second: ParsedCompletion, votes: list[float]) -> list[Comparison]:
    (turns_a, completion_a), (turns_b, completion_b) = first, second
    if turns_a != turns_b:
        raise UnusableRowError("the conversations differ before their last turn")
    prompt = build_prompt(row, turns_a)
    if completion_a == completion_b:
        raise UnusableRowError("the completions are identical")
    return [Comparison(prompt, completion_a, completion_b, p_a) for p_a in votes]


def _compare_scores(row: Row) -> float:
    """Equal scores are a tie: binarized datasets such as UltraFeedback then choose a completion arbitrarily."""
    if "score_chosen" not in row or uses_legacy_inputs():
        return 1.0
    chosen, rejected = (cells.parse_number(str(row.get(column))) for column in SCORE_COLUMNS)
    return 0.5 if chosen is not None and chosen == rejected else 1.0


def _parse_chosen_rejected(row: Row, labels: LabelParser) -> list[Comparison]:
    return _build_pairs(row, parse_completion(row, "chosen"), parse_completion(row, "rejected"), [_compare_scores(row)])


def _parse_conversation_rejected(row: Row, labels: LabelParser) -> list[Comparison]:
    """The last turn of `messages` is the chosen completion, and `rejected` is an alternative to it."""
    chosen, (turns, rejected) = parse_completion(row, "messages"), parse_completion(row, "rejected")
    return _build_pairs(row, chosen, (turns or chosen[0], rejected), [_compare_scores(row)])


def _prepare_responses(row: Row) -> Row:
    """Expand lists of turns, and convert a completion that was saved as a JSON boolean to its text."""
    row = interleave_turn_lists(row, RESPONSE_COLUMNS)
    for column in RESPONSE_COLUMNS:
        if isinstance(row.get(column), bool):
            row = {**row, column: json.dumps(row[column])}
    return row


def _parse_labelled_pair(row: Row, labels: LabelParser) -> list[Comparison]:
    votes, row = labels.parse_labels(row), _prepare_responses(row)
    return _build_pairs(row, parse_completion(row, "response_a"), parse_completion(row, "response_b"), votes)


def _parse_scored_list(row: Row, labels: LabelParser) -> list[Comparison]:
    responses, scores = (cells.parse_list(get_cell(row, column), column) for column in ("responses", "scores"))
    if len(responses) != len(scores):
        raise InputError(f"{len(responses)} responses have {len(scores)} scores")
    parsed = [parse_completion({**row, "responses": response}, "responses") for response in responses]
    if any(turns != parsed[0][0] for turns, _ in parsed):
        raise UnusableRowError("the conversations differ before their last turn")
    prompt = build_prompt(row, parsed[0][0] if parsed else [])
    scores = [cells.parse_finite_number(score, "scores") for score in scores]
    scored = zip((completion for _, completion in parsed), scores, strict=True)
    comparisons = [
        Comparison(prompt, completion_a, completion_b, 0.5 if score_a == score_b else float(score_a > score_b))
        for (completion_a, score_a), (completion_b, score_b) in combinations(scored, 2)
        if completion_a != completion_b
    ]
    if not comparisons:
        raise UnusableRowError("there are fewer than two distinct completions")
    return comparisons


class Layout(NamedTuple):
    """A row format, which `completion_columns` identify. Its labels come from `score_columns` or a `LabelParser`."""

    name: str
    completion_columns: tuple[str, ...]
    score_columns: tuple[str, ...]
    parse_comparisons: Callable[[Row, LabelParser], list[Comparison]]

    def parse_prompt(self, row: Row) -> Prompt:
        if self is LABELLED_LAYOUT:
            row = _prepare_responses(row)
        elif self is SCORED_LAYOUT:
            # The prompt may occur only inside the responses.
            has_prompt = "prompt" in row or "messages" in row
            responses = [] if has_prompt else cells.parse_list(row["responses"], "responses")
            row = {**row, "responses": responses[0] if responses else None}
        column = next((column for column in self.completion_columns if row.get(column) is not None), None)
        return build_prompt(row, parse_completion(row, column)[0] if column else [])


def _raise_missing_completions(row: Row, labels: LabelParser) -> list[Comparison]:
    raise MissingColumnError("of completions ('chosen', 'response_a' or 'responses')")


PROMPT_LAYOUT = Layout("prompts", (), (), _raise_missing_completions)
CHOSEN_LAYOUT = Layout("chosen and rejected", ("chosen", "rejected"), SCORE_COLUMNS, _parse_chosen_rejected)
CONVERSATION_LAYOUT = Layout(
    "a conversation and a rejected completion", ("messages", "rejected"), SCORE_COLUMNS, _parse_conversation_rejected
)
LABELLED_LAYOUT = Layout("two completions and a label", RESPONSE_COLUMNS, (), _parse_labelled_pair)
SCORED_LAYOUT = Layout("scored completions", ("responses",), ("scores",), _parse_scored_list)


def detect_layout(columns: Collection[str]) -> Layout:
    """Return the layout of the first completion column in `columns`."""
    candidates = (CHOSEN_LAYOUT, LABELLED_LAYOUT, SCORED_LAYOUT)
    layouts = (layout for column in columns for layout in candidates if column in layout.completion_columns)
    layout = next(layouts, PROMPT_LAYOUT)
    is_conversation = layout is CHOSEN_LAYOUT and "messages" in columns and "chosen" not in columns
    return CONVERSATION_LAYOUT if is_conversation and not uses_legacy_inputs() else layout
