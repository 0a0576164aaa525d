"""Held-out pool rows, fit rounds, and the warnings about a step."""

from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from mchf_llm import MCHFConfig, MCHFTrainer
from mchf_llm.report.step_warnings import build_step_warnings
from mchf_llm.training import fitting
from mchf_llm.training.sampling import select_prompt_indices
from tests.commands import assert_same_run
from tests.exact import PROMPTS
from tests.judges import five_voters

OPTIONS = {
    "num_markov_steps": 1, "max_completion_length": 3, "learning_rate": 1e-3, "per_device_train_batch_size": 8,
    "fit_validation_fraction": 0.25, "num_eval_prompts": 0, "num_eval_generations": 1, "disable_tqdm": True,
}  # fmt: skip


def build_trainer(model, name, callbacks=(), **options):
    return MCHFTrainer(model, five_voters, MCHFConfig(name, **OPTIONS | options), PROMPTS * 16, callbacks=callbacks)


def test_every_step_holds_out_its_fraction_of_the_same_prompts():
    args = MCHFConfig("run", prompts_per_step=20)
    held_out = fitting.select_validation_prompts(100, 16, args)
    assert [len(held_out & set(select_prompt_indices(step, 100, args))) for step in range(1, 8)] == [2] * 7
    assert len(fitting.select_validation_prompts(2**16, 16, MCHFConfig("run"))) == 256


def test_unmet_target_is_reported_and_more_rounds_reduce_the_distance(enumerable_model, caplog):
    [brief] = build_trainer(enumerable_model, "brief", learning_rate=1e-5).train()
    assert brief["updates"] == 3
    assert brief["fit_distance"] == pytest.approx(brief["initial_fit_distance"], rel=0.1)
    assert "did not reach its target" in caplog.text
    assert "Raise max_fit_rounds=1" in Path("brief/report.html").read_text()
    [converged] = build_trainer(enumerable_model, "converged", max_fit_rounds=30).train()
    assert 1 < converged["fit_rounds"] < 30
    assert converged["updates"] == 3 * converged["fit_rounds"]
    assert converged["fit_distance"] < brief["fit_distance"] / 2


def test_two_stalled_rounds_end_the_fit_and_the_best_is_restored(enumerable_model, monkeypatch):
    distances, weights = iter([0.3, 0.35, 0.2, 0.25, 0.21]), []

    def record_weights(validation, policy, description):
        weights.append({name: weight.clone() for name, weight in policy.get_adapter_weights().items()})
        return next(distances)

    monkeypatch.setattr(fitting._ValidationRows, "measure_distance", record_weights)
    trainer = build_trainer(enumerable_model, "run", max_fit_rounds=9)
    [metrics] = trainer.train()
    assert (metrics["fit_rounds"], metrics["fit_distance"]) == (5, 0.2)
    torch.testing.assert_close(trainer.policy.get_adapter_weights(), weights[2], atol=0, rtol=0)


def test_run_with_target_kl_resumes_from_a_later_round_to_the_same_result(enumerable_model, monkeypatch):
    class Interrupter(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if any(Path("resumed").glob("step-2.unfinished/*/round-2/checkpoint-*")):
                raise KeyboardInterrupt

    monkeypatch.setattr("mchf_llm.training.kl_control.MEASUREMENT_TOKENS", 0)
    options = {"num_markov_steps": 2, "max_fit_rounds": 2, "target_kl": 1.0, "learning_rate": 2e-4, "save_steps": 1}
    build_trainer(enumerable_model, "uninterrupted", **options).train()
    with pytest.raises(KeyboardInterrupt):
        build_trainer(enumerable_model, "resumed", [Interrupter()], **options).train()
    build_trainer(enumerable_model, "resumed", **options).train()
    assert_same_run("resumed", "uninterrupted")


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"pool_bias": 0.3}, "Step 2: the target may be biased"),
        ({"fit_distance": 0.1, "initial_fit_distance": 0.2, "fit_rounds": 2}, "It stopped falling"),
        ({"train_kl": 0.5, "adapter_scale": 2.0}, "missed target_kl=1"),
    ],
)
def test_step_warning_names_its_cause(metrics, expected):
    config = MCHFConfig("run", target_kl=1.0, max_fit_rounds=3).to_record()
    assert build_step_warnings({"step": 2, "pool_bias": None, "train_kl": 0.5}, config) == []
    [warning] = build_step_warnings({"step": 2, **metrics}, config)
    assert expected in warning
