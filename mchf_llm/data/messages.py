"""Parsers for lists of messages, in the conventions of transformers, OpenAI, ShareGPT and Anthropic."""

import json
import re
from collections.abc import Mapping
from typing import Any

from mchf_llm.data.cells import (
    SerializedMessages,
    UnusableRowError,
    decode_json,
    is_missing,
    normalize_name,
    parse_list,
    parse_text,
)
from mchf_llm.data.records import Message, attach_tools
from mchf_llm.data.tools import convert_json_value, parse_tool_calls, parse_tools
from mchf_llm.errors import InputError
from mchf_llm.utils.input_version import uses_legacy_inputs

# `function_call` is an assistant turn whose text is the call.
ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"},
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
STANDARD_ROLES = ("system", "user", "assistant", "tool")
ROLE_KEYS, CONTENT_KEYS = ("role", "from"), ("content", "value", "parts")
CALL_KEYS, REASONING_KEYS = ("tool_calls", "function_call"), ("reasoning_content", "reasoning", "thinking")
MEDIA_KEYS = ("images", "image", "videos", "audio")
TEXT_PART_TYPES = (None, "text", "input_text", "output_text")
CALL_TEXT_PATTERN = re.compile(r"\s*(?:<think>(.*?)</think>)?(.*)", re.DOTALL)


def parse_text_or_messages(value: Any, column: str) -> str | list[Message]:
    """Accept text, a message, a list of messages or of content parts, or a request with `messages` and `tools`."""
    if type(value) is str:
        return parse_text(value, column)
    if isinstance(value, SerializedMessages):
        value = decode_json(value) if value.lstrip().startswith("{") else parse_list(value, column)
    if not isinstance(value, list | Mapping):
        return parse_text(value, column)
    tools = None
    if isinstance(value, Mapping) and "messages" in value:
        value, tools = value["messages"], parse_tools(value.get("tools") or value.get("functions"), column)
    if not value:
        raise UnusableRowError(f"{column!r} has no value")
    turns = value if isinstance(value, list) else [value]
    if not _is_standard_message(turns[0]) and _is_content_part(turns[0]):
        turns = _parse_content({"role": "assistant"}, turns, column)
        return turns[0]["content"] if [len(turn) for turn in turns] == [2] else turns
    messages: list[Message] = []
    for turn in turns:
        if _is_standard_message(turn):
            messages.append({"role": turn["role"], "content": parse_text(turn["content"], column)})
        else:
            _append_turn(messages, turn, column)
    return attach_tools(messages, tools) if tools else messages


def _is_standard_message(turn: Any) -> bool:
    return (
        type(turn) is dict
        and len(turn) == 2
        and turn.get("role") in STANDARD_ROLES
        and type(turn.get("content")) is str
    )


def _is_content_part(value: Any) -> bool:
    return isinstance(value, Mapping) and "type" in value and not value.keys() & {*ROLE_KEYS, *CONTENT_KEYS}


def _get_first_value(turn: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def _append_turn(messages: list[Message], turn: Any, column: str) -> None:
    if not isinstance(turn, Mapping) or not (turn.keys() & ROLE_KEYS and turn.keys() & {*CONTENT_KEYS, *CALL_KEYS}):
        raise InputError(f"{column!r} must be text, or messages with a role and a content; it contains {turn!r:.60}")
    raw_role, content = _get_first_value(turn, ROLE_KEYS), _get_first_value(turn, CONTENT_KEYS)
    if (role := ROLES.get(normalize_name(raw_role))) is None:
        raise InputError(f"{column!r} has the role {raw_role!r:.40}; it must be one of {', '.join(ROLES)}")
    fields = {} if uses_legacy_inputs() else _parse_optional_fields(turn, role, column)
    if role != "function_call":
        content = "" if content is None and fields.keys() & {"tool_calls", "reasoning_content"} else content
        messages += _parse_content({"role": role, **fields}, content, column)
        return
    call = _parse_call_turn(content, column) | fields
    # Parallel calls, and the text that precedes them, are separate turns in these conventions.
    if "tool_calls" in call and messages and messages[-1]["role"] == "assistant":
        calls = [*messages[-1].get("tool_calls", ()), *call["tool_calls"]]
        call = call | messages.pop() | {"tool_calls": calls}
    messages.append(call)


def _parse_optional_fields(turn: Mapping[str, Any], role: str, column: str) -> dict[str, Any]:
    if not all(is_missing(turn.get(key)) for key in MEDIA_KEYS):
        raise UnusableRowError(f"{column!r} has non-text content")
    reasoning = _get_first_value(turn, REASONING_KEYS)
    fields: dict[str, Any] = {
        "reasoning_content": isinstance(reasoning, str) and parse_text(reasoning, column),
        "tool_calls": [call for key in CALL_KEYS for call in parse_tool_calls(turn.get(key), column)],
        "tools": parse_tools(turn.get("tools"), column),
    }
    if role == "tool":
        fields |= {key: turn.get(key) and parse_text(turn[key], column) for key in ("tool_call_id", "name")}
    return {key: value for key, value in fields.items() if value}


def _parse_call_turn(content: Any, column: str) -> Message:
    """Parse one call or a list of calls, after optional reasoning. Text that is not JSON is kept as the content."""
    message: Message = {"role": "assistant", "content": ""}
    if not isinstance(content, list | Mapping):
        text = parse_text(content, column)
        reasoning, call_text = CALL_TEXT_PATTERN.findall(text)[0]
        try:
            content = decode_json(call_text.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
        except ValueError:
            return message | {"content": text}
        message |= {"reasoning_content": reasoning.strip()} if reasoning.strip() else {}
    if not (calls := parse_tool_calls(content, column)):
        raise UnusableRowError(f"{column!r} has a function_call turn without a call")
    return message | {"tool_calls": calls}


def _parse_content(fields: dict[str, Any], content: Any, column: str) -> list[Message]:
    """Return the message with `fields` and `content`, after one tool turn for each result among its parts."""
    message: Message = {"role": fields["role"], "content": "", **fields}
    if message["role"] == "tool" and isinstance(content, list | Mapping | bool) and not _are_typed_parts(content):
        content = json.dumps(convert_json_value(content, column), ensure_ascii=False)
    if not isinstance(content, list) and not _is_content_part(content):
        return [message | {"content": parse_text(content, column)}]
    results = []
    for part in content if isinstance(content, list) else [content]:
        part = part if isinstance(part, Mapping) else {"text": part}
        part_type, text = part.get("type"), _get_first_value(part, ("text", "content", "value", *REASONING_KEYS))
        if part_type == "tool_use":
            message["tool_calls"] = [*message.get("tool_calls", ()), *parse_tool_calls(part, column)]
        elif part_type == "tool_result":
            identifier = {"tool_call_id": parse_text(part["tool_use_id"], column)} if part.get("tool_use_id") else {}
            results += _parse_content({"role": "tool", **identifier}, text or "", column)
        elif text is None or part_type not in (*TEXT_PART_TYPES, *REASONING_KEYS):
            raise UnusableRowError(f"{column!r} has non-text content")
        else:
            is_reasoning = (part_type in REASONING_KEYS or part.get("thought")) and not uses_legacy_inputs()
            key = "reasoning_content" if is_reasoning else "content"
            message[key] = parse_text(message.get(key, "") + parse_text(text, column), column)
    return results if results and not message["content"] else [*results, message]


def _are_typed_parts(content: Any) -> bool:
    """Distinguish content parts from a tool's result, which may be any JSON value."""
    return (
        isinstance(content, list)
        and any(isinstance(part, Mapping) and part.get("type") in ("text", "image", "image_url") for part in content)
        and all(isinstance(part, Mapping) and "type" in part for part in content)
    )
