"""Numeric, one-hot, mapped and repeated winners, for pairs and for votes."""

from pathlib import Path

import pytest

from mchf_llm import DataSet, InputError
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.inputs import DataInputs
from mchf_llm.data.reading import read_comparisons, read_votes


def read_labels(item_columns, label_columns, labels, **options):
    """Return each `p_a`, after checking that models named like the completions give the same votes."""
    rows = [f"p,x,y,{label}" for label in labels.split()]
    Path("pairs.csv").write_text("\n".join([f"prompt,{item_columns},{label_columns}", *rows]))
    Path("votes.csv").write_text(
        "\n".join([f"prompt,{item_columns.replace('response', 'model')},{label_columns}", *rows])
    )
    actual = [pair.p_a for pair in read_comparisons(DataSet("pairs.csv", **options))]
    assert [vote.p_a for vote in read_votes(DataSet("votes.csv", **options))] == actual
    return actual


@pytest.mark.parametrize(
    ("item_columns", "label_columns", "labels", "expected"),
    [
        ("response_0,response_1", "label", "0 1 1.0 0.5", [1, 0, 0, 0.5]),
        ("response1,response2", "preference", "1 2 0 1.5 tie", [1, 0, 0.5, 0.5, 0.5]),
        ("response_2,response_1", "winner", "1 2", [1, 0]),
        ("response_left,response_right", "winner", "Left right", [1, 0]),
        ("response_a,response_b", "winner_a,winner_b,winner_tie", "1,0,0 0,1.0,0 ,,TRUE 0,0,0", [1, 0, 0.5]),
        ("response_a,response_b", "winner_a,winner_b,winner_tie,winner_tie_bothbad", "0,0,0,1", [0.5]),
        ("response_a,response_b", "Rater 1,Rater 2", "a,b ,tie N/A,", [1, 0, 0.5]),
    ],
)
def test_label_conventions_need_no_option(item_columns, label_columns, labels, expected):
    assert read_labels(item_columns, label_columns, labels) == expected


def test_mapped_winners_override_the_numbering():
    winners = {"a": [-2, 0], "b": "1.0", "tie": ["2", "Same here"], "skip": "?"}
    assert read_labels("response1,response2", "label", "0 1 2 -2 same_here ? b", winners=winners) == [
        1,
        0,
        0.5,
        1,
        0.5,
        0,
    ]


def test_mapped_winner_selects_annotators():
    columns = "response_a,response_b", "annotator1,annotator2,expert"
    assert read_labels(*columns, "a,b,tie", columns={"winner": "annotator2"}) == [0]
    assert read_labels(*columns, "a,b,tie", columns={"winner": "expert,annotator1"}) == [0.5, 1]


@pytest.mark.parametrize(
    ("item_columns", "label_columns", "labels", "winners", "cause"),
    [
        ("response_a,response_b", "label", "1", {}, "line 2: 'label' is '1'.* dataset_winners"),
        ("response_1,response_2", "label", "1 0", {}, "include 0 and no 2; set dataset_winners"),
        ("response_0,response_1", "label", "1 2", {}, "line 3: 'label' is '2'.* dataset_winners"),
        ("response_1,response_2", "label", "1 2", {"a": 1}, "line 3: 'label' is '2'"),
        ("response_1,response_2", "label", "1", {"1": "a"}, "dataset_winners maps '1'; write OUTCOME=VALUE"),
        ("response_1,response_2", "label", "1", {"a": 1, "b": "1.0"}, "maps the value '1.0' twice"),
        ("response_a,response_b", "winner_a,winner_b", "1,1", {}, "exactly one of them must be 1"),
        ("response_1,response_2", "response_3,label", "z,1", {}, "no column of completions"),
    ],
)
def test_ambiguous_label_is_rejected(item_columns, label_columns, labels, winners, cause):
    with pytest.raises(InputError, match=cause):
        read_labels(item_columns, label_columns, labels, winners=winners)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"model_1": 2, "model_2": 7, "winner": 2}, "an item's name or a column's number"),
        ({"model_a": "x", "model_b": "y", "p_a": 0.7}, "a vote is a win, a loss or a tie"),
    ],
)
def test_ambiguous_vote_is_rejected(row, cause):
    with pytest.raises(InputError, match=cause):
        read_votes([row])


def test_recipe_maps_winners_and_ignores_a_column():
    Path("recipe.yaml").write_text("dataset_winners:\n  a: -1,-2\n  tie: 0\ndataset_columns: {history: }")
    [inputs] = parse_arguments("train", [DataInputs], ["--config", "recipe.yaml"])
    expected = DataSet("a.csv", columns={"history": ""}, winners={"a": ["-1", "-2"], "tie": ["0"]})
    assert inputs.build_dataset("a.csv", None) == expected
