"""Lists of paths and sliced splits."""

import json
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

from mchf_llm import DataSet, InputError
from mchf_llm.data.reading import read_prompts

PROMPTS = [f"{index:03}" for index in range(10)]
ROWS = [{"prompt": prompt} for prompt in PROMPTS]


@pytest.fixture(autouse=True)
def data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("first.jsonl").write_text("\n".join(map(json.dumps, ROWS[:6])))
    Path("second part.csv").write_text("\n".join(["prompt", *PROMPTS[6:]]))
    Path("tests").mkdir()


@pytest.mark.parametrize("path_type", [str, Path])
@pytest.mark.parametrize("container", [list, tuple, set, iter])
def test_list_of_paths_is_concatenated(container, path_type):
    assert read_prompts(container(map(path_type, ["first.jsonl", "second part.csv"]))) == PROMPTS


def test_options_apply_to_every_listed_path():
    DatasetDict(other=Dataset.from_list([{"question": "a"}])).save_to_disk("saved")
    Path("questions.csv").write_text("question\nb")
    source = DataSet(["./saved", "questions.csv"], "other", columns={"prompt": "question"})
    assert read_prompts(source) == ["a", "b"]


@pytest.mark.parametrize(
    ("elements", "cause"),
    [
        (["first.jsonl", "missing.jsonl"], "cannot read the dataset missing.jsonl"),
        (["missing.jsonl"], "cannot read the dataset missing.jsonl"),
        (["first.jsonl", "Name a prime."], "row 1: 'first.jsonl' is a path, but other elements are not"),
        (["Name a prime.", Path("first.jsonl")], "row 2: 'first.jsonl' is a path, but other elements are not"),
        ([], "has no rows"),
    ],
)
def test_missing_or_mixed_paths_are_rejected(elements, cause):
    with pytest.raises(InputError, match=cause):
        read_prompts(elements)


@pytest.mark.parametrize(
    "prompts", [["Explain package.json"], ["package.json", "Hi"], ["tests"], ["yes/no", "/", "~x/y", "a/" + "b" * 999]]
)
def test_prompts_that_resemble_paths_stay_prompts(prompts):
    assert read_prompts(prompts) == prompts


def test_row_with_a_path_as_its_prompt_is_literal():
    assert read_prompts([{"prompt": "first.jsonl"}]) == ["first.jsonl"]


def test_slices_apply_to_every_source_type():
    dataset = Dataset.from_list(ROWS)
    dataset.to_json("all.jsonl")
    dataset.to_parquet("all.parquet")
    dataset.save_to_disk("saved")
    DatasetDict(train=dataset).save_to_disk("saved_splits")
    dataset.to_csv("tests/train.csv")
    paths = ["all.jsonl", "all.parquet", "saved", "saved_splits", "tests", ["first.jsonl", "second part.csv"]]
    for data in [*paths, ROWS, dataset, DatasetDict(train=dataset)]:
        assert read_prompts(DataSet(data, "train[:80%]")) == PROMPTS[:8]
        assert read_prompts(DataSet(data, "train[80%:]")) == PROMPTS[8:]
        assert read_prompts(DataSet(data, "train[:1] + train[-2:]")) == [PROMPTS[0], *PROMPTS[-2:]]


@pytest.mark.parametrize("split", ["train[a:b]", "train[:200%]", "train[5:2]", "train[99:]"])
def test_invalid_or_empty_slice_is_rejected(split):
    with pytest.raises(InputError, match=r"first\.jsonl"):
        read_prompts(DataSet("first.jsonl", split))
