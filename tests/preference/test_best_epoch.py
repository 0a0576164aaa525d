"""`load_best_model_at_end`, early stopping, `evaluate` and `state` of `PreferenceTrainer`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, TrainerCallback

from mchf_llm import InputError, PreferenceConfig, PreferenceTrainer
from tests.api.test_best_model import EvaluationRecorder
from tests.preference.tasks import build_game_pairs, save_backbone

# Selecting the highest loss makes the first epoch the best one.
SELECT_FIRST_EPOCH = {"load_best_model_at_end": True, "greater_is_better": True}


class Interrupter(TrainerCallback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_save(self, args, state, control, **kwargs):
        if state.epoch >= self.epoch:
            raise KeyboardInterrupt


@pytest.fixture
def trainer_factory():
    backbone = save_backbone(Path("bert"), "bert")

    def build_trainer(name, callbacks=(), **options):
        options = {"learning_rate": 4e-3, "num_train_epochs": 4, "validation_fraction": 0.25, **options}
        args = PreferenceConfig(name, per_device_train_batch_size=36, disable_tqdm=True, **options)
        pairs = [row | {"annotator": index % 4} for index, row in enumerate(build_game_pairs(range(48)))]
        return PreferenceTrainer(backbone, args, pairs, callbacks=callbacks)

    return build_trainer


def assert_same_model(actual, expected):
    for name in ("model.safetensors", "head.safetensors"):
        torch.testing.assert_close(load_file(Path(actual, name)), load_file(Path(expected, name)))


@pytest.mark.parametrize("num_groups", [None, pytest.param(2, marks=pytest.mark.extended)])
def test_evaluating_each_epoch_does_not_change_the_model(trainer_factory, num_groups):
    trainer_factory("unevaluated", num_groups=num_groups).train()
    trainer = trainer_factory("evaluated", [recorder := EvaluationRecorder()], num_groups=num_groups)
    metrics = trainer.train()
    assert_same_model("evaluated", "unevaluated")
    assert [step for step, _ in recorder.events] == [3, 6, 9, 12]
    assert trainer.state.global_step == 12
    assert recorder.events[-1][1]["eval_loss"] == pytest.approx(metrics["eval_log_loss"], abs=1e-5)
    assert trainer.evaluate()["eval_log_loss"] == pytest.approx(metrics["eval_log_loss"], abs=1e-5)
    assert (
        trainer.evaluate([row | {"annotator": 0} for row in build_game_pairs([0, 60, 61])], metric_key_prefix="test")[
            "test_pairs"
        ]
        == 6
    )


def test_best_epoch_is_saved_after_early_stopping_and_after_resumes(trainer_factory):
    trainer = trainer_factory("uninterrupted", [EarlyStoppingCallback(2)], **SELECT_FIRST_EPOCH)
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert (len(losses), trainer.state.best_global_step) == (3, 3)
    saved_loss = json.loads(Path("uninterrupted/metrics.json").read_text())["eval_log_loss"]
    assert saved_loss == pytest.approx(losses[0], abs=1e-5)

    for epoch in (2, 3):
        callbacks = [EarlyStoppingCallback(2), Interrupter(epoch)]
        with pytest.raises(KeyboardInterrupt):
            trainer_factory("resumed", callbacks, save_steps=3, **SELECT_FIRST_EPOCH).train()
    resumed = trainer_factory("resumed", [EarlyStoppingCallback(2)], **SELECT_FIRST_EPOCH)
    resumed.train()
    assert resumed.state.global_step == 9
    assert_same_model("resumed", "uninterrupted")
    with pytest.raises(InputError, match="best_model is 'highest loss', not None"):
        trainer_factory("resumed")


def test_best_epoch_needs_a_validation_split(trainer_factory):
    with pytest.raises(InputError, match="load_best_model_at_end needs a validation split"):
        trainer_factory("judge", load_best_model_at_end=True, validation_fraction=0)
