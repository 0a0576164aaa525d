"""Several datasets with their own options and weights."""

import json
from collections import Counter
from pathlib import Path

import pytest

from mchf_llm import DataSet, InputError
from mchf_llm.cli.main import main
from mchf_llm.data.reading import read_comparisons, read_pairs_if_any, read_prompts

PAIRS = [{"prompt": f"p{index}", "chosen": "a", "rejected": text} for index in range(400) for text in "bc"]
OTHER = DataSet([{"question": "q", "chosen": "a", "rejected": "b"}], columns={"prompt": "question"}, weight=3)


def test_weight_repeats_or_selects_the_same_prompts_for_every_reader():
    mixture = [DataSet(PAIRS, weight=0.25), OTHER]
    prompts, pairs = read_prompts(mixture), read_comparisons(mixture)
    assert read_pairs_if_any(mixture) == (prompts, pairs)
    assert prompts[-3:] == ["q"] * 3
    assert 70 < len(prompts[:-3]) < 130
    assert Counter(pair.prompt for pair in pairs) == dict.fromkeys(prompts, 2) | {"q": 3}


def test_mixture_with_unlabelled_prompts_has_no_pairs(caplog):
    assert read_pairs_if_any([OTHER, ["r"]]) == (["q", "q", "q", "r"], [])
    assert "has no labelled pairs" in caplog.text


@pytest.mark.parametrize("weight", [0, -1, float("nan"), 1e9, "2", 1e-9])
def test_invalid_weight_is_rejected(weight):
    with pytest.raises(InputError, match="the weight of the dataset is"):
        read_prompts(DataSet(["a"], weight=weight))


def test_yaml_file_defines_a_mixture_with_relative_paths(capsys):
    Path("data").mkdir()
    Path("data/a.csv").write_text("prompt,chosen,rejected\np,a,b\nq,a,b")
    Path("data/b.csv").write_text("question,response_a,response_b,label,source\nr,x,y,0,web")
    Path("data/mix.yaml").write_text(
        "datasets:\n- {path: a.csv, split: 'train[:1]'}\n"
        "- {path: b.csv, weight: 2, columns: {prompt: question}, winners: {a: 1, b: 0}}"
    )
    assert main(["data", "data/mix.yaml", "--json", "--output=out.jsonl"]) == 0
    datasets = json.loads(capsys.readouterr().out)["datasets"]
    assert [(dataset["records"], dataset["unused_columns"]) for dataset in datasets] == [(1, []), (2, ["source"])]
    assert [pair.p_a for pair in read_comparisons("out.jsonl")] == [1, 0, 0]
    assert main(["data", "data/mix.yaml"]) == 0
    assert "b.csv: 2 records, with weight 2." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("dataset_name: a.csv", "only the key `datasets`"),
        ("datasets: [a.csv]", "dataset 1: 'a.csv' must be a mapping"),
        ("datasets: [{path: a.csv, wieght: 2}]", "unknown key 'wieght'"),
        ("datasets: [{path: a.csv, weight: high}]", "weight is 'high'"),
        ("datasets: [{path: a.csv, columns: [prompt]}]", "must be a mapping to single values"),
        ("datasets: [{path: out.jsonl}]", "not an earlier export"),
    ],
)
def test_invalid_mixture_file_is_rejected(capsys, content, cause):
    Path("mix.yaml").write_text(content)
    Path("out.jsonl").touch()
    assert main(["data", "mix.yaml", "--output=out.jsonl"]) == 2
    assert cause in capsys.readouterr().err
