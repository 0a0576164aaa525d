"""Files that earlier releases wrote must load and resume. Never regenerate the files in `stored/`."""

import json
import shutil
from dataclasses import make_dataclass
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from mchf_llm import PreferenceConfig, TrainConfig, evaluate, export, load_preference_model, write_report
from mchf_llm.cli.main import main
from mchf_llm.integrations.model_card import render_adapter_card, render_preference_card
from mchf_llm.integrations.wandb_tables import build_step_tables
from mchf_llm.runs.directory import RunDirectory
from tests.commands import assert_same_run, read_files, read_metrics
from tests.preference.tasks import MOVES
from tests.tiny import compute_reference_log_probs


@pytest.fixture
def expected():
    shutil.copytree(Path(__file__).parent / "stored/format-1", ".", dirs_exist_ok=True)
    return {name: torch.tensor(value) for name, value in json.loads(Path("expected.json").read_text()).items()}


def test_format_1_preference_model_loads(expected):
    torch.testing.assert_close(load_preference_model("preference").utilities("go", MOVES), expected["utilities"])
    record, metrics = (json.loads(Path("preference", name).read_text()) for name in ("training.json", "metrics.json"))
    assert "| Accuracy | 0.556 |" in render_preference_card("a/b", record, metrics)


def test_format_1_run_without_resume_config_loads_but_does_not_resume(expected, capsys):
    original_files = read_files("run")
    for step in ("step-1", "step-2"):
        merged = AutoModelForCausalLM.from_pretrained(export(f"run/{step}", step))
        for model in (AutoPeftModelForCausalLM.from_pretrained(f"run/{step}"), merged):
            torch.testing.assert_close(compute_reference_log_probs(model, [1, 2], [13, 14, 0]), expected[step])
    assert evaluate("run", "preference", "prompts.json")["policies"][1]["trained_prompts"] == 4
    assert "| 2 | 0.642 (" in render_adapter_card(
        "a/b", json.loads(original_files[Path("run/run.json")]), read_metrics("run"), False, False
    )
    assert len(build_step_tables(RunDirectory("run"), 2)["completions"]) == 4 * 4

    input_flags = ["--model_name_or_path=model", "--preference_model=preference", "--dataset_name=prompts.json"]
    assert main(["train", *input_flags, "--output_dir=run"]) == 2
    assert "has no resume config" in capsys.readouterr().err
    assert read_files("run") == original_files
    assert "0.642" in write_report("run").read_text()


COMMON_FLAGS = ["--model_name_or_path=model", "--disable_tqdm", "--learning_rate=2e-3", "--num_train_epochs=2"]
TRAIN_COMMAND = [
    *("train", *COMMON_FLAGS, "--preference_model=preference", "--dataset_name=prompts.json", "--lora_r=2"),
    *("--max_completion_length=3", "--num_generations=4", "--per_device_train_batch_size=2", "--num_markov_steps=2"),
]
PREFERENCE_COMMAND = [
    *("train-preference", *COMMON_FLAGS, "--dataset_name=pairs.json", "--output_dir=interrupted-preference"),
    *("--per_device_train_batch_size=6", "--validation_fraction=0"),
]


def assert_same_preference_model(actual, expected):
    for name in ("model.safetensors", "head.safetensors"):
        torch.testing.assert_close(load_file(f"{actual}/{name}"), load_file(f"{expected}/{name}"))


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize(
    ("run", "flags", "uninterrupted"),
    [
        ("extensible", [], "mchf"),
        ("interrupted", [], "mchf"),
        ("interrupted-dpo", ["--method=dpo", "--num_markov_steps=1"], "dpo"),
    ],
)
def test_format_1_run_resumes_to_the_uninterrupted_result(run, flags, uninterrupted, capsys):
    assert main([*TRAIN_COMMAND, f"--output_dir={run}", *flags]) == 0
    assert ("after update" in capsys.readouterr().err) == run.startswith("interrupted")
    assert_same_run(run, f"uninterrupted/{uninterrupted}")


@pytest.mark.usefixtures("expected")
def test_format_1_preference_training_resumes_to_the_uninterrupted_result(capsys):
    assert main(PREFERENCE_COMMAND) == 0
    assert "after update 3" in capsys.readouterr().err
    assert_same_preference_model("interrupted-preference", "uninterrupted/preference")


@pytest.mark.usefixtures("expected")
def test_format_1_run_resumes_after_defaults_have_changed(monkeypatch, capsys):
    defaults = [("loss", str, "regression"), ("proposal", str, "reference"), ("beta", float, 0.1)]
    monkeypatch.setattr("mchf_llm.cli.train.TrainConfig", make_dataclass("Later", defaults, bases=(TrainConfig,)))
    assert main([*TRAIN_COMMAND, "--output_dir=interrupted"]) == 0
    assert "Resuming with loss='listwise'" in capsys.readouterr().err
    assert_same_run("interrupted", "uninterrupted/mchf")


@pytest.mark.usefixtures("expected")
def test_format_1_preference_training_resumes_after_defaults_have_changed(monkeypatch):
    config_class = make_dataclass("Later", [("cyclic_dim", int, 4)], bases=(PreferenceConfig,))
    monkeypatch.setattr("mchf_llm.cli.train_preference.PreferenceConfig", config_class)
    assert main(PREFERENCE_COMMAND) == 0
    assert_same_preference_model("interrupted-preference", "uninterrupted/preference")
