"""Models on the mock Hub load at the commit that a run used, and a pushed run evaluates like the local one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from mchf_llm import InputError, export, push_to_hub
from mchf_llm.cli.main import main
from tests.api.test_pinning import evaluate_model, perturb_weights, train_run
from tests.commands import build_preference_command, build_train_command, read_files
from tests.exact import compute_distribution, save_adapter
from tests.integrations.hub_server import ACCOUNT, build_repository

BASE, REPO = "maker/tiny", f"{ACCOUNT}/run"


def commit_model(hub, directory):
    repo = hub.repos.setdefault(BASE, build_repository())
    commit = str(len(repo.commits)) * 40
    repo.commits[commit] = {path.name: content for path, content in read_files(directory).items()}
    return commit


def commit_changed_model(hub, directory):
    perturb_weights(shutil.copytree(directory, "changed"))
    return commit_model(hub, "changed")


def test_run_uses_the_recorded_commit_after_its_base_model_changes(hub, enumerable_model):
    commit_model(hub, enumerable_model)
    train_run(BASE, model_revision="main")
    assert json.loads(Path("run/run.json").read_text())["hub_ids"] == [BASE]
    expected = evaluate_model("run", output_dir="before")
    trained = compute_distribution(AutoPeftModelForCausalLM.from_pretrained("run"), "cab")
    new_commit = commit_changed_model(hub, enumerable_model)

    assert evaluate_model("run", output_dir="after") == expected
    exported = AutoModelForCausalLM.from_pretrained(export("run", "exported"))
    for model in (exported, AutoPeftModelForCausalLM.from_pretrained("run")):
        torch.testing.assert_close(compute_distribution(model, "cab"), trained, atol=1e-5, rtol=0)
    train_run(BASE, num_markov_steps=2, model_revision="main")
    with pytest.raises(InputError, match="with another model_name_or_path"):
        train_run(BASE, num_markov_steps=3, model_revision=new_commit)


def test_model_revision_selects_the_commit_to_train(hub, enumerable_model):
    hub.repos[BASE] = build_repository()
    hub.repos[BASE].tags["v1"] = commit = commit_model(hub, enumerable_model)
    commit_changed_model(hub, enumerable_model)
    train_run(BASE, model_revision="v1")
    assert json.loads(Path("run/run.json").read_text())["base_model_revision"] == commit
    export("run", "exported", base_model=enumerable_model)


def test_preference_training_resumes_at_the_recorded_commit(hub):
    command = build_preference_command(f"--model_name_or_path={BASE}", "--max_steps=1")
    commit = commit_model(hub, "bert")
    assert main(command) == 0
    hub.repos[BASE].commits["f" * 40] = {}
    assert main(command) == 0
    assert json.loads(Path("judge/training.json").read_text())["backbone_revision"] == commit


@pytest.mark.parametrize("starts_from_adapter", [False, True])
def test_pushed_run_evaluates_like_the_local_run(hub, enumerable_model, starts_from_adapter):
    commit_model(hub, enumerable_model)
    model = save_adapter(enumerable_model, Path("sft")) if starts_from_adapter else BASE
    train_run(model, num_markov_steps=2, temperature=0.7)
    push_to_hub("run")
    expected = evaluate_model("run/step-1")
    assert evaluate_model(REPO, model_revision="step-1") == pytest.approx(expected, abs=1e-4)

    # Earlier releases pushed the limit as `max_new_tokens`, and no provenance.
    files = list(hub.repos[REPO].commits.values())[1]
    config = json.loads(files["generation_config.json"]) | {"max_new_tokens": 3}
    del config["mchf_llm"], config["max_length"]
    hub.repos[REPO].commits["e" * 40] = files | {"generation_config.json": json.dumps(config).encode()}
    assert evaluate_model(REPO) == pytest.approx(expected, abs=1e-4)


def test_local_path_with_the_name_of_a_hub_model_is_not_published_as_one(hub, enumerable_model, monkeypatch):
    commit_model(hub, enumerable_model)
    shutil.copytree(enumerable_model, "project/base")
    monkeypatch.chdir("project")
    Path(BASE).mkdir(parents=True)
    Path(BASE, "train.json").write_text(json.dumps([{"prompt": prompt} for prompt in "abca"]))
    assert main([*build_train_command("base", "--num_markov_steps=1"), f"--dataset_name={BASE}"]) == 0
    monkeypatch.chdir("..")
    push_to_hub("project/run")
    assert BASE.encode() not in hub.repos[REPO].uploads[0]["README.md"]
