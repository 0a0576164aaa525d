"""Training that continues from an earlier preference model."""

import json
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from mchf_llm import InputError, PreferenceConfig, PreferenceTrainer, load_preference_model
from mchf_llm.preference.learned.continuation import InitialModel
from mchf_llm.utils.atomic_io import read_json
from tests.preference.tasks import save_backbone
from tests.preference.voters import build_group_votes

COMPLETIONS = ["we play rock", "we play paper", "we play scissors", "we play"]
VOTES = build_group_votes(range(20))
SOUTH_VOTES = [vote for vote in VOTES if vote["region"] == "south"]
INITIAL_OPTIONS = {
    "reward": {"cyclic_dim": 0, "max_length": 40, "include_reasoning": True},
    "cross-encoder": {"cross_encoder": True},
    "groups": {"group_column": "region", "group_weights": {"north": 3, "south": 1}},
}


class Interruption(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 2:
            raise RuntimeError("interrupted")


def build_trainer(model, directory, votes=VOTES, callbacks=(), **options):
    args = PreferenceConfig(str(directory), **{"learning_rate": 2e-3, "num_train_epochs": 1, **options})
    return PreferenceTrainer(model, args, votes, callbacks=callbacks)


def compute_utilities(judge):
    return load_preference_model(judge).utilities("go", COMPLETIONS)


@pytest.fixture(scope="module")
def initial_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("initial")
    backbone = save_backbone(directory / "backbone", "bert")
    for name, options in INITIAL_OPTIONS.items():
        build_trainer(backbone, directory / name, num_train_epochs=3, **options).train()
    return directory


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reward", {"lora_r": 2, "lora_target_modules": ["query"]}),
        ("reward", {"group_column": "region"}),
        ("cross-encoder", {}),
        ("groups", {}),
        ("groups", {"group_column": "region"}),
        ("groups", {"num_groups": 2}),
    ],
)
def test_training_starts_at_the_initial_model_and_keeps_its_options(initial_models, name, options):
    trainer, expected = build_trainer(initial_models / name, "out", **options), compute_utilities(initial_models / name)
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(compute_utilities(trainer.model), expected, atol=1e-5, rtol=1e-4)
    metrics = trainer.train()
    assert not torch.allclose(compute_utilities("out"), expected, atol=1e-4)
    assert metrics["initial_eval_log_loss"] != metrics["eval_log_loss"]
    initial_config = read_json(initial_models / name / "preference_config.json")
    config = read_json(Path("out/preference_config.json"))
    assert all(config[key] == value for key, value in initial_config.items() if key != "format_version")


def test_votes_of_one_group_keep_the_other_heads_and_the_weights(initial_models):
    trainer = build_trainer(initial_models / "groups", "out", SOUTH_VOTES, group_column="region", embedding_penalty=0)
    north, south = trainer.model.head.weight.detach().clone().chunk(2)
    trainer.train()
    head = load_preference_model("out").head
    assert head.group_weights == {"north": 0.75, "south": 0.25}
    assert torch.equal(head.weight.chunk(2)[0], north)
    assert not torch.equal(head.weight.chunk(2)[1], south)


def test_new_group_needs_a_weight_and_starts_from_the_largest_group(initial_models):
    votes, model = [vote | {"region": "east"} for vote in VOTES], initial_models / "groups"
    with pytest.raises(InputError, match="has 'east'; set group_weights"):
        build_trainer(model, "out", votes, group_column="region")
    with pytest.raises(InputError, match=r"num_groups is 3, but .* set it to 2"):
        build_trainer(model, "out", num_groups=3)
    weights = {"east": 1, "south": 1, "north": 2}
    head = build_trainer(model, "out", votes, group_column="region", group_weights=weights).model.head
    assert head.group_weights == {"north": 0.5, "south": 0.25, "east": 0.25}
    assert torch.equal(
        head.weight, load_preference_model(model).head.weight.unflatten(0, (2, -1))[[0, 1, 0]].flatten(0, 1)
    )


def test_two_validation_pairs_do_not_erase_the_calibration(initial_models):
    ties = [vote | {"p_a": 0.5} for vote in VOTES[::6]]
    assert build_trainer(initial_models / "reward", "out", ties).train()["calibration_scale"] > 0.5


def test_only_the_default_learning_rate_is_lowered(initial_models):
    default = PreferenceTrainer(initial_models / "reward", PreferenceConfig("out"), VOTES).args
    assert default.learning_rate == pytest.approx(2e-5)
    assert build_trainer(initial_models / "reward", "out", learning_rate=1e-4).args.learning_rate == 1e-4


def test_head_of_another_shape_uses_only_the_backbone(initial_models, caplog):
    assert "initial_eval_log_loss" not in build_trainer(initial_models / "reward", "out", cyclic_dim=4).train()
    assert "To continue from its head, remove cyclic_dim" in caplog.text


@pytest.mark.parametrize("is_continued", [True, False], ids=["continued", "started by an earlier release"])
def test_interrupted_job_resumes_as_it_started(initial_models, monkeypatch, is_continued):
    model, record_path = initial_models / "reward", Path("actual/training.json")
    with monkeypatch.context() as patch:
        if not is_continued:
            patch.setattr(InitialModel, "find_model", lambda *arguments: None)
        expected = build_trainer(model, "expected").train()
        with pytest.raises(RuntimeError, match="interrupted"):
            build_trainer(model, "actual", callbacks=[Interruption()], save_steps=1).train()
    if not is_continued:
        record_path.write_text(json.dumps({k: v for k, v in read_json(record_path).items() if k != "is_continued"}))
    assert build_trainer(model, "actual").train() == pytest.approx(expected)
