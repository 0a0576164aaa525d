"""Invalid judge sources and options, truncation, and the cache of a local judge."""

import pytest
import torch

from mchf_llm import InputError, PairwiseJudge, load_preference_model
from tests.preference import judge_factories
from tests.tiny import build_language_model


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{model}", "is a LlamaForCausalLM, and not a preference model; .* write llm:"),
        ("llm:{model}", "no token for the label 'A'"),
        ("{model}/missing", "cannot load the preference model"),
        ("missing.yaml", "cannot read the judge's file"),
        ({"judge": "llm:{model}", "template": "{{response_a}}?"}, "template lacks the required field {response_b}"),
        ({"judge": "llm:{model}", "templat": ""}, "'templat' is not an option .* template, max_length"),
        ({"judge": "llm:{model}", "max_length": "long"}, "max_length has type str"),
        ({"judge": "llm:{model}", "max_length": 0}, "above 0"),
        ({"judges": []}, "contain either `judge`"),
        ({"panel": []}, "one or more judges"),
        ({"panel": [{"judge": "x", "weight": -1}]}, "weight above 0"),
        ({"panel": ["x"], "combine": "max"}, "mean or majority"),
    ],
)
def test_invalid_source_raises_a_specific_error(enumerable_model, source, message):
    def format_value(value):
        return value.format(model=enumerable_model) if isinstance(value, str) else value

    with pytest.raises(InputError, match=message):
        load_preference_model(
            {k: format_value(v) for k, v in source.items()} if isinstance(source, dict) else format_value(source)
        )


def test_multi_label_classifier_requires_label(tmp_path):
    judge_factories.build_encoder_reward_model(tmp_path, None, labels=("toxic", "kind"))
    with pytest.raises(InputError, match=r"2 labels \(toxic, kind\)"):
        load_preference_model(tmp_path)


@pytest.mark.parametrize(
    "build",
    [
        judge_factories.build_chat_reward_model,
        judge_factories.build_encoder_reward_model,
        judge_factories.build_gpm,
        judge_factories.build_pairrm,
    ],
)
def test_long_prompt_is_left_truncated_and_completions_are_kept(tmp_path, build, caplog):
    judge = load_preference_model(build(tmp_path, None)[0], max_length=60)
    utilities = [judge.utilities(start + "x" * 200, ["yes", "no"]) for start in ("", "abc")]
    assert torch.equal(*utilities)
    assert utilities[0].any()
    assert caplog.text.count("it truncated") == 1


def test_changed_weights_invalidate_the_cache(tmp_path):
    source, _ = judge_factories.build_language_model_judge(tmp_path, None)
    first = load_preference_model(source).utilities("Hi", ["a", "b"])
    reloaded = load_preference_model(source)
    reloaded.read = None
    assert torch.equal(reloaded.utilities("Hi", ["a", "b"]), first)
    build_language_model(vocabulary=len(reloaded.tokenizer), seed=1).save_pretrained(tmp_path)
    assert not torch.equal(load_preference_model(source).utilities("Hi", ["a", "b"]), first)


def test_nan_judgment_raises():
    class NaNJudge(PairwiseJudge):
        def read(self, questions):
            yield dict.fromkeys(range(len(questions)), float("nan"))

    with pytest.raises(InputError, match="log-odds nan"):
        NaNJudge().pair_utilities(["Hi"], [[("a", "b")]])


@pytest.mark.parametrize("build", [judge_factories.build_pairrm, judge_factories.build_language_model_judge])
def test_cached_rerun_repeats_the_truncation_warning(tmp_path, caplog, build):
    source, _ = build(tmp_path, None)
    for prompt, expected_count in [("x" * 500, 1), ("x" * 500, 2), ("x", 2), ("x", 2)]:
        load_preference_model(source, max_length=400).utilities(prompt, ["a", "b"])
        assert caplog.text.count("it truncated") == expected_count


def test_cached_rerun_repeats_the_label_probability_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("mchf_llm.preference.judges.language_model.MIN_LABEL_PROBABILITY", 1.0)
    source, _ = judge_factories.build_language_model_judge(tmp_path, None)
    for expected_count in (1, 2):
        load_preference_model(source).utilities("Hi", ["a", "b"])
        assert caplog.text.count("may be unreliable") == expected_count
