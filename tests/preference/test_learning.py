import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mchf_llm import InputError, PreferenceConfig, PreferenceTrainer, load_preference_model
from mchf_llm.chain.seminorm import compute_seminorm
from tests.preference.tasks import MOVES, build_game_pairs, save_backbone

BACKBONES = {"encoder": ("bert", {}), "decoder": ("llama", {}), "decoder with LoRA": ("llama", {"lora_r": 8})}
COMPLETIONS = ["rock", "we play paper now then go please", "", "scissors go"]


def train_model(directory, architecture, pairs, eval_pairs=None, **options):
    args = PreferenceConfig(str(directory / "out"), **{"learning_rate": 2e-3, "num_train_epochs": 6, **options})
    trainer = PreferenceTrainer(save_backbone(directory / "backbone", architecture), args, pairs, eval_pairs)
    return trainer, trainer.train()


@pytest.fixture(scope="module", params=BACKBONES)
def trained_trainer(request, tmp_path_factory):
    architecture, options = BACKBONES[request.param]
    pairs = build_game_pairs(range(200)), build_game_pairs(range(200, 300))
    return train_model(tmp_path_factory.mktemp("game"), architecture, *pairs, **options)[0]


def test_learned_cycle_generalizes_to_unseen_prompts(trained_trainer):
    metrics = json.loads((Path(trained_trainer.args.output_dir) / "metrics.json").read_text())
    assert metrics["eval_accuracy"] >= 0.95
    assert metrics["eval_pairs"] == 300
    assert metrics["eval_log_loss"] < 0.2
    assert metrics["eval_calibration_error"] < 0.1
    utility = load_preference_model(trained_trainer.args.output_dir).utilities(
        "your turn now go", [f"i play {move}" for move in MOVES]
    )
    assert utility[0, 1] > 0
    assert utility[1, 2] > 0
    assert utility[2, 0] > 0


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_reward_model_cannot_learn_a_cycle(tmp_path, architecture):
    trainer, metrics = train_model(
        tmp_path, architecture, build_game_pairs(range(200)), build_game_pairs(range(200, 300)), cyclic_dim=0
    )
    assert metrics["eval_accuracy"] < 0.72
    assert compute_seminorm(load_preference_model(trainer.args.output_dir).utilities("go", COMPLETIONS)) < 1e-5


def test_utilities_are_antisymmetric_and_unchanged_by_reloading(trained_trainer):
    utility = load_preference_model(trained_trainer.args.output_dir).utilities("your turn", COMPLETIONS)
    assert torch.equal(utility, -utility.T)
    assert utility.abs().max() > 1
    torch.testing.assert_close(utility, trained_trainer.model.utilities("your turn", COMPLETIONS), atol=1e-5, rtol=0)


def test_utilities_are_invariant_to_eos_padding(trained_trainer):
    judge = load_preference_model(trained_trainer.args.output_dir)
    unbatched = judge.utilities("go", ["rock", "paper"])
    _, batched = judge.batch_utilities(["go " * 50, "go"], [COMPLETIONS, ["paper", "we " * 30, "rock"]])
    assert float(batched[2, 0]) == pytest.approx(float(unbatched[0, 1]), abs=1e-4)


def test_each_distinct_completion_is_encoded_once(trained_trainer):
    judge, row_counts = load_preference_model(trained_trainer.args.output_dir), []
    judge.network.backbone.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: row_counts.append(len(ids[0]))
    )
    assert judge.utilities("go", COMPLETIONS * 2).shape == (8, 8)
    assert sum(row_counts) == len(COMPLETIONS)


def test_splits_have_disjoint_prompts(trained_trainer):
    splits = trained_trainer.train_pairs, trained_trainer.validation_pairs, trained_trainer.eval_pairs
    prompts = [{pair.prompt for pair in pairs} for pairs in splits]
    assert list(map(len, prompts)) == [180, 20, 100]
    assert len(set.union(*prompts)) == 300


@pytest.mark.parametrize("file", ["head.safetensors", "model.safetensors"])
def test_missing_weights_raise(trained_trainer, tmp_path, file):
    directory = shutil.copytree(trained_trainer.args.output_dir, tmp_path / "copy")
    weights = load_file(directory / file)
    del weights[min(weights)]
    save_file(weights, directory / file, {"format": "pt"})
    with pytest.raises(InputError, match=r"does not contain the head|lacks 1 of the weights"):
        load_preference_model(directory)
    (directory / file).unlink()
    with pytest.raises(InputError, match="cannot load"):
        load_preference_model(directory)


def test_model_learns_ties_and_soft_labels(tmp_path):
    labels = {("rock", "paper"): 0.5, ("rock", "scissors"): 0.8, ("paper", "scissors"): 0.3}
    prompts = {row["prompt"] for row in build_game_pairs(range(300))}
    pairs = [
        {"prompt": p, "response_a": a, "response_b": b, "p_a": s}
        for p in sorted(prompts)
        for (a, b), s in labels.items()
    ]
    trainer, _ = train_model(tmp_path, "bert", pairs, activation_checkpointing=True)
    for (a, b), label in labels.items():
        assert float(trainer.model.utilities("go i play we", [b, a])[0, 1].sigmoid()) == pytest.approx(label, abs=0.03)
