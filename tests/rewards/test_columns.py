"""Every type of judge can read its row's other columns, and unread columns have no effect."""

import json
from pathlib import Path

import pytest
import torch

from mchf_llm import (
    InputError,
    MajorityJudge,
    PairwiseJudge,
    Panel,
    SampleConfig,
    attach_columns,
    evaluate_judge,
    get_columns,
    load_preference_model,
    sample,
)
from mchf_llm.data.column_selection import ColumnRequest
from mchf_llm.data.reading import read_prompts
from mchf_llm.preference.judges.template import DEFAULT_TEMPLATE, Template
from mchf_llm.preference.truncation import EncodedText, Truncator
from tests.preference.server import start_judge_server
from tests.tiny import build_letter_tokenizer

GOLD_REQUEST = ColumnRequest(frozenset({"gold"}))


def prefer_gold(prompt, completions, gold, scale=1.0):
    rewards = torch.tensor([scale * (completion == gold) for completion in completions])
    return rewards - rewards[:, None]


class GoldJudge(PairwiseJudge):
    column_names = ("gold",)

    def read(self, questions):
        yield {index: float(first == get_columns(prompt)["gold"]) for index, (prompt, first, _) in enumerate(questions)}


JUDGES = {
    "function": lambda: load_preference_model(prefer_gold),
    "subclass": GoldJudge,
    "panel": lambda: Panel([GoldJudge(), load_preference_model(prefer_gold)]),
    "raters": lambda: MajorityJudge([lambda prompt, completion, gold: completion == gold]),
}


@pytest.mark.parametrize("name", JUDGES)
def test_judge_distinguishes_equal_prompts_by_their_columns(name):
    rows = [{"prompt": "Hi", "chosen": a, "rejected": b, "gold": a, "scale": -1} for a, b in ("xy", "yx")]
    assert evaluate_judge(JUDGES[name](), rows)["eval_accuracy"] == 1


def test_chain_sampling_passes_the_columns(enumerable_model):
    def prefer_strongly(prompt, completions, gold):
        return prefer_gold(prompt, [completion[:1] for completion in completions], gold, scale=20.0)

    rows = [{"prompt": "ab", "gold": gold} for gold in "abc"]
    chains = sample(enumerable_model, prefer_strongly, rows, SampleConfig(max_completion_length=3))
    assert [chain.text[0] for chain in chains] == list("abc")


def test_rows_of_a_pair_dataset_are_merged_unless_a_read_column_differs():
    rows = [
        {"prompt": "Hi", "chosen": "a", "rejected": "b", "id": index, "gold": gold} for index, gold in enumerate("xxy")
    ]
    prompts = read_prompts(rows)
    assert list(map(get_columns, ColumnRequest().select_columns(prompts))) == [{}]
    assert list(map(get_columns, GOLD_REQUEST.select_columns(prompts))) == [{"gold": "x"}, {"gold": "y"}]


def test_json_columns_keep_their_types_and_a_missing_value_is_none():
    rows = [{"prompt": "a", "gold": {"values": [1, 2.5, "3", None, True]}}, {"prompt": "b"}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompts = GOLD_REQUEST.select_columns(read_prompts("rows.jsonl"))
    assert [get_columns(prompt)["gold"] for prompt in prompts] == [rows[0]["gold"], None]


def test_missing_column_is_reported_with_the_available_ones():
    with pytest.raises(InputError, match="reads the column 'gold', but the dataset has only 'answer'"):
        GOLD_REQUEST.select_columns(read_prompts([{"prompt": "a", "answer": "b"}]))


def test_wrapper_with_variadic_arguments_receives_no_columns():
    assert "gold" not in load_preference_model(lambda *args, **kwargs: None).column_request
    assert "gold" in load_preference_model(lambda prompt, completions, **columns: None).column_request


def test_template_substitutes_columns_once_and_reports_other_names(caplog):
    template = Template(r"{gold} {hints} {empty} \boxed{A} {rubrik} {response_a} {response_b}")
    prompt = attach_columns("Hi", {"gold": "{response_a}", "hints": ["é"], "empty": None, "response_b": "column"})
    assert template.fill_fields(prompt, "{gold}", "b") == r'{response_a} ["é"]  \boxed{A} {rubrik} {gold} b'
    assert [record.args for record in caplog.records] == [("rubrik",)]


@pytest.mark.parametrize("prompt", ["a" * 30, [{"role": "user", "content": "a" * 30, "name": "b"}]])
def test_truncated_prompt_keeps_its_columns(prompt):
    def encode_prompt(prompt, completion):
        assert get_columns(prompt) == {"gold": "b"}
        return EncodedText([0] * len(completion + (prompt if isinstance(prompt, str) else prompt[0]["content"])))

    truncator = Truncator(build_letter_tokenizer(), 10)
    assert truncator.encode_truncated(encode_prompt, attach_columns(prompt, {"gold": "b"}), "c" * 30).is_truncated


def test_cache_key_has_only_the_columns_that_the_template_reads():
    with start_judge_server() as server:
        judge = load_preference_model(server.url, template="Rubric: {rubric}\n" + DEFAULT_TEMPLATE)
        for index, rubric in enumerate(["short", "short", "long"]):
            judge.utilities(attach_columns("Hi", {"rubric": rubric, "id": index}), ["a", "bb"])
    first_lines = [request["messages"][0]["content"].partition("\n")[0] for request in server.requests]
    assert first_lines == ["Rubric: short"] * 2 + ["Rubric: long"] * 2
