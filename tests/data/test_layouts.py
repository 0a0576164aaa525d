"""System prompts, multi-turn conversations, ties, column mappings and dropped rows."""

import csv
import json
from pathlib import Path

import pytest

from mchf_llm import DataSet, InputError
from mchf_llm.cli.main import main
from mchf_llm.data.reading import read_comparisons, read_prompts
from mchf_llm.data.records import Comparison, append_completion
from mchf_llm.utils.input_version import use_input_version
from tests.tiny import build_letter_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [{"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Hello"), ("user", "Sky?")]]
BLUE, GREEN = "The sky is blue.", "The sky is green."
TRANSCRIPT_PREFIX = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant:"
SHAREGPT_TURNS = [
    {"from": name, "value": turn["content"]} for name, turn in zip(["human", "gpt", "human"], TURNS, strict=True)
]
PARTS = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]
CONVERSATIONS = {
    "chosen": append_completion([SYSTEM, *TURNS], BLUE),
    "rejected": append_completion([SYSTEM, *TURNS], GREEN),
}
HEADINGS = "## System:\nBe brief.\n## Human:\nHi\n\n## Assistant:\nHello\n\n## Human:\nSky?\n\n## Assistant:\n"
INLINE_HEADINGS = "### System: Be brief.### User: Hi### Assistant: Hello### User: Sky?### Assistant: "
BOLD_LABELS = "**System:** Be brief.\n**User:** Hi\n**Assistant:** Hello\n**User:** Sky?\n**Assistant:** "
ROWS = {
    "complete conversations": CONVERSATIONS,
    "with the last question as prompt": {**CONVERSATIONS, "prompt": "Sky?"},
    "with the last turn as prompt": {**CONVERSATIONS, "prompt": TURNS[-1:]},
    "arena": {
        "conversation_a": CONVERSATIONS["chosen"],
        "conversation_b": CONVERSATIONS["rejected"],
        "winner": "Model A",
    },
    "by name": {
        "response_a": CONVERSATIONS["chosen"],
        "response_b": CONVERSATIONS["rejected"],
        "model_a": "B",
        "winner": "B",
    },
    "transcripts": {
        "system": "Be brief.",
        "chosen": f"{TRANSCRIPT_PREFIX} {BLUE}",
        "rejected": f"{TRANSCRIPT_PREFIX} {GREEN}",
    },
    "a transcript as prompt": {"system": "Be brief.", "prompt": TRANSCRIPT_PREFIX, "chosen": BLUE, "rejected": GREEN},
    "sharegpt": {"system": "Be brief.", "conversations": SHAREGPT_TURNS, "chosen": BLUE, "rejected": GREEN},
    "parts": {"system_prompt": "Be brief.", "prompt": PARTS, "responses": [BLUE, GREEN], "scores": [10, 9]},
    "parts as a cell": {"prompt": [SYSTEM, *TURNS], "chosen": [{"type": "text", "text": BLUE}], "rejected": GREEN},
    "alpaca": {
        "system": "Be brief.",
        "history": [["Hi", "Hello"]],
        "instruction": "Sky?",
        "input": None,
        "output": BLUE,
        "rejected_response": GREEN,
    },
    "history that the completions repeat": {**CONVERSATIONS, "history": TURNS[:2]},
    "openai": {
        "input": {"messages": [SYSTEM, *TURNS]},
        "preferred_output": CONVERSATIONS["chosen"][-1:],
        "non_preferred_output": CONVERSATIONS["rejected"][-1],
    },
    "rejected_response": {"messages": CONVERSATIONS["chosen"], "rejected_response": GREEN},
    "rejected_messages": {"messages": CONVERSATIONS["chosen"], "rejected_messages": CONVERSATIONS["rejected"]},
    "turn lists": {
        "system": "Be brief.",
        "prompt": ["Hi", "Sky?"],
        "response_a": ["Hello", BLUE],
        "response_b": ["Hello", GREEN],
        "winner": "a",
    },
    "headings": {"responses": [HEADINGS + BLUE, HEADINGS + GREEN], "scores": [1, 0]},
    "inline headings": {"prompt": "Sky?", "chosen": INLINE_HEADINGS + BLUE, "rejected": INLINE_HEADINGS + GREEN},
    "bold labels": {"chosen": BOLD_LABELS + BLUE, "rejected": BOLD_LABELS + GREEN},
}


@pytest.mark.parametrize("name", ROWS)
def test_prompt_includes_system_and_earlier_turns_but_no_common_completion_prefix(name):
    assert read_comparisons([ROWS[name]]) == [Comparison([SYSTEM, *TURNS], BLUE, GREEN, 1.0)]
    assert read_prompts([ROWS[name]] * 2) == [[SYSTEM, *TURNS]]


@pytest.mark.parametrize("name", ROWS)
def test_json_in_csv_cells_gives_the_same_comparisons(name):
    values = [json.dumps(value) if isinstance(value, list | dict) else value for value in ROWS[name].values()]
    with Path("pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([ROWS[name], values])
    assert read_comparisons("pairs.csv") == [Comparison([SYSTEM, *TURNS], BLUE, GREEN, 1.0)]


@pytest.mark.parametrize("text", ['["a", "b"]', '{"role": "admin"}', "## User\nA row.\n## Assistant\nA column."])
def test_completion_that_resembles_a_conversation_stays_text(text):
    with Path("pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "response_a", "response_b", "winner"], ["Schema?", text, "No.", "a"]])
    assert read_comparisons("pairs.csv") == [Comparison("Schema?", text, "No.", 1.0)]


@pytest.mark.parametrize(
    ("prompt", "response_b", "cause"),
    [
        ('["p"]', "[null]", "'response_b' has no value"),
        ("p", '["y"]', "lists of turns, but 'prompt' is not"),
        ('["p"]', '["y", "z"]', "'prompt' has 1 turns, but 'response_b' has 2"),
    ],
)
def test_incomplete_turn_lists_are_not_read_as_text(prompt, response_b, cause):
    row = {"prompt": prompt, "response_a": '["x"]', "response_b": response_b, "winner_a": 1, "winner_b": 0}
    with pytest.raises(InputError, match=cause):
        read_comparisons([row])


def test_input_joins_an_instruction_or_a_mapped_prompt():
    assert read_prompts([{"instruction": "a", "input": "b"}, {"instruction": "", "input": 0}]) == ["a\nb", "0"]
    assert read_prompts([{"input": "b"}, {"prompt": "a b", "input": "b"}]) == ["b", "a b"]
    assert read_prompts(DataSet([{"prompt": "a", "context": "b"}], columns={"input": "context"})) == ["a\nb"]


def test_inferred_columns_are_ignored_if_mapped_to_nothing_or_under_input_version_1():
    rows = [{"instruction": "a", "input": "b", "history": "long", "image": "ubuntu"}]
    assert read_prompts(DataSet(rows, columns=dict.fromkeys(["input", "history", "images"], ""))) == ["a"]
    with use_input_version(1):
        assert read_prompts(DataSet(rows, columns={"prompt": "instruction"})) == ["a"]
    with pytest.raises(InputError, match="set dataset_columns history="):
        read_prompts(DataSet(rows, columns={"images": ""}))


def test_nested_paths_select_keys_indices_and_every_element():
    row = {"Task": '{"turns": ["p", "q"]}', "outputs": [{"text": "x", "score": 1}, {"text": "y", "score": 2}]}
    columns = {"prompt": "task.turns[-1]", "responses": "outputs.*.text", "scores": "outputs[*].score"}
    assert read_comparisons(DataSet([row], columns=columns)) == [Comparison("q", "x", "y", 0.0)]
    with pytest.raises(InputError, match=r"row 1: .* no 'txt' in the keys 'text', 'score'"):
        read_comparisons(DataSet([row], columns=columns | {"responses": "outputs.*.txt"}))


def test_summary_names_every_unused_column_and_counts_rows_with_images(capsys):
    row = {"task": {"text": "p", "id": 1}, "chosen": "a", "rejected": "b", "messages": TURNS, "winner": "a"}
    Path("pairs.json").write_text(json.dumps([row, row | {"note": "", "image": {"path": "door.png"}}]))
    assert main(["data", "pairs.json", "--dataset_columns", "prompt=task.text"]) == 0
    output = capsys.readouterr().out
    assert "Unused columns: task.id, messages, winner, note." in output
    assert "1: the row has images" in output


def test_sft_conversations_are_read_as_prompts():
    assert read_prompts([{"messages": CONVERSATIONS["chosen"]}]) == [[SYSTEM, *TURNS]]


def test_speaker_label_inside_a_completion_is_preserved():
    [pair] = read_comparisons(
        [{"chosen": f"{TRANSCRIPT_PREFIX} a\n\nAssistant: b", "rejected": f"{TRANSCRIPT_PREFIX} c"}]
    )
    assert pair == Comparison(TURNS, "a\n\nAssistant: b", "c", 1.0)


def test_ties_fractions_and_repeated_votes_are_parsed():
    pair = {"prompt": "p", "response_a": "x", "response_b": "y"}
    winners = ["tie", "tie (bothbad)", "Tie", "both_bad", "draw", "A", "model_b"]
    rows = [{**pair, "winner": winner} for winner in winners] + [{**pair, "p_a": p} for p in ("0,25", "75%", True)]
    assert [pair.p_a for pair in read_comparisons(rows)] == [0.5] * 5 + [1, 0, 0.25, 0.75, 1]


@pytest.mark.parametrize(
    "columns",
    [("score_chosen", "score_rejected"), ("chosen_score", "rejected_score"), ("chosen-rating", "rejected-rating")],
)
def test_equal_scores_of_chosen_and_rejected_are_a_tie(columns):
    scores = [(8.0, 8.0), ("8", "8.0"), (8, 3), (3, 8), (None, None), ("good", "good")]
    rows = [{**VALID_ROW, **dict(zip(columns, pair, strict=True))} for pair in scores]
    assert [pair.p_a for pair in read_comparisons(rows)] == [0.5, 0.5, 1, 1, 1, 1]


def test_scored_list_gives_every_pair():
    pairs = read_comparisons([{"prompt": "p", "responses": ["x", "y", "z"], "scores": ["9", "10", 9]}])
    assert [pair[1:] for pair in pairs] == [("x", "y", 0), ("x", "z", 0.5), ("y", "z", 1)]


def test_mapped_columns_override_standard_names():
    row = {"Question": "q", "prompt": "unused", "left": "x", "right": "y", "chosen": "b", "rejected": "a"}
    columns = {"prompt": "question", "response_a": "left", "response_b": "right", "winner": "chosen"}
    assert read_comparisons(DataSet([row], columns=columns)) == [Comparison("q", "x", "y", 0.0)]
    with pytest.raises(InputError, match="row 1: no column 'query'"):
        read_comparisons(DataSet([row], columns={"prompt": "query"}))
    with pytest.raises(InputError, match="maps 'question'; the columns to map are prompt"):
        read_comparisons(DataSet([row], columns={"question": "prompt"}))


VALID_ROW = {"prompt": "abc", "chosen": "a", "rejected": "bb"}
MIXED_ROWS = [
    VALID_ROW,
    {**VALID_ROW, "chosen": None},
    {**VALID_ROW, "chosen": "bb"},
    {"prompt": "abc", "response_a": "bb", "response_b": "a", "winner": "tie"},
    {"chosen": f"{TRANSCRIPT_PREFIX} a", "rejected": "\n\nHuman: Bye\n\nAssistant: b"},
    {**VALID_ROW, "prompt": "ab", "chosen": ""},
    {**VALID_ROW, "chosen": float("nan")},
]


@pytest.fixture
def mixed_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mixed.jsonl").write_text("\n".join(map(json.dumps, MIXED_ROWS)))
    return "mixed.jsonl"


def test_every_row_is_used_or_counted(mixed_file, capsys, caplog):
    assert len(read_comparisons(mixed_file)) == 3
    assert "Dropped 2 of 7 rows: 'chosen' has no value (first at mixed.jsonl, line 2)" in caplog.text
    assert main(["data", mixed_file, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    keys = "rows", "prompts", "pairs", "ties", "repeated_pairs", "pairs_with_an_empty_answer"
    assert [summary[key] for key in keys] == [7, 2, 3, 1, 1, 1]
    assert [(drop["rows"], drop["first"][-1]) for drop in summary["dropped"]] == [(2, "2"), (1, "3"), (1, "5")]


def test_lengths_and_example_use_the_model_tokenizer(mixed_file, capsys):
    build_letter_tokenizer(chat_template="g{{ messages[0].content }}f").save_pretrained("model")
    assert main(["data", mixed_file, "--model_name_or_path=model"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["prompts", "4", "5", "5", "5", "5"] in lines
    assert ["|", "gabcf"] in lines


def test_export_round_trips_and_overwrites_only_an_export(mixed_file, capsys):
    assert main(["data", mixed_file, "--output=out.jsonl"]) == main(["data", mixed_file, "--output=out.jsonl"]) == 0
    exported = Path("out.jsonl").read_text()
    assert [pair[1:] for pair in read_comparisons("out.jsonl")] == [pair[1:] for pair in read_comparisons(mixed_file)]
    Path("bad.jsonl").write_text(json.dumps(VALID_ROW) + "\n{")
    for source, output in [("out.jsonl", mixed_file), ("out.jsonl", "out.jsonl"), ("bad.jsonl", "out.jsonl")]:
        assert main(["data", source, "--output", output]) == 2
    assert Path("out.jsonl").read_text() == exported
    assert len(read_comparisons(mixed_file)) == 3
    assert sorted(path.name for path in Path().iterdir()) == ["bad.jsonl", mixed_file, "out.jsonl"]


def test_alpaca_rows_without_an_instruction_use_the_input_and_are_reported(caplog):
    cells = [("Pluralize.", "ox"), (" ", "goose"), ("", "knife"), ("", "")]
    rows = [{"instruction": instruction, "input": text} for instruction, text in cells]
    assert read_prompts(rows) == ["Pluralize.\nox", "goose", "knife"]
    assert "2 of 4 rows have an empty instruction" in caplog.text
    assert "(first at the dataset, row 2)" in caplog.text
