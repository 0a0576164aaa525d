"""Exported pairs return exactly from a spreadsheet's CSV file and from each export of Label Studio."""

import csv
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mchf_llm import InputError
from mchf_llm.data.exported_pairs import encode_pair
from mchf_llm.data.label_studio import LABELING_CONFIG
from mchf_llm.data.reading import read_comparisons
from mchf_llm.data.records import as_messages

TEXTS = [
    *("=1+1", "+1", "-1", "@A1", "\t=1", "\r=1", "'quoted", '"quoted"', "007", "1/2", "TRUE", "N/A", "", " ", "\n"),
    *("  indented\n\n", "a\r\nb\rc", "a;=1,=2\n- item\n  - item", 'a;"=1', "\x00\x1b\x85\u2028\ufeff", "e\u0301 😀"),
    *("{U+000A}", "{U+D800}", "[A] text", '[{"role": "assistant", "content": "x"}]', '["a"]'),
    "\n\nHuman: a\n\nAssistant: b",
]
FRAGMENTS = [*',;\n\t "=-{}', "{U+", "0020}", "[A]"]
CONVERSATION = [
    {"role": "system", "content": "Be brief.", "tools": [{"type": "function", "function": {"name": "add"}}]},
    {"role": "user", "content": "Add 2,-3.\n"},
]
PAIRS = [
    *((f"{text}?", text, "other", 1.0) for text in TEXTS),
    ([{"role": "user", "content": TEXTS[-1]}], "a", "b", 1.0),
    (CONVERSATION, "a", "b", 1.0),
]


def save_csv(rows, quoting=csv.QUOTE_MINIMAL, **options):
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with Path("votes.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, columns, quoting=quoting, **options)
        writer.writeheader()
        writer.writerows(rows)
    return "votes.csv"


def build_annotation(choice, user, **fields):
    result = {"from_name": "winner", "to_name": "prompt", "type": "choices", "value": {"choices": [choice]}}
    return {"id": 1, "completed_by": user, "result": [result], "was_cancelled": False, **fields}


@pytest.mark.parametrize(
    "options", [{}, {"delimiter": ";"}, {"delimiter": "\t", "lineterminator": "\n"}, {"quoting": csv.QUOTE_ALL}]
)
def test_texts_return_exactly_from_csv(options):
    actual = read_comparisons(save_csv([encode_pair(*pair[:3]) | {"winner": "A "} for pair in PAIRS], **options))
    assert [pair[1:] for pair in actual] == [pair[1:] for pair in PAIRS]
    # A prompt has been normalized to NFC before a run stores it.
    expected_prompts = [json.loads(json.dumps(pair[0]).replace("e\\u0301", "é")) for pair in PAIRS]
    assert [as_messages(pair.prompt) for pair in actual] == list(map(as_messages, expected_prompts))


@given(st.lists(st.sampled_from(FRAGMENTS) | st.integers(0, 0xD7FF).map(chr)).map("".join))
def test_any_completion_returns_exactly(text):
    assert read_comparisons([encode_pair("p", text, f"{text}.") | {"winner": "b"}]) == [("p", text, f"{text}.", 0)]


@pytest.mark.parametrize("written_delimiter", ",;")
@pytest.mark.parametrize("opened_delimiter", ",;\t")
def test_no_cell_starts_a_formula_with_any_delimiter(written_delimiter, opened_delimiter):
    rows = [encode_pair(*pair[:3]) for pair in PAIRS]
    content = Path(save_csv(rows, csv.QUOTE_ALL, delimiter=written_delimiter)).read_bytes().decode("utf-8-sig")
    cells = [cell for row in csv.reader(io.StringIO(content), delimiter=opened_delimiter) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@", "\t", "\r"))]


def test_rows_without_a_vote_or_with_changed_texts_are_dropped_and_counted(caplog):
    row = encode_pair("p", "naïve", "b")
    edited = row | {"response_a": "[A] na?ve", "winner": "a"}
    rows = [row | {"winner": ""}, row | {"winner": "Tie"}, edited, edited | {"pair_id": ""}]
    assert read_comparisons(save_csv(rows)) == [("p", "naïve", "b", 0.5), ("p", "na?ve", "b", 1)]
    assert "Dropped 1 of 4 rows: 'winner' has no value" in caplog.text
    assert "Dropped 1 of 4 rows: the texts have changed since the export" in caplog.text


def test_columns_may_be_renamed_added_and_deleted():
    row = encode_pair("p", "a", "b")
    renamed = {"Response B": row["response_b"], "Response A": row["response_a"], "Prompt": row["prompt"]}
    votes = read_comparisons(save_csv([renamed | {"rater1": "a", "rater2": "b", "notes": "close"}]))
    assert votes == [("p", "a", "b", 1), ("p", "a", "b", 0)]


def test_label_studio_json_has_one_vote_for_each_submitted_annotation():
    annotations = [
        build_annotation("a", 7),
        build_annotation("tie", {"id": 8, "email": "b@example.org"}),
        build_annotation("b", 9, was_cancelled=True),
        {"completed_by": 9, "result": []},
    ]
    tasks = [
        {"id": 1, "data": encode_pair("p", "c", "d"), "annotations": [], "predictions": [build_annotation("a", None)]},
        {"id": 2, "data": encode_pair(CONVERSATION, "=a\n", "b"), "annotations": annotations},
    ]
    Path("export.json").write_text(json.dumps(tasks))
    votes = read_comparisons("export.json", voter_column="annotator")
    assert votes == [(CONVERSATION, "=a\n", "b", 1), (CONVERSATION, "=a\n", "b", 0.5)]
    assert [vote.voter for vote in votes] == ["7", "8"]
    with pytest.raises(InputError, match="row 1: 'annotations' is"):
        read_comparisons([tasks[0] | {"annotations": [3]}])


def test_label_studio_json_min_and_csv_may_have_tasks_without_annotations():
    rows = [
        encode_pair("p", "c", "d") | {"id": 1, "annotator": None, "annotation_id": None},
        encode_pair("p", "a", "b") | {"id": 2, "winner": "b", "annotator": 7, "annotation_id": 1},
    ]
    Path("export.json").write_text(json.dumps(rows))
    assert read_comparisons("export.json") == read_comparisons(save_csv(rows)) == [("p", "a", "b", 0)]


def test_labeling_config_shows_the_task_fields_and_yields_valid_winners():
    view, row = ElementTree.fromstring(LABELING_CONFIG), encode_pair("p", "a", "b")
    assert [row[tag.get("value").removeprefix("$")] for tag in view.iter("Text")] == ["[Prompt] p", "[A] a", "[B] b"]
    choices = view.find("Choices")
    assert choices.get("toName") in [tag.get("name") for tag in view.iter("Text")]
    votes = read_comparisons([row | {choices.get("name"): choice.get("alias")} for choice in choices])
    assert {tag.get("value"): vote.p_a for tag, vote in zip(choices, votes, strict=True)} == {
        "A": 1,
        "B": 0,
        "Tie": 0.5,
    }
