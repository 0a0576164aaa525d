"""Tool definitions, tool calls and reasoning, in each convention."""

import json
import pickle
from pathlib import Path

import pytest
from datasets import Dataset

from mchf_llm import InputError
from mchf_llm.cli.main import main
from mchf_llm.data.reading import read_comparisons, read_prompts
from mchf_llm.data.records import as_text
from mchf_llm.utils.input_version import use_input_version

SCHEMA = {"name": "get_tide", "parameters": {"type": "object", "properties": {"day": {"minimum": 1}}}}
TOOL = {"type": "function", "function": SCHEMA}
FUNCTION = {"name": "get_tide", "arguments": {"day": 3, "depth": 1.5, "code": "007", "harbour": None}}
CALL = {"type": "function", "function": FUNCTION}
SERIALIZED_FUNCTION = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
USER, RESULT = {"role": "user", "content": "High tide?"}, {"role": "tool", "content": '{"hour": 14}'}
CALL_TURN = {"role": "assistant", "content": "", "tool_calls": [CALL]}
CALL_TURNS = {
    "transformers": CALL_TURN,
    "no content": {"role": "assistant", "tool_calls": [FUNCTION]},
    "openai": {"role": "assistant", "content": None, "tool_calls": [CALL | {"function": SERIALIZED_FUNCTION}]},
    "openai function_call": {"role": "assistant", "content": None, "function_call": SERIALIZED_FUNCTION},
    "serialized list": CALL_TURN | {"tool_calls": json.dumps([CALL]), "reasoning_content": None},
    "sharegpt": {"from": "function_call", "value": json.dumps(FUNCTION)},
    "anthropic": {
        "role": "assistant",
        "content": [{"type": "tool_use", "name": "get_tide", "input": FUNCTION["arguments"]}],
    },
}
RESULT_TURNS = {
    "object": {"role": "tool", "content": {"hour": 14}},
    "sharegpt": {"from": "observation", "value": RESULT["content"]},
    "parts": {"role": "tool", "content": [{"type": "text", "text": RESULT["content"]}]},
    "anthropic": {"role": "user", "content": [{"type": "tool_result", "content": RESULT["content"]}]},
}


def export_file(source):
    assert main(["data", source, "--output=out.jsonl"]) == 0
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def export_row(**row):
    """Return the exported row, after checking that an export reads back unchanged and can be replaced."""
    Path("in.jsonl").write_text(json.dumps({"prompt": [USER], "chosen": "At 14.", "rejected": "No."} | row))
    rows = export_file("in.jsonl")
    Path("in.jsonl").write_text(Path("out.jsonl").read_text())
    assert export_file("in.jsonl") == rows
    return rows[0]


@pytest.mark.parametrize("name", CALL_TURNS)
def test_call_keeps_its_argument_types_in_prompt_and_completion(name):
    row = export_row(prompt=[USER, CALL_TURNS[name], RESULT], chosen=CALL_TURNS[name])
    assert row["prompt"] == [USER, CALL_TURN, RESULT]
    assert row["response_a"] == [CALL_TURN]


@pytest.mark.parametrize("name", RESULT_TURNS)
def test_result_becomes_a_tool_turn(name):
    assert export_row(prompt=[USER, CALL_TURN, RESULT_TURNS[name]])["prompt"] == [USER, CALL_TURN, RESULT]


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": [TOOL]},
        {"tools": json.dumps([SCHEMA])},
        {"tools": [json.dumps(TOOL)], "system": "Be brief."},
        {"tools": [{"name": "get_tide", "input_schema": SCHEMA["parameters"]}]},
        {"prompt": {"messages": [USER], "tools": [TOOL]}, "system": "Be brief."},
    ],
)
def test_tool_definitions_have_one_form(columns):
    assert export_row(**columns)["tools"] == [TOOL]


def test_identifiers_and_invalid_arguments_are_kept():
    call = {"id": "c1", "type": "function", "function": {"name": "get_tide", "arguments": '{"day": '}}
    prompt = [USER, CALL_TURN | {"tool_calls": [call]}, RESULT | {"tool_call_id": "c1", "name": "get_tide"}]
    assert export_row(prompt=prompt)["prompt"] == prompt


def test_consecutive_call_turns_form_one_message():
    turns = [{"role": "tool_call", "content": json.dumps(FUNCTION)}] * 2
    row = export_row(chosen=[{"role": "assistant", "content": "Checking."}, *turns])
    assert row["response_a"] == [{"role": "assistant", "content": "Checking.", "tool_calls": [CALL, CALL]}]


def test_calls_that_both_completions_start_with_follow_the_prompt():
    chosen, rejected = ([CALL_TURN, RESULT, {"role": "assistant", "content": text}] for text in ("At 14.", "No."))
    assert export_row(prompt="High tide?", chosen=chosen, rejected=rejected)["prompt"] == [USER, CALL_TURN, RESULT]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Why"},
        {"thinking": "Why"},
        {"content": [{"type": "thinking", "thinking": "Why"}, {"type": "text", "text": "No."}]},
    ],
)
def test_reasoning_distinguishes_completions(fields):
    message = {"role": "assistant", "content": "No."}
    assert export_row(chosen=message | fields)["response_a"] == [message | {"reasoning_content": "Why"}]


def test_text_of_a_record_contains_its_tools_and_calls():
    row = {"prompt": [USER, CALL_TURN, RESULT], "chosen": CALL_TURN, "rejected": "No.", "tools": [TOOL]}
    [pair] = pickle.loads(pickle.dumps(read_comparisons([row])))
    assert pair.response_a == f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"
    assert pair.response_a.message == CALL_TURN
    assert pair.response_a in as_text(pair.prompt)
    assert json.dumps(TOOL) in as_text(pair.prompt)
    assert len(read_prompts([row, row, row | {"tools": []}])) == 2


def test_arrow_padding_is_not_read_as_arguments():
    calls = [{"type": "function", "function": {"name": "get_tide", "arguments": {key: 1}}} for key in ("day", "hour")]
    turns = [CALL_TURN | {"content": None, "tool_calls": [call]} for call in calls]
    dataset = Dataset.from_list([{"prompt": "p", "chosen": turn, "rejected": "No."} for turn in turns])
    assert [pair.response_a.message["tool_calls"][0] for pair in read_comparisons(dataset)] == calls


def test_input_version_1_ignores_tools_and_reasoning():
    row = {"prompt": "p", "chosen": CALL_TURN | {"reasoning_content": "Why"}, "rejected": "No.", "tools": [TOOL]}
    with use_input_version(1):
        assert read_comparisons([row]) == [("p", "", "No.", 1.0)]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"tools": "search, python"}, "set dataset_columns tools="),
        ({"chosen": CALL_TURN | {"tool_calls": [{"arguments": {}}]}}, "must be an object with a name"),
        ({"tools": [{"name": "\ud83d"}]}, "lone surrogate"),
    ],
)
def test_invalid_tool_is_rejected(columns, cause):
    with pytest.raises(InputError, match=cause):
        read_comparisons([{"prompt": "p", "chosen": "a", "rejected": "b"} | columns])
