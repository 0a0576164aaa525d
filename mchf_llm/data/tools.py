"""Parsers for tool definitions and tool calls. The results have the form that chat templates take."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mchf_llm.data.cells import JsonNumber, decode_json, is_missing, parse_text
from mchf_llm.errors import InputError

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def parse_tools(value: Any, column: str) -> list[dict[str, Any]]:
    """Return each definition as `{"type": "function", "function": schema}`."""
    tools = []
    for tool in _parse_objects(value, column):
        if not isinstance(tool, dict) or not tool.keys() & {"function", "name", "type"}:
            raise InputError(
                f"{column!r} must have tool definitions as JSON objects, but contains {tool!r:.60}; to ignore a tools "
                "column, set dataset_columns tools="
            )
        if "input_schema" in tool:
            tool["parameters"] = tool.pop("input_schema")
        if "name" in tool and "function" not in tool:
            tool = {"type": "function", "function": {key: field for key, field in tool.items() if key != "type"}}
        tools.append(tool)
    return tools


def parse_tool_calls(value: Any, column: str) -> list[dict[str, Any]]:
    """Return each call as `{"type": "function", "function": {"name", "arguments"}}`, with its `id` if it has one."""
    calls = []
    for call in _parse_objects(value, column):
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{column!r} has the tool call {call!r:.60}; it must be an object with a name")
        arguments: Any = next((function[key] for key in ARGUMENT_KEYS if function.get(key) is not None), {})
        if isinstance(arguments, str):
            # Invalid JSON stays a string: it may be the reason that a completion was rejected.
            with suppress(ValueError):
                arguments = convert_json_value(decode_json(arguments or "{}"), column)
        identifier = {"id": str(call["id"])} if call.get("id") is not None else {}
        calls.append({**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _parse_objects(value: Any, column: str) -> list[Any]:
    """Accept one object or a list. Either, or each element, may be serialized as JSON."""
    if is_missing(value):
        return []
    decoded = _decode_if_json(value)
    elements = decoded if isinstance(decoded, list) else [decoded]
    return [convert_json_value(_decode_if_json(element), column) for element in elements]


def _decode_if_json(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return decode_json(value)
    return value


def remove_null_fields(value: Any, is_selected: bool = False) -> Any:
    """Undo Arrow's padding, which gives every call the arguments of all calls, and every schema the fields of all."""
    if isinstance(value, list):
        return [remove_null_fields(element, is_selected) for element in value]
    if not isinstance(value, dict):
        return value
    return {
        key: remove_null_fields(item, is_selected or key in ("tools", "tool_calls", "arguments", "parameters"))
        for key, item in value.items()
        if item is not None or not is_selected
    }


def convert_json_value(value: Any, column: str) -> Any:
    """Return a copy of `value` in which numbers have their JSON types and strings are validated as text."""
    if isinstance(value, JsonNumber):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    if isinstance(value, Mapping):
        return {parse_text(key, column): convert_json_value(item, column) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_json_value(item, column) for item in value]
    return value if value is None or isinstance(value, int | float) else parse_text(str(value), column)
