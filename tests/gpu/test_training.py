"""Complete runs on the GPU, in bfloat16."""

import json
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mchf_llm.cli.main import main
from mchf_llm.optimization.callbacks import ProgressBarCallback
from tests.commands import build_preference_command, build_train_command, read_metrics
from tests.exact import measure_chain_distances, train_on_copies
from tests.judges import strongly_cyclic

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("loss", "proposal"), [("listwise", "mixture"), ("regression", "policy")])
def test_each_markov_step_is_the_exact_distribution(enumerable_model, tmp_path, loss, proposal):
    train_on_copies(enumerable_model, tmp_path, strongly_cyclic, 256, num_generations=64, loss=loss, proposal=proposal)
    config = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert (config["bf16"], config["use_cpu"]) == (True, False)
    distances = measure_chain_distances(enumerable_model, tmp_path / "run", strongly_cyclic)
    print("total variation by step:", distances)
    assert max(distances) < 0.05


@pytest.mark.parametrize("method", ["mchf", "dpo", "rloo"])
def test_an_interrupted_run_resumes_to_the_uninterrupted_result(enumerable_model, monkeypatch, method):
    command = build_train_command(enumerable_model, f"--method={method}")
    assert main([*command, "--output_dir=uninterrupted"]) == 0
    updates, on_step_end = [], ProgressBarCallback.on_step_end

    def interrupt_third_update(*args, **kwargs):
        updates.append(on_step_end(*args, **kwargs))
        if len(updates) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ProgressBarCallback, "on_step_end", interrupt_third_update)
    assert main(command) == 130
    assert main(command) == 0
    assert len(updates) == sum(row["updates"] for row in read_metrics("run"))
    actual, expected = (
        torch.cat(
            [w.flatten() for name, w in load_file(Path(run, "adapter_model.safetensors")).items() if "_B" in name]
        )
        for run in ("run", "uninterrupted")
    )
    # Atomic additions in the attention backward pass make a GPU's rounding vary between runs.
    print("relative distance:", float((actual - expected).norm() / expected.norm()))
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_a_learned_judge_trains_and_judges_a_run(enumerable_model):
    assert main(build_preference_command()) == 0
    assert main(build_train_command(enumerable_model, "--preference_model=judge")) == 0
    assert len(read_metrics("run")) == 2
    assert (
        main(["evaluate", "--model_name_or_path=run", "--preference_model=judge", "--dataset_name=prompts.json"]) == 0
    )
