"""After any interruption the same command resumes a run, and no other command overwrites it."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from mchf_llm import MCHFConfig, MCHFTrainer
from mchf_llm.cli.main import main
from mchf_llm.errors import DiskFullError, DivergenceError
from mchf_llm.generation.sampler import Sampler
from mchf_llm.optimization.callbacks import ProgressBarCallback
from mchf_llm.preference.judges.function import FunctionJudge
from mchf_llm.runs.resume import lock_directory
from mchf_llm.utils import atomic_io
from tests.commands import assert_same_run, build_preference_command, build_train_command, read_files, read_metrics
from tests.exact import TEXTS, format_judge_name, save_model
from tests.judges import divisive
from tests.tiny import build_language_model

ROOT = Path(__file__).parents[2]
INTERRUPTED_STATUS = 128 + signal.SIGINT


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A background job inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def record_calls(monkeypatch, owner, name, call_number=0, action=None):
    """Return a list that records the calls of `owner.name`. Run `action` before call number `call_number`."""
    original, calls = getattr(owner, name), []

    def record_call(*args, **kwargs):
        calls.append(args)
        if len(calls) == call_number:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def record_updates(monkeypatch, update_number, action):
    return record_calls(monkeypatch, ProgressBarCallback, "on_step_end", update_number, action)


def build_raiser(error):
    def raise_error():
        raise error

    return raise_error


def test_killed_runs_resume_to_the_uninterrupted_result():
    command = [sys.executable, ROOT / "scripts/kill_training.py", "--kills=4", "--jobs", "mchf", "preference"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(": 4 kills") == 2


@pytest.mark.parametrize(
    ("method", "signal_number"),
    [("mchf", signal.SIGINT), ("mchf", signal.SIGTERM), ("dpo", signal.SIGINT), ("rloo", signal.SIGINT)],
)
def test_signal_stops_after_the_update_without_repeating_any(
    enumerable_model, monkeypatch, capsys, method, signal_number
):
    command = build_train_command(enumerable_model, f"--method={method}", "--num_train_epochs=2", prompts=TEXTS[1:9])
    assert main([*command, "--output_dir=uninterrupted"]) == 0
    updates = record_updates(monkeypatch, 7, lambda: signal.raise_signal(signal_number))
    with pytest.raises(SystemExit) as exit_info:
        sys.exit(main(command))
    assert exit_info.value.code == 128 + signal_number
    assert "run the same command to resume" in capsys.readouterr().err
    assert main(command) == 0
    assert len(updates) == 8
    assert_same_run("run", "uninterrupted")


@pytest.mark.parametrize("method", ["mchf", "rloo"])
def test_save_steps_writes_checkpoints_and_may_change(enumerable_model, monkeypatch, method):
    command = build_train_command(enumerable_model, f"--method={method}", "--num_markov_steps=1")
    record_updates(monkeypatch, 4, build_raiser(KeyboardInterrupt))
    assert main([*command, "--save_steps=3"]) == INTERRUPTED_STATUS
    assert [path.name for path in Path("run").rglob("checkpoint-*")] == ["checkpoint-000000003"]
    assert main(command) == 0
    assert main([*command, "--output_dir=uninterrupted"]) == 0
    assert_same_run("run", "uninterrupted")


def test_preference_training_resumes_and_is_not_repeated(monkeypatch):
    command = build_preference_command()
    assert main([*command, "--output_dir=uninterrupted"]) == 0
    updates = record_updates(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGINT))
    assert [main(command) for _ in range(3)] == [INTERRUPTED_STATUS, 0, 0]
    assert len(updates) == 9
    torch.testing.assert_close(load_file("judge/model.safetensors"), load_file("uninterrupted/model.safetensors"))


def test_judge_failure_repeats_no_sampling_and_no_judgment(enumerable_model, monkeypatch):
    command = build_train_command(enumerable_model, "--cache_tokens=100")
    sampler_calls = record_calls(monkeypatch, Sampler, "generate")
    judge_calls = record_calls(monkeypatch, FunctionJudge, "judge")
    assert main([*command, "--output_dir=uninterrupted"]) == 0
    sampler_calls_per_run, judge_calls_per_run = len(sampler_calls), len(judge_calls)
    for call_number in (judge_calls_per_run // 4, judge_calls_per_run // 2):
        record_calls(monkeypatch, FunctionJudge, "judge", call_number, build_raiser(KeyboardInterrupt))
        assert main(command) == INTERRUPTED_STATUS
    assert main(command) == 0
    assert len(sampler_calls) == 2 * sampler_calls_per_run
    assert len(judge_calls) == 2 * judge_calls_per_run
    assert_same_run("run", "uninterrupted")


def test_run_resumes_after_a_full_disk_at_any_write(enumerable_model, monkeypatch, capsys):
    command = build_train_command(enumerable_model, "--checkpoint_seconds=0", prompts=TEXTS[1:9])
    writes = record_calls(monkeypatch, atomic_io, "_commit_path")
    assert main([*command, "--output_dir=uninterrupted"]) == 0
    raise_disk_full = build_raiser(OSError(errno.ENOSPC, "No space left on device"))
    for call_number in (2, 4, 7, 9, 11, 13):
        with monkeypatch.context() as patch:
            record_calls(patch, atomic_io, "_commit_path", call_number, raise_disk_full)
            assert main(command) == DiskFullError.exit_status
            assert "No space left on device" in capsys.readouterr().err
    assert main(command) == 0
    assert len(writes) > 30
    assert not list(Path("run").rglob("*.unfinished"))
    assert_same_run("run", "uninterrupted")


def test_more_steps_extend_a_run_after_its_inputs_have_moved(enumerable_model):
    command = build_train_command(enumerable_model, "--prompts_per_step=12")
    assert main([*command, "--output_dir=uninterrupted", "--num_markov_steps=3"]) == 0
    assert main(command) == 0
    first_step_files = read_files("run/step-1")
    moved_inputs = [
        f"--model_name_or_path={shutil.copytree(enumerable_model, 'copy')}",
        f"--dataset_name={shutil.copy('prompts.json', 'copy.json')}",
    ]
    assert main([*command, *moved_inputs, "--num_markov_steps=3", "--tokens_per_pass=500"]) == 0
    assert read_files("run/step-1") == first_step_files
    assert_same_run("run", "uninterrupted")


def test_change_that_alters_the_result_is_rejected_by_name(enumerable_model, capsys):
    command = build_train_command(enumerable_model)
    assert main(command) == 0
    Path("other.json").write_text(json.dumps(TEXTS[2:22]))
    build_language_model(vocabulary=4).save_pretrained(save_model(Path("other")))
    original_files = read_files("run")
    for flags, message in {
        "--beta=1": "whose beta is 0.5, not 1.0",
        "--seed=1 --learning_rate=1": "whose seed is 42",
        "--method=sppo": "whose method is 'mchf'",
        "--learning_rate=1e-3": "--allow_changes learning_rate",
        "--dataset_name=other.json": "another train_dataset",
        "--model_name_or_path=other": "another model_name_or_path",
        f"--preference_model={format_judge_name(divisive)}": "another preference_model",
        "--num_markov_steps=1": "already holds 2",
        "--allow_changes=beta": "allow_changes names beta",
    }.items():
        assert main([*command, *flags.split()]) == 2
        assert message in capsys.readouterr().err.splitlines()[-1]
    with lock_directory(Path("run")):
        assert main(command) == 2
        assert "still running" in capsys.readouterr().err
    assert read_files("run") == original_files

    assert main([*command, "--learning_rate=1e-3", "--allow_changes=learning_rate", "--num_markov_steps=3"]) == 0
    assert json.loads(Path("run/run.json").read_text())["changed_from"] == [{"learning_rate": 2e-3}]
    assert len(read_metrics("run")) == 3


def test_diverged_run_resumes_at_a_lower_learning_rate_with_its_pool(enumerable_model, capsys):
    command = build_train_command(enumerable_model, "--checkpoint_seconds=0", "--optim=sgd", "--max_grad_norm=0")
    assert main([*command, "--learning_rate=1e30"]) == DivergenceError.exit_status
    assert "diverged" in capsys.readouterr().err
    for path in Path("run").rglob("*.safetensors"):
        assert all(weight.isfinite().all() for weight in load_file(path).values())
    pool_mtime = Path("run/step-1.unfinished/pool.parquet").stat().st_mtime_ns
    assert main([*command, "--learning_rate=0.1", "--allow_changes=learning_rate"]) == 0
    assert main([*command, "--learning_rate=0.1", "--output_dir=uninterrupted"]) == 0
    assert Path("run/step-1/pool.parquet").stat().st_mtime_ns == pool_mtime
    assert_same_run("run", "uninterrupted")


def test_trainer_and_model_are_reusable_after_a_failure(enumerable_model, monkeypatch):
    def build_trainer(model, output_dir, step_count=2):
        args = MCHFConfig(output_dir, max_completion_length=3, num_markov_steps=step_count, learning_rate=2e-3)
        return MCHFTrainer(model, divisive, args, TEXTS[1:21])

    build_trainer(enumerable_model, "uninterrupted").train()
    model = AutoModelForCausalLM.from_pretrained(enumerable_model)
    trainer = build_trainer(model, "run", step_count=1)
    record_updates(monkeypatch, 3, build_raiser(MemoryError))
    with pytest.raises(MemoryError):
        trainer.train()
    trainer.train()
    build_trainer(model, "run").train()
    assert_same_run("run", "uninterrupted")


def test_record_without_progress_is_replaced_and_judge_logging_keeps_its_digest(enumerable_model):
    command = build_train_command(enumerable_model, "--preference_model=judge", "--num_markov_steps=1")
    preference_command = build_preference_command()
    assert main(preference_command) == 0
    assert main([*command, "--output_dir=other", "--beta=9"]) == 0
    shutil.copytree(enumerable_model, "run/starting-model")
    shutil.copy("other/run.json", "run")
    assert main(command) == 0
    assert not Path("run/starting-model").exists()
    assert main([*preference_command, "--run_name=again"]) == 0
    assert main([*command, "--num_markov_steps=2"]) == 0
