"""Forms of a conversation with tools, for chat templates that support them fully, partly or not at all."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from mchf_llm.data.records import Message, format_message

# Mistral's templates require an id of nine characters.
CALL_ID_FORMAT = "call{:05}"


def uses_tools(messages: list[Message]) -> bool:
    return any("tools" in message or "tool_calls" in message or message["role"] == "tool" for message in messages)


def iterate_tool_formats(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield `messages` in each form that a template may need, from the template's own format to text only."""
    named, numbered = _link_results(messages, replaces_ids=False), _link_results(messages, replaces_ids=True)
    last_as_text = [*numbered[:-1], *convert_calls_to_text(numbered[-1:])]
    serialized = list(map(_serialize_arguments, numbered))
    # A completion that the template rejects, such as one with parallel calls, must not change the prompt's format.
    for variant in (named, numbered, serialized, *[last_as_text] * ("tool_calls" in messages[-1])):
        yield variant
        yield convert_definitions_to_text(variant)
    yield convert_calls_to_text(messages)


def convert_tools_to_text(messages: list[Message]) -> list[Message]:
    return convert_definitions_to_text(convert_calls_to_text(messages))


def convert_definitions_to_text(messages: list[Message]) -> list[Message]:
    return [_move_to_content(message, "tools") for message in messages]


def convert_calls_to_text(messages: list[Message]) -> list[Message]:
    """Results become user turns. Adjacent ones are joined, as many templates require alternating roles."""
    converted: list[Message] = []
    for index, message in enumerate(messages):
        turn = _move_to_content(message, "tool_calls")
        if message["role"] == "tool":
            turn = {key: value for key, value in turn.items() if key not in ("tool_call_id", "name")}
            turn |= {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        is_adjacent = index and "tool" in (message["role"], messages[index - 1]["role"])
        if is_adjacent and converted[-1]["role"] == turn["role"]:
            converted[-1] = converted[-1] | {"content": f"{converted[-1]['content']}\n{turn['content']}"}
        else:
            converted.append(turn)
    return converted


def insert_placeholders(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """Return `messages` with a distinct placeholder for each tool, call, argument list and result, and those texts.

    A template that silently omits one of them omits its placeholder.
    """
    placeholders: list[str] = []

    def create_placeholder() -> str:
        placeholders.append(f"placeholder_{len(placeholders)}_text")
        return placeholders[-1]

    def replace_call(call: dict[str, Any]) -> dict[str, Any]:
        is_mapping = isinstance(call["function"]["arguments"], dict)
        arguments = {"key": create_placeholder()} if is_mapping else create_placeholder()
        return call | {"function": {"name": create_placeholder(), "arguments": arguments}}

    replaced = []
    for message in messages:
        turn = message | {"content": create_placeholder()} if message["role"] == "tool" else dict(message)
        if "tool_calls" in message:
            turn["tool_calls"] = list(map(replace_call, message["tool_calls"]))
        if "tools" in message:
            turn["tools"] = [
                tool | {"function": tool["function"] | {"name": create_placeholder()}}
                if isinstance(tool.get("function"), dict)
                else tool
                for tool in message["tools"]
            ]
        replaced.append(turn)
    return replaced, placeholders


def _move_to_content(message: Message, key: str) -> Message:
    if key not in message:
        return message
    content = format_message({"content": message["content"], key: message[key]})
    return {name: value for name, value in message.items() if name != key} | {"content": content}


def _serialize_arguments(message: Message) -> Message:
    """DeepSeek's templates concatenate the arguments as a string."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls} if calls else message


def _link_results(messages: list[Message], replaces_ids: bool) -> list[Message]:
    """Give each result the name of its call, found by id, by name or else by order."""
    linked, numbers, pending = [], count(1), list[tuple[dict[str, Any], str]]()
    for message in messages:
        turn = dict(message)
        if "tool_calls" in message:
            pending = [(call, CALL_ID_FORMAT.format(next(numbers))) for call in message["tool_calls"]]
            if replaces_ids:
                turn["tool_calls"] = [call | {"id": identifier} for call, identifier in pending]
        elif message["role"] == "tool" and pending:
            ranks = [
                ("id" in call and call["id"] == turn.get("tool_call_id"), call["function"]["name"] == turn.get("name"))
                for call, _ in pending
            ]
            call, identifier = pending.pop(ranks.index(max(ranks)))
            turn.setdefault("name", call["function"]["name"])
            if replaces_ids:
                turn["tool_call_id"] = identifier
        linked.append(turn)
    return linked
