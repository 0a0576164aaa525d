"""Offline W&B runs and TensorBoard event files, read back with each library's own tools."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mchf_llm.cli.main import main
from mchf_llm.integrations.wandb_tables import build_step_tables
from mchf_llm.runs.directory import RunDirectory
from tests.commands import build_preference_command, build_train_command, read_files, read_metrics
from tests.exact import TEXTS


@pytest.fixture(autouse=True)
def offline_wandb(monkeypatch, tmp_path):
    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "DIR": Path.cwd()}
    for name, value in (variables | dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), tmp_path)).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    yield
    wandb.teardown()


def read_wandb_run(directory, *command):
    program = Path(sys.executable).with_name("wandb")
    return json.loads(subprocess.run([program, "leet", *command, directory], capture_output=True, check=True).stdout)


def list_offline_runs():
    return sorted(Path("wandb").glob("offline-run-*"), key=lambda path: path.stat().st_mtime_ns)


def test_one_wandb_run_logs_every_step_across_a_resume(enumerable_model, monkeypatch):
    command = build_train_command(
        enumerable_model, "--report_to", "wandb", "tensorboard", "--logging_steps=2", "--hub_token=hf_secret"
    )
    monkeypatch.setattr(sys, "argv", ["mchf", *command])
    assert main(command) == main([*command, "--num_markov_steps=3"]) == 0
    rows, directories = read_metrics("run"), list_offline_runs()
    run_id = json.loads(Path("run/run.json").read_text())["id"]
    assert [file.stem for directory in directories for file in directory.glob("*.wandb")] == [f"run-{run_id}"] * 2
    assert not any(
        b"hf_secret" in content for directory in ("wandb", "run") for content in read_files(directory).values()
    )

    history = read_wandb_run(directories[-1], "history", "--keys=chain/*,train/loss")
    assert (history["axes"]["chain/kl"], history["axes"]["train/loss"]) == ("chain/step", "train/global_step")
    steps = [row for row in history["rows"] if "chain/step" in row]
    assert [{name: step[f"chain/{name}"] for name in row} for step, row in zip(steps, rows, strict=True)] == rows
    updates = [2, 4, 5, 7, 9, 10, 12, 14, 15]
    assert [row["train/global_step"] for row in history["rows"] if "train/loss" in row] == updates

    for name in ("completions", "cycles", "evaluation"):
        tables = [json.loads(path.read_text()) for path in directories[-1].glob(f"files/media/table/tables/{name}_*")]
        by_step = {
            table["data"][0][0]: [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
            for table in tables
        }
        assert sorted(by_step) == [1, 2, 3]
        if name == "completions":
            first = pq.read_table("run/step-2/pool.parquet").to_pylist()[0]
            assert [(row["completion"], row["weight"]) for row in by_step[2][:16]] == list(
                zip(first["completions"], first["weights"], strict=True)
            )
        if name == "cycles":
            assert all(row["utility"] > 0 for row in by_step[1] if row["is_circle"])

    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("train/loss")] == updates
    assert {event.step: event.value for event in events.Scalars("train/chain/kl")} == pytest.approx(
        {5 * row["step"]: row["kl"] for row in rows}
    )


def test_comparison_runs_share_a_group_and_a_preference_run_has_none(enumerable_model, monkeypatch):
    groups, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **kwargs: groups.append((run := init(**kwargs)).group or None) or run)
    flags = ["--report_to=wandb", "--methods", "mchf", "rlhf", "--seeds=1", "--best_of=1", "--num_markov_steps=1"]
    assert main(["compare", *build_train_command(enumerable_model, *flags, prompts=TEXTS[1:25])[1:]]) == 0
    assert main(build_preference_command("--report_to=wandb")) == 0
    *methods, judge = (read_wandb_run(directory, "summary") for directory in list_offline_runs())
    assert [run["config"]["method"] for run in methods] == ["mchf", "rlhf"]
    assert groups == ["run", "run", None]
    assert judge["summary"]["eval/accuracy"] == json.loads(Path("judge/metrics.json").read_text())["eval_accuracy"]


def test_wandb_is_opt_in_and_service_failure_does_not_stop_training(enumerable_model, monkeypatch, capsys):
    assert main(build_train_command(enumerable_model, "--num_markov_steps=1")) == 0
    assert not Path("wandb").exists()

    def raise_connection_error(**kwargs):
        raise wandb.errors.CommError("no route to the server")

    monkeypatch.setattr(wandb, "init", raise_connection_error)
    assert main(build_train_command(enumerable_model, "--report_to=wandb")) == 0
    assert len(read_metrics("run")) == 2
    assert "no route to the server" in capsys.readouterr().err


def test_dashboard_plots_only_logged_metrics(enumerable_model):
    assert main(build_train_command(enumerable_model, "--num_markov_steps=1")) == 0
    workspace = runpy.run_path(Path(__file__).parents[2] / "scripts/wandb_dashboard.py")["build_dashboard"](
        "team", "project"
    )
    panels = [panel for section in workspace.sections for panel in section.panels]
    plotted = {
        name.removeprefix("chain/") for panel in panels if getattr(panel, "x", "") == "chain/step" for name in panel.y
    }
    assert {"win_rate", "kl", "ess"} <= plotted <= read_metrics("run")[0].keys()
    tables = {panel.table_name for panel in panels if hasattr(panel, "table_name")}
    assert tables == {f"tables/{name}" for name in build_step_tables(RunDirectory("run"), 1)}
    assert "chain/win_rate" in workspace._to_model().model_dump_json()
