"""Small files in the shapes of public datasets. Their text was written for this project and is model-labelled."""

import json
from pathlib import Path

import pytest

from mchf_llm import solve_file
from mchf_llm.cli.main import main

CASES = Path(__file__).parent / "cases"
EXPECTED = json.loads((CASES / "datasets" / "expected.json").read_text())


def load_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def build_expected_rows(name, chosen="chosen", rejected="rejected"):
    """Return the rows of a file whose messages are already in the exported form."""

    def convert_completion(value):
        [message] = value if isinstance(value, list) else [value]
        return [message] if len(message) > 2 else message["content"]

    return [
        {
            "prompt": [message | {"content": message["content"] or ""} for message in row["messages"]],
            "response_a": convert_completion(row[chosen]),
            "response_b": convert_completion(row[rejected]),
            "p_a": 1.0,
        }
        | ({"tools": row["tools"]} if row.get("tools") else {})
        for row in load_rows(CASES / "datasets" / name)
    ]


def build_row(prompt, response_a, response_b):
    return {
        "prompt": [{"role": "user", "content": prompt}],
        "response_a": response_a,
        "response_b": response_b,
        "p_a": 1,
    }


def build_tide_row(harbour, time):
    [context, *_] = build_expected_rows("tool_call_context.jsonl")
    call = {"type": "function", "function": {"name": "get_tide", "arguments": {"harbour": harbour}}}
    row = build_row(f"High tide at {harbour}?", f"At {time}.", "I cannot tell.")
    row["prompt"] += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": time}]
    return row | {"tools": context["tools"]}


DATASETS = {name: case["comparisons"] for name, case in EXPECTED.items()} | {
    "tool_call_answers.jsonl": build_expected_rows("tool_call_answers.jsonl", "chosen_response", "rejected_response"),
    "tool_call_context.jsonl": build_expected_rows("tool_call_context.jsonl"),
    "reasoning_content.jsonl": build_expected_rows("reasoning_content.jsonl"),
    "sharegpt_tool_roles.jsonl": [
        build_row("How many legs has a beetle?", "Six.", "Eight."),
        build_tide_row("Eastwick", "14:05"),
        build_tide_row("Saltmere", "09:15"),
    ],
    "quoted_indentation.csv": [build_row("Indent it", "    return 1", "return 1"), build_row("Other", "a", "b")],
}
MAPPINGS = {name: case["dataset_columns"] for name, case in EXPECTED.items() if case["dataset_columns"]} | {
    "tool_call_answers.jsonl": ["chosen=chosen_response", "rejected=rejected_response"],
    # Mapping `winner` to one column selects that annotator alone.
    "annotator_columns.json": [
        "response_a=response1",
        "response_b=response2",
        "winner=annotator1,annotator2,annotator3",
    ],
}


# The names `text` and `score` do not identify a layout.
UNMAPPED = [(name, []) for name in DATASETS if name != "heading_transcripts.json"]


@pytest.mark.parametrize(("name", "mapping"), [*UNMAPPED, *MAPPINGS.items()], ids=str)
def test_dataset_exports_the_expected_rows(name, mapping):
    flags = ["--dataset_columns", *mapping] if mapping else []
    assert main(["data", str(CASES / "datasets" / name), "--output=out.jsonl", *flags]) == 0
    assert load_rows(Path("out.jsonl")) == DATASETS[name]


@pytest.mark.parametrize(
    ("name", "standard_form"),
    [
        (
            "solve/votes_left_right.csv",
            "model_a,model_b,winner\nalder,birch,a\nalder,birch,tie\ncedar,birch,b\nalder,cedar,a",
        ),
        (
            "datasets/arena_one_hot.csv",
            "model_a,model_b,winner\nalder,birch,a\nbirch,cedar,b\ncedar,alder,tie\nalder,cedar,a",
        ),
        ("solve/title_row.csv", ",a,b\na,0.5,0.6\nb,0.4,0.5"),
        ("solve/percentages_with_ties.csv", ",a,b,c\na,,0.6,0.375\nb,0.4,,0.675\nc,0.625,0.325,"),
    ],
    ids=lambda value: value.partition("\n")[0],
)
def test_solve_gives_the_result_of_the_standard_form(name, standard_form):
    Path("standard.csv").write_text(standard_form)
    actual, expected = (solve_file(path, resamples=0) for path in (CASES / name, "standard.csv"))
    assert (actual["input"], actual["names"]) == (expected["input"], expected["names"])
    assert actual["mchf"] == pytest.approx(expected["mchf"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("upper_triangle.csv", "may be a missing value"), ("mixed_case_names.csv", "'Alpha' and 'alpha'")],
)
def test_solve_names_the_ambiguity(capsys, name, cause):
    assert main(["solve", str(CASES / "solve" / name)]) == 2
    assert cause in capsys.readouterr().err
