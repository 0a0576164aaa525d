"""`load_best_model_at_end`, `evaluate`, `state` and the evaluation events of the policy trainers."""

from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, TrainerCallback

from mchf_llm import DPOTrainer, InputError, MCHFConfig, MCHFTrainer, RLOOTrainer, export
from mchf_llm.runs.selection import find_best_step
from tests.commands import assert_same_run, read_files
from tests.exact import PROMPTS, compute_distribution
from tests.training.test_trainer import prefer_b

EVAL_PROMPTS = ["bb", "ca", "acc"]


def penalize_b(prompt, completions):
    return -prefer_b(prompt, completions)


class EvaluationRecorder(TrainerCallback):
    def __init__(self):
        self.events = []

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        self.events.append((state.global_step, metrics))


@pytest.fixture
def trainer_factory(enumerable_model):
    """The evaluation judge opposes the training judge, so every step lowers the win rate."""

    def build_trainer(name="run", trainer_class=MCHFTrainer, eval_dataset=EVAL_PROMPTS, **options):
        options = {"num_markov_steps": 2, "learning_rate": 1e-3, "num_eval_generations": 4, **options}
        args = MCHFConfig(name, beta=0.1, max_completion_length=3, disable_tqdm=True, **options)
        return trainer_class(
            enumerable_model, prefer_b, args, PROMPTS * 2, eval_dataset, eval_preference_model=penalize_b
        )

    return build_trainer


def assert_adapter_is_step(run, step):
    actual, expected = (load_file(Path(run, name, "adapter_model.safetensors")) for name in ("", f"step-{step}"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_best_step_is_saved_loaded_and_exported_and_training_resumes_from_the_last(trainer_factory):
    trainer_factory = partial(trainer_factory, num_eval_generations=32)
    trainer = trainer_factory(load_best_model_at_end=True)
    first, second = trainer.train()
    assert first["win_rate"] > second["win_rate"]
    assert_adapter_is_step("run", 1)
    assert (trainer.state.best_metric, trainer.state.best_global_step) == (first["win_rate"], first["updates"])
    assert trainer.state.best_model_checkpoint == "run/step-1"
    assert trainer.evaluate()["eval_win_rate"] == pytest.approx(first["win_rate"])
    exported = AutoModelForCausalLM.from_pretrained(export("run", "merged"))
    torch.testing.assert_close(
        compute_distribution(exported, "bb"), compute_distribution(trainer.model, "bb"), atol=1e-5, rtol=0
    )
    assert "after step 1 of 2, which is the best step" in Path("run/report.html").read_text()

    trainer_factory(num_markov_steps=3, load_best_model_at_end=True, greater_is_better=False).train()
    assert_adapter_is_step("run", 3)
    trainer_factory("uninterrupted", num_markov_steps=3).train()
    assert_same_run("run", "uninterrupted")
    trainer_factory("uninterrupted", num_markov_steps=3, load_best_model_at_end=True).train()
    assert_adapter_is_step("uninterrupted", 1)


@pytest.mark.parametrize(
    "trainer_class",
    [DPOTrainer, *(pytest.param(cls, marks=pytest.mark.extended) for cls in (MCHFTrainer, RLOOTrainer))],
)
def test_early_stopping_counts_the_steps_before_a_resume(trainer_factory, trainer_class):
    trainer_factory(trainer_class=trainer_class).train()
    trainer, recorder = trainer_factory(trainer_class=trainer_class, num_markov_steps=9), EvaluationRecorder()
    # No step can improve on the first by this threshold.
    trainer.add_callback(EarlyStoppingCallback(early_stopping_patience=2, early_stopping_threshold=1))
    trainer.add_callback(recorder)
    rows = trainer.train()

    assert len(rows) == 3
    [(global_step, metrics)] = recorder.events
    assert global_step == trainer.state.global_step == sum(row["updates"] for row in rows)
    assert (metrics["eval_win_rate"], metrics["eval_kl"]) == (rows[2]["win_rate"], rows[2]["kl"])
    assert "eval_loss" not in metrics
    history = trainer.state.log_history
    assert [entry["eval_kl"] for entry in history if "eval_kl" in entry] == [row["kl"] for row in rows]
    assert [entry["loss"] for entry in history if "loss" in entry] == pytest.approx([row["loss"] for row in rows])


def test_evaluate_measures_the_current_weights_and_writes_nothing(trainer_factory):
    trainer = trainer_factory(num_markov_steps=1)
    trainer.add_callback(EvaluationRecorder)
    before = trainer.evaluate()
    assert before["eval_kl"] == pytest.approx(0, abs=1e-5)
    assert not Path("run").exists()
    [row] = trainer.train()
    files = read_files("run")

    metrics = trainer.evaluate([*EVAL_PROMPTS, PROMPTS[0]], metric_key_prefix="test")
    assert metrics["test_win_rate"] == pytest.approx(row["win_rate"])
    assert trainer.evaluate(["cc"])["eval_win_rate"] != pytest.approx(row["win_rate"])
    assert read_files("run") == files
    events = trainer.pop_callback(EvaluationRecorder).events
    assert (events[0], events[2]) == ((0, before), (row["updates"], metrics))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric_for_best_model": "eval_loss"}, "must be an evaluation metric, such as win_rate"),
        ({"target_kl": 1.0}, "load_best_model_at_end=True may skip"),
        ({"eval_dataset": None}, "needs a judge and held-out prompts"),
    ],
)
def test_unusable_best_model_options_are_rejected_before_training(trainer_factory, options, message):
    with pytest.raises(InputError, match=message):
        trainer_factory(load_best_model_at_end=True, **options)


@pytest.mark.parametrize(("metric", "expected"), [("eval_win_rate_low", True), ("repetition", False), ("kl", False)])
def test_default_direction_follows_the_metric(metric, expected):
    assert MCHFConfig("run", metric_for_best_model=metric).greater_is_better is expected


def test_steps_of_a_replaced_evaluation_judge_are_not_selected():
    rows = [{"step": step, "win_rate": rate} for step, rate in enumerate([0.9, 0.6, 0.7, 0.7], 1)]
    record = {"best_model": {"metric": "win_rate", "greater_is_better": True}}
    assert find_best_step(record, rows) == 1
    record["replaced_judges"] = [{"option": "eval_preference_model", "last_step": 1}]
    assert [find_best_step(record, rows[:count]) for count in (1, 2, 4)] == [1, 2, 3]
