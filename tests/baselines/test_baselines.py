"""The baselines use the same distribution, run directory and metrics as the other methods."""

import json
import signal
import threading

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from mchf_llm import DPOTrainer, InputError, MCHFTrainer, PairwiseJudge, RLOOTrainer
from mchf_llm.errors import DivergenceError
from mchf_llm.preference.judges.function import FunctionJudge
from tests.commands import assert_same_run
from tests.exact import TEXTS, compute_distribution, compute_step_distribution
from tests.judges import bradley_terry
from tests.tiny import build_language_model, build_letter_tokenizer

PAIRS = [{"prompt": prompt, "chosen": "ab", "rejected": "cccc"} for prompt in TEXTS[1:31]]


def read_pool(trainer, step):
    return pq.read_table(trainer.run_directory.get_step_path(step) / "pool.parquet").to_pylist()


def list_run_files(trainer):
    return {path.relative_to(trainer.run_directory.path) for path in trainer.run_directory.path.rglob("*")}


def save_with_tokenizer(model, directory):
    model.save_pretrained(directory)
    build_letter_tokenizer("abc").save_pretrained(directory)
    return directory


@pytest.mark.parametrize("trainer_class", [DPOTrainer, RLOOTrainer])
def test_baseline_writes_the_files_and_metrics_of_mchf_without_telemetry(trainer_factory, trainer_class, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **_: pytest.fail("telemetry was sent"))
    mchf = trainer_factory(MCHFTrainer, TEXTS[1:23], name="mchf", temperature=0.7)
    baseline = trainer_factory(trainer_class, TEXTS[1:23], name="baseline", temperature=0.7)
    rule_metrics = {"pool_bias", "step_kl", "initial_fit_distance", "fit_distance", "fit_rounds"}
    assert mchf.train()[-1].keys() - rule_metrics == baseline.train()[-1].keys()
    assert list_run_files(baseline) == list_run_files(mchf)
    assert json.loads(baseline.run_directory.record_path.read_text())["method"] == trainer_class.method
    assert not any("forward" in vars(module) for module in baseline.model.modules())
    assert not any(module.training for module in baseline.model.modules())

    with baseline.policy.as_reference():
        for row in read_pool(baseline, 2):
            log_reference = compute_distribution(baseline.model, row["prompt"][0]["content"], 0.7).log()
            expected = [float(log_reference[TEXTS.index(text)]) for text in row["completions"]]
            assert row["log_reference"] == pytest.approx(expected, abs=1e-4)
            assert row["log_policy"] != pytest.approx(expected, abs=1e-2)


def test_rloo_ignores_dropout_and_checkpoint_sampling_parameters(trainer_factory, tmp_path):
    model = build_language_model(vocabulary=4, attention_dropout=0.5, initializer_range=0.02)
    model.generation_config.update(do_sample=True, min_p=0.99, suppress_tokens=[1], no_repeat_ngram_size=1)
    model_directory = save_with_tokenizer(model, tmp_path / "model")
    trainer = trainer_factory(RLOOTrainer, ["a"], model=model_directory, num_markov_steps=1, num_generations=64)
    trainer.train()
    rows = read_pool(trainer, 1)
    assert len({text for row in rows for text in row["completions"]}) > 30
    assert all(row["log_policy"] == pytest.approx(row["log_reference"], abs=1e-6) for row in rows)


def test_rloo_scores_padded_prompts_correctly_with_absolute_positions(trainer_factory, tmp_path):
    model_directory = save_with_tokenizer(build_language_model("gpt2", vocabulary=4), tmp_path / "model")
    trainer = trainer_factory(RLOOTrainer, ["a", "abcabc"], model=model_directory, num_markov_steps=1)
    trainer.train()
    for row in read_pool(trainer, 1):
        with trainer.policy.as_reference():
            [expected] = trainer.policy.score_completions([row["prompt_ids"]], [row["completion_ids"]]).tolist()
        assert row["log_reference"] == pytest.approx(expected, abs=1e-4)


def test_rloo_sends_a_pairwise_judge_only_the_pairs_of_its_reward(trainer_factory):
    class CountingJudge(PairwiseJudge):
        question_count = 0

        def read(self, questions):
            self.question_count += len(questions)
            yield {
                index: bradley_terry(question.prompt, [question.second, question.first])[0, 1]
                for index, question in enumerate(questions)
            }

    judge, options = CountingJudge(), {"dataset": TEXTS[1:5], "num_markov_steps": 1}
    [pairwise_metrics] = trainer_factory(RLOOTrainer, judge=judge, name="pairwise", **options).train()
    [matrix_metrics] = trainer_factory(RLOOTrainer, judge=bradley_terry, name="matrix", **options).train()
    assert judge.question_count == 2 * pairwise_metrics["judge_calls"] <= 2 * 4 * 8 * 8
    assert pairwise_metrics["kl"] == pytest.approx(matrix_metrics["kl"], abs=1e-4)
    assert pairwise_metrics["seminorm"] is None


class RewardJudge(FunctionJudge):
    is_reward = True


@pytest.mark.parametrize(("judge", "expected"), [(bradley_terry, [6 * 8, 0]), (RewardJudge(bradley_terry), [0, 0])])
def test_rloo_samples_reference_completions_once_and_none_for_a_reward_model(trainer_factory, judge, expected):
    history = trainer_factory(RLOOTrainer, judge=judge).train()
    assert [row["opponents"] for row in history] == expected
    # Six prompts are padded to two batches of four.
    assert [row["completions"] for row in history] == [8 * 8] * 2


@pytest.mark.parametrize("trainer_class", [DPOTrainer, RLOOTrainer])
def test_activation_checkpointing_preserves_the_adapter_and_bfloat16_trains(trainer_factory, trainer_class):
    adapters = {}
    variants = {"default": {}, "checkpointed": {"activation_checkpointing": True}, "bf16": {"bf16": True}}
    for name, options in variants.items():
        trainer = trainer_factory(trainer_class, name=name, optim="sgd", learning_rate=0.1, **options)
        assert trainer.train()[-1]["kl"] != 0
        adapters[name] = load_file(trainer.run_directory.path / "adapter_model.safetensors")
    torch.testing.assert_close(adapters["checkpointed"], adapters["default"], atol=1e-6, rtol=0)


def test_offline_dpo_needs_no_judge_and_excludes_held_out_prompts(trainer_factory, enumerable_model, caplog):
    trainer = trainer_factory(DPOTrainer, iter(PAIRS), judge=None, num_markov_steps=1)
    [metrics], rows = trainer.train(), read_pool(trainer, 1)
    assert (metrics["pairs"], metrics["completions"], metrics["ess"]) == (27, 0, None)
    assert "win_rate" not in metrics
    assert not {prompt.source for prompt in trainer.evaluator.prompts} & {row["prompt"][0]["content"] for row in rows}
    assert sorted(rows[0]["completion_ids"]) == [[1, 2, 0], [3, 3, 3]]
    assert "Truncated 27 of 54" in caplog.text
    with trainer.policy.as_reference():
        reference = compute_distribution(trainer.model, "a")
    ratio = compute_step_distribution(enumerable_model, trainer.run_directory.path, 1, "a") / reference
    assert ratio[TEXTS.index("ab")] > 1.2 * ratio[TEXTS.index("ccc")]


def test_iterated_dpo_accepts_a_pair_dataset_and_hard_labels_give_a_larger_kl(trainer_factory):
    options = {"dpo_mode": "iterated", "num_markov_steps": 1, "num_train_epochs": 4, "num_eval_generations": 64}
    [soft] = trainer_factory(DPOTrainer, PAIRS, name="soft", dpo_labels="soft", **options).train()
    [hard] = trainer_factory(DPOTrainer, PAIRS, name="hard", dpo_labels="hard", **options).train()
    assert soft["completions"] == 27 * 8
    assert hard["kl"] > 1.5 * soft["kl"]


@pytest.mark.parametrize(
    ("trainer_class", "options", "message"),
    [
        (DPOTrainer, {"judge": None}, "no labelled pairs"),
        (DPOTrainer, {"dpo_mode": "offline"}, "no labelled pairs"),
        (RLOOTrainer, {"judge": None}, "rloo needs a preference_model"),
        (MCHFTrainer, {"judge": None}, "mchf needs a preference_model"),
        (RLOOTrainer, {"stop_kl": 0.01}, "stop_kl is for"),
    ],
)
def test_unsupported_inputs_are_rejected(trainer_factory, trainer_class, options, message):
    with pytest.raises(InputError, match=message):
        trainer_factory(trainer_class, **options).train()


def test_rloo_reports_divergence(trainer_factory):
    with pytest.raises(DivergenceError, match="lower learning_rate"):
        trainer_factory(RLOOTrainer, learning_rate=1e30).train()


@pytest.mark.parametrize("trainer_class", [DPOTrainer, RLOOTrainer])
def test_small_tokens_per_pass_splits_a_batch_and_preserves_the_update(trainer_factory, monkeypatch, trainer_class):
    micro_batches, training_step = [], Trainer.training_step
    monkeypatch.setattr(Trainer, "training_step", lambda *args: micro_batches.append(1) or training_step(*args))
    options = {"optim": "sgd", "learning_rate": 0.1, "num_markov_steps": 1}
    unsplit = trainer_factory(trainer_class, name="unsplit", **options)
    split = trainer_factory(trainer_class, name="split", tokens_per_pass=1, **options)
    unsplit.train()
    assert len(micro_batches) == 2
    split.train()
    assert len(micro_batches) >= 2 + 6
    assert_same_run(split.run_directory.path, unsplit.run_directory.path)


@pytest.mark.parametrize("is_hung", [True, False])
def test_sigterm_interrupts_a_hung_judge_in_rloo_and_waits_for_a_responsive_one(trainer_factory, monkeypatch, is_hung):
    if is_hung:
        monkeypatch.setattr("mchf_llm.baselines.rloo.JUDGE_SIGNAL_TIMEOUT_SECONDS", 0.01)
    returned_prompts = []

    def judge_after_sigterm(prompt, completions):
        signal.raise_signal(signal.SIGTERM)
        threading.Event().wait(5 if is_hung else 0)
        returned_prompts.append(prompt)
        return bradley_terry(prompt, completions)

    trainer = trainer_factory(RLOOTrainer, judge=judge_after_sigterm)
    with pytest.raises(SystemExit) as caught:
        trainer.train()
    assert caught.value.code == 128 + signal.SIGTERM
    assert bool(returned_prompts) != is_hung
    assert any(trainer.run_directory.path.rglob("checkpoint-*")) != is_hung
