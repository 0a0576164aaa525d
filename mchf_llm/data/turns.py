"""Assembly of the prompt and the completions from a row with standard column names."""

import re
from itertools import cycle
from typing import Any

from mchf_llm.data import cells
from mchf_llm.data.cells import Row, UnusableRowError, get_cell
from mchf_llm.data.messages import parse_text_or_messages
from mchf_llm.data.records import Message, Prompt, StructuredCompletion, as_messages, attach_tools, split_tools
from mchf_llm.data.tools import parse_tools
from mchf_llm.data.transcripts import FIRST_HEADING_PATTERN, parse_transcript
from mchf_llm.errors import InputError
from mchf_llm.utils.input_version import uses_legacy_inputs

TRANSCRIPT_PREFIX = "\n\nHuman:"
MEDIA_COLUMNS = ("images", "videos", "audios")
CONTEXT_COLUMNS = frozenset({"system", "history", "tools", *MEDIA_COLUMNS})
TEXT_LIST_PATTERN = re.compile(r"""\s*\[\s*(["']|null)""")


def _parse_turns(row: Row, column: str) -> str | list[Message]:
    value = parse_text_or_messages(get_cell(row, column), column)
    if isinstance(value, str) and (
        value.startswith(TRANSCRIPT_PREFIX)
        or ("prompt" not in row and "messages" not in row)
        or (column != "prompt" and FIRST_HEADING_PATTERN.match(value) and _repeats_prompt(row, value))
    ):
        return parse_transcript(value) or value
    return value


def _repeats_prompt(row: Row, text: str) -> bool:
    return isinstance(row.get("prompt"), str) and row["prompt"].strip() in text and not uses_legacy_inputs()


def parse_completion(row: Row, column: str) -> tuple[list[Message], str]:
    """Return the turns that precede the completion in `column`, if any, and the completion."""
    value = _parse_turns(row, column)
    if isinstance(value, str):
        return [], value
    if value[-1]["role"] != "assistant":
        raise UnusableRowError(f"{column!r} does not end with the assistant's turn")
    return value[:-1], value[-1]["content"] if len(value[-1]) == 2 else StructuredCompletion(value[-1])


def _parse_prompt_column(row: Row) -> Prompt:
    column = "messages" if "prompt" not in row and "messages" in row else "prompt"
    prompt = _parse_turns(row, column)
    # A complete conversation ends with its completion, and a transcript used as a prompt with an empty one.
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        is_empty = not prompt[-1]["content"].strip() and "tool_calls" not in prompt[-1]
        prompt = prompt[:-1] if column == "messages" or is_empty else prompt
    return _append_input(prompt, row["input"]) if "input" in row else prompt


def _append_input(prompt: Prompt, value: Any) -> Prompt:
    """Join Alpaca's `input` to the instruction with a line break, as LLaMA-Factory does."""
    if value is None or value != value or not (text := cells.parse_text(value, "input")).strip():
        return prompt
    if isinstance(prompt, str):
        return f"{prompt}\n{text}" if prompt.strip() else text
    return [*prompt[:-1], *(turn | {"content": _append_input(turn["content"], text)} for turn in prompt[-1:])]


def lacks_instruction(row: Row) -> bool:
    """Return whether Alpaca's `input` is the entire prompt of `row`."""
    return "input" in row and isinstance(row.get("prompt"), str) and not row["prompt"].strip()


def build_prompt(row: Row, earlier_turns: list[Message]) -> Prompt:
    """Prefer `earlier_turns`, which precede the completion in its column: a text `prompt` often lacks some of them."""
    prompt = _merge_earlier_turns(row, earlier_turns) if earlier_turns else _parse_prompt_column(row)
    has_context = not CONTEXT_COLUMNS.isdisjoint(row)
    for column in MEDIA_COLUMNS if has_context else ():
        if not cells.is_missing(row.get(column)):
            raise UnusableRowError(f"the row has {column}, and only text is supported")
    if isinstance(prompt, str):
        if not prompt.strip():
            raise UnusableRowError("the prompt is empty")
    elif not any(turn["content"].strip() for turn in prompt if turn["role"] != "system"):
        raise UnusableRowError("the prompt is empty")
    elif prompt[-1]["role"] == "assistant":
        raise UnusableRowError("the prompt ends with the assistant's turn")
    return _add_context(row, prompt) if has_context else prompt


def _merge_earlier_turns(row: Row, turns: list[Message]) -> Prompt:
    if turns[0]["role"] != "user" and turns[0]["role"] != "system" and any(turn["role"] == "tool" for turn in turns):
        return turns if uses_legacy_inputs() else [*as_messages(_parse_prompt_column(row)), *turns]
    if not isinstance(row.get("prompt"), list):
        return turns
    explicit = as_messages(_parse_prompt_column(row))
    if explicit[-len(turns) :] != turns and turns[-len(explicit) :] != explicit:
        raise UnusableRowError("the turns before the completions differ from 'prompt'")
    return max(explicit, turns, key=len)


def _add_context(row: Row, prompt: Prompt) -> Prompt:
    """Add the columns `history`, `system` and `tools`, unless `prompt` already has their content."""
    turns, tools = split_tools(prompt)
    start = int(turns[0]["role"] == "system")
    if (history := _parse_history(row.get("history"))) and turns[start : start + len(history)] != history:
        prompt = turns = [*turns[:start], *history, *turns[start:]]
    system = row.get("system")
    if isinstance(system, str) and system.strip() and turns[0]["role"] != "system":
        prompt = turns = [{"role": "system", "content": cells.parse_text(system, "system")}, *turns]
    tools = tools or parse_tools(row.get("tools"), "tools")
    return attach_tools(turns, tools) if tools else prompt


def _parse_history(value: Any) -> list[Message]:
    """Accept `[user, assistant]` pairs of texts, or messages."""
    if cells.is_missing(value):
        return []
    try:
        elements = cells.parse_list(value, "history")
        if all(isinstance(element, list) and len(element) == 2 for element in elements):
            texts = (text for element in elements for text in element)
            elements = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
        return as_messages(parse_text_or_messages(elements, "history"))
    except InputError as error:
        raise InputError(f"{error}; to ignore the column, set dataset_columns history=") from None


def _is_text_list(value: Any) -> bool:
    if isinstance(value, str):
        return TEXT_LIST_PATTERN.match(value) is not None and value.rstrip().endswith("]")
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | None)


def interleave_turn_lists(row: Row, columns: tuple[str, ...]) -> Row:
    """Interleave Arena's lists of the user's and of each model's turns, to a conversation in each of `columns`."""
    if not _is_text_list(row.get("prompt")):
        # Outside Arena's layout, such completions are most likely literal JSON.
        if "winner_a" in row and "prompt" in row and all(_is_text_list(row.get(column)) for column in columns):
            raise UnusableRowError("the completions are lists of turns, but 'prompt' is not")
        return row
    if uses_legacy_inputs() or not any(_is_text_list(row.get(column)) for column in columns):
        return row
    converted = dict(row)
    user_turns = cells.parse_list(converted.pop("prompt"), "prompt")
    for column in columns:
        if len(assistant_turns := cells.parse_list(get_cell(row, column), column)) != len(user_turns):
            raise InputError(f"'prompt' has {len(user_turns)} turns, but {column!r} has {len(assistant_turns)}")
        converted[column] = [
            {"role": role, "content": text}
            for texts in zip(user_turns, assistant_turns, strict=True)
            for role, text in zip(("user", "assistant"), texts, strict=True)
        ]
    return converted
