"""Preference models with a head for each voter group, on simulated votes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from mchf_llm import InputError, PreferenceConfig, PreferenceTrainer, load_preference_model, solve
from mchf_llm.cli.main import main
from mchf_llm.data.reading import read_comparisons
from mchf_llm.preference.groups import predict_wins
from mchf_llm.utils.atomic_io import read_json
from tests.preference.tasks import save_backbone
from tests.preference.voters import ANNOTATOR_GROUPS, build_group_votes

UNSEEN_PROMPT = "go go go go"
COMPLETIONS = ["we play rock", "we play paper", "we play scissors", "we play"]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"), "bert")


def build_trainer(backbone, directory, votes, eval_votes=None, callbacks=(), **options):
    args = PreferenceConfig(str(directory), **{"learning_rate": 2e-3, **options})
    return PreferenceTrainer(backbone, args, votes, eval_votes, callbacks=callbacks)


def train_on_votes(backbone, directory, **options):
    votes = build_group_votes(range(150)), build_group_votes(range(150, 200))
    return build_trainer(backbone, directory, *votes, **options).train()


@pytest.fixture(scope="module")
def grouped_model(backbone, tmp_path_factory):
    train_on_votes(backbone, directory := tmp_path_factory.mktemp("grouped"), group_column="region")
    return directory


def test_each_head_predicts_its_group_on_unseen_prompts(grouped_model):
    metrics = read_json(grouped_model / "metrics.json")
    assert metrics["worst_group_accuracy"] == min(metrics["eval_accuracy/north"], metrics["eval_accuracy/south"]) >= 0.9
    assert metrics["eval_pairs/north"] + metrics["eval_pairs/south"] == metrics["eval_pairs"]
    assert metrics["group_weight/north"] == pytest.approx(0.6, abs=0.05)


def test_vote_elects_the_majority_choice_where_bradley_terry_does_not(backbone, grouped_model, tmp_path):
    train_on_votes(backbone, tmp_path, cyclic_dim=0)
    vote, reward = (
        load_preference_model(directory).utilities(UNSEEN_PROMPT, COMPLETIONS)
        for directory in (grouped_model, tmp_path)
    )
    assert (vote[1:, 0] > 0).all()
    assert solve(vote, beta=0.1).mchf.argmax() == 0
    assert (reward[[0, 2, 3], 1] > 0).all()


def test_log_odds_are_the_weighted_vote_of_the_groups(grouped_model, tmp_path):
    config = read_json(grouped_model / "preference_config.json")
    config["groups"] = [{"name": "north", "weight": 1}, {"name": "south", "weight": 3}]
    directory = shutil.copytree(grouped_model, tmp_path / "copy")
    (directory / "preference_config.json").write_text(json.dumps(config))
    judge = load_preference_model(directory)
    utility = judge.utilities(UNSEEN_PROMPT, COMPLETIONS)
    assert torch.equal(utility, -utility.T)
    [wins] = predict_wins(judge, [UNSEEN_PROMPT], [[(COMPLETIONS[1], text) for text in COMPLETIONS]])
    log_odds, overall, north, south = wins.float().T
    assert north[0] > 0.9 > 0.1 > south[0]
    torch.testing.assert_close(overall, 0.25 * north + 0.75 * south)
    torch.testing.assert_close(overall, utility[1].sigmoid())
    torch.testing.assert_close(log_odds, utility[1])


def test_mixture_recovers_the_groups_from_annotator_ids(backbone, tmp_path):
    metrics = train_on_votes(backbone, tmp_path, num_groups=2)
    assert metrics["worst_group_accuracy"] >= 0.9
    rows = read_json(tmp_path / "annotators.jsonl", lines=True)
    matches = {(ANNOTATOR_GROUPS[int(row["annotator"]) % 5], row["group"]) for row in rows}
    assert len(matches) == len(dict(matches)) == 2
    assert metrics[f"group_weight/{dict(matches)['north']}"] == pytest.approx(0.6, abs=0.02)
    assert (load_preference_model(tmp_path).utilities(UNSEEN_PROMPT, COMPLETIONS)[1:, 0] > 0).all()


@pytest.mark.extended
def test_interrupted_mixture_resumes_exactly_and_only_with_the_same_annotators(backbone, tmp_path):
    class Interruption(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 3:
                raise RuntimeError("interrupted")

    votes, options = build_group_votes(range(20)), {"num_groups": 2, "num_train_epochs": 2, "save_steps": 2}
    expected = build_trainer(backbone, tmp_path / "expected", votes, **options).train()
    with pytest.raises(RuntimeError, match="interrupted"):
        build_trainer(backbone, tmp_path / "actual", votes, callbacks=[Interruption()], **options).train()
    with pytest.raises(InputError, match="another train_dataset"):
        build_trainer(backbone, tmp_path / "actual", build_group_votes(range(20), annotator_count=40), **options)
    assert build_trainer(backbone, tmp_path / "actual", votes, **options).train() == pytest.approx(expected)


def test_command_reads_group_weights_and_prints_each_group(backbone, capsys):
    Path("votes.json").write_text(json.dumps(build_group_votes(range(10))))
    inputs = [f"--model_name_or_path={backbone}", "--dataset_name=votes.json", "--output_dir=judge"]
    assert main(["train-preference", *inputs, "--group_column=region", "--group_weights={south: 3, north: 1}"]) == 0
    assert "south 0.750" in " ".join(capsys.readouterr().out.split())
    assert load_preference_model("judge").head.group_weights == {"north": 0.25, "south": 0.75}


def test_dry_run_accepts_the_votes_of_one_group_only_for_a_continued_model(backbone, grouped_model):
    Path("votes.json").write_text(json.dumps(build_group_votes(range(4), annotator_groups=["south"])))
    command = ["train-preference", "--dataset_name=votes.json", "--output_dir=judge", "--group_column=region"]
    assert main([*command, "--dry_run", f"--model_name_or_path={grouped_model}"]) == 0
    assert main([*command, "--dry_run", f"--model_name_or_path={backbone}"]) == 2


def test_group_without_training_pairs_is_reported(backbone, tmp_path, caplog):
    votes = build_group_votes(range(4)), build_group_votes([4], annotator_groups=["west"])
    metrics = build_trainer(backbone, tmp_path, *votes, group_column="region", num_train_epochs=1).train()
    assert metrics["worst_group_accuracy"] is None
    assert "no head and no vote: 'west'" in caplog.text


def test_only_an_empty_cell_is_a_missing_group():
    rows = [{"prompt": "p", "chosen": "a", "rejected": "b", "user": {"region": v}} for v in ("NA", " ", None, 7, True)]
    assert [pair.voter for pair in read_comparisons(rows, voter_column="user.region")] == ["NA", "7", "true"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"group_column": "country"}, "no column 'country' among"),
        ({"group_column": "constant"}, "has only 'x' in the training pairs"),
        ({"group_column": "id"}, "set annotator_column and num_groups instead"),
        ({"group_column": "region", "group_weights": {"north": 1}}, "give a weight for each group"),
        ({"group_column": "region", "group_weights": {"north": 1, "south": 0}}, "a number above 0"),
        ({"group_column": "region", "num_groups": 2}, "set only one"),
        ({"group_column": "region", "cross_encoder": True}, "cross_encoder has a single head"),
        ({"group_weights": {"north": 1}}, "needs group_column"),
        ({"annotator_column": "id"}, "set num_groups too"),
        ({"num_groups": 1}, "it must be from 2 to 64"),
        ({"num_groups": 2, "annotator_column": "id"}, "with several votes each"),
    ],
)
def test_invalid_groups_name_their_cause(backbone, tmp_path, options, cause):
    votes = [row | {"constant": "x", "id": index} for index, row in enumerate(build_group_votes(range(20)))]
    with pytest.raises(InputError, match=cause):
        build_trainer(backbone, tmp_path, votes, **options)
