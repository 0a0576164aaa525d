"""What judges receive of a completion with reasoning, and the handling of unfinished reasoning."""

from pathlib import Path

import pytest

from mchf_llm import (
    InputError,
    MajorityJudge,
    MCHFConfig,
    MCHFTrainer,
    PairwiseJudge,
    PreferenceConfig,
    PreferenceTrainer,
    load_preference_model,
)
from mchf_llm.data.chat import encode_prompts
from mchf_llm.policy.decoding import GroupDecoder
from mchf_llm.runs.pool import read_column
from mchf_llm.utils.input_version import use_input_version
from tests.api.test_tool_use import save_chat_model
from tests.data.test_chat import build_chat_tokenizer

COMPLETIONS = ["<think>Long.</think>a", "<think>Unfinished", "bb"]


class RecordingJudge(PairwiseJudge):
    def __init__(self):
        self.texts = set()

    def read(self, questions):
        self.texts.update(question.first for question in questions)
        yield dict.fromkeys(range(len(questions)), 0.0)


def build_recording_function(texts):
    def record_texts(prompt, completions):
        texts.update(completions)
        return [[0.0] * len(completions)] * len(completions)

    return record_texts


def test_judge_receives_the_final_answer_and_ties_equal_answers():
    judge = RecordingJudge()
    judge.pair_utilities(["p"], [[(COMPLETIONS[0], "a"), (COMPLETIONS[1], "bb")]])
    assert judge.texts == {"", "bb"}
    log_odds = MajorityJudge([lambda prompt, text: len(text)]).utilities("p", COMPLETIONS)
    assert log_odds[0].sign().tolist() == [0, -1, 1]


def test_only_the_judges_that_ask_receive_the_reasoning():
    asking, other = RecordingJudge(), RecordingJudge()
    load_preference_model({"panel": [{"judge": asking, "include_reasoning": True}, other]}).utilities("p", COMPLETIONS)
    assert asking.texts == set(COMPLETIONS)
    assert other.texts == {"a", "", "bb"}
    assert not asking.include_reasoning
    load_preference_model({"panel": [other], "include_reasoning": True}).utilities("p", COMPLETIONS)
    assert other.texts >= set(COMPLETIONS)
    with pytest.raises(InputError, match="include_reasoning is 'no'"):
        load_preference_model(other, include_reasoning="no")


@pytest.mark.parametrize(
    ("template_name", "sampled", "expected"),
    [
        ("qwen3", "<think>Hm.</think>4", ("<think>Hm.</think>4", True)),
        ("qwen3", "<think>Hm.", ("<think>Hm.", False)),
        ("qwen3_5_think", "Hm.</think>4", ("<think>\nHm.</think>4", True)),
        ("qwen3_5_think", "Hm.", ("<think>\nHm.", False)),
        ("qwen3_5_nothink", "4", ("4", True)),
    ],
)
def test_stop_token_inside_reasoning_does_not_finish_a_completion(template_name, sampled, expected):
    tokenizer = build_chat_tokenizer(template_name)
    [prompt_ids], completion_ids = encode_prompts(tokenizer, ["2+2"]), tokenizer.encode(f"{sampled}</s>")
    decoder = GroupDecoder(tokenizer, {tokenizer.eos_token_id}, 256)
    [text], [is_finished] = decoder.decode_group("2+2", prompt_ids, [completion_ids])
    assert (text, is_finished) == expected


def test_run_with_mostly_unfinished_reasoning_says_what_to_change(caplog):
    texts, args = set(), MCHFConfig("run", num_markov_steps=1, max_completion_length=2, disable_tqdm=True)
    [metrics] = MCHFTrainer(
        save_chat_model("model", "qwen3_5_think"), build_recording_function(texts), args, ["a"]
    ).train()
    assert texts == {""}
    assert metrics["unfinished_reasoning"] == 1
    assert "8 of the first 8 completions end inside their reasoning" in caplog.text
    assert "Raise max_completion_length=2, or turn reasoning off" in Path("run/report.html").read_text()


def test_version_1_run_resumes_with_a_judge_that_receives_the_reasoning(enumerable_model, monkeypatch):
    def train_steps(step_count):
        args = MCHFConfig("run", num_markov_steps=step_count, max_completion_length=2, disable_tqdm=True)
        MCHFTrainer(enumerable_model, build_recording_function(texts), args, ["a"]).train()

    texts = set()
    monkeypatch.setattr(GroupDecoder, "decode_ids", lambda decoder, ids: f"<think>{ids}</think>")
    with use_input_version(1):
        train_steps(1)
    texts.clear()
    train_steps(2)
    assert texts >= set(read_column(Path("run/step-2"), "completions")[0])


def test_preference_model_is_trained_on_the_texts_that_it_later_receives(enumerable_model, caplog):
    def build_trainer(pairs, **options):
        args = PreferenceConfig("judge", validation_fraction=0, disable_tqdm=True, **options)
        return PreferenceTrainer(enumerable_model, args, pairs)

    chosen = {"role": "assistant", "content": "a", "reasoning_content": "c"}
    pairs = [{"prompt": "a", "chosen": chosen, "rejected": rejected} for rejected in ("a", "<think>c</think>b")]
    assert build_trainer(pairs).train_pairs == [("a", "a", "b", 1)]
    assert "1 of 2 pairs differ only in their reasoning" in caplog.text
    with pytest.raises(InputError, match="set include_reasoning"):
        build_trainer(pairs[:1])
    trainer = build_trainer(pairs, include_reasoning=True)
    assert [pair.response_a.message for pair in trainer.train_pairs] == [chosen] * 2
    trainer.train()
    assert load_preference_model("judge").utilities("a", [COMPLETIONS[0], "a"])[0, 1] != 0
