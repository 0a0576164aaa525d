"""`accelerate launch` with two real processes. Each launch runs many commands, because startup is slow."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file

from mchf_llm.cli.main import main
from tests.commands import assert_same_run, build_preference_command, build_train_command
from tests.distributed_driver import shrink_kl_measurements
from tests.exact import LETTERS, PROMPTS, TEXTS, measure_chain_distances
from tests.generation.fake_vllm import install_fake_vllm
from tests.generation.vllm_server import start_vllm_server
from tests.judges import strongly_cyclic
from tests.tiny import build_language_model, build_letter_tokenizer

ROOT = Path(__file__).parents[1]
CONFIG_DIRECTORY = ROOT / "recipes/accelerate_configs"
SGD_FLAGS = ["--optim=sgd", "--learning_rate=0.1", "--num_train_epochs=2", "--max_grad_norm=0"]
UNEVEN_PROMPTS = {
    # The long prompt gives its process more micro-batches, and the single held-out prompt leaves a process idle.
    "unequal-lengths": ["abc" * 20, *TEXTS[1:8]],
    "odd-count": TEXTS[1:12],
    "fewer-prompts-than-processes": ["cab"],
}


def launch_two_processes(config, commands):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", f"--config_file={CONFIG_DIRECTORY / config}.yaml"]
    driver = [ROOT / "tests/distributed_driver.py", json.dumps(commands), config]
    command = [*launcher, "--num_processes=2", f"--main_process_port={port}", *driver]
    environment = os.environ | {"ACCELERATE_USE_CPU": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-5000:]


def build_command(model, name, prompts, *flags):
    Path(f"{name}.json").write_text(json.dumps(prompts))
    return build_train_command(model, f"--dataset_name={name}.json", f"--output_dir={name}", *flags)


def build_uneven_commands(model, *flags):
    Path("held-out.json").write_text('["ccc"]')
    flags = [*SGD_FLAGS, "--eval_dataset_name=held-out.json", "--tokens_per_pass=16", *flags]
    return {name: build_command(model, name, prompts, *flags) for name, prompts in UNEVEN_PROMPTS.items()}


def build_vllm_commands(server):
    """In both runs the processes need different numbers of passes. In the second, one process has no prompt."""
    model, flags = server.model_directory, ["--use_vllm", "--num_generations=4", "--eval_dataset_name=held-out.json"]
    flags += [*SGD_FLAGS, "--num_train_epochs=1", "--tokens_per_pass=24"]
    server_flags = [f"--vllm_server_base_url={server.url}", "--activation_checkpointing", "--num_markov_steps=1"]
    server_flags += ["--fit_validation_fraction=0.4"]
    colocate_flags = ["--vllm_mode=colocate", "--vllm_enable_sleep_mode", "--vllm_tensor_parallel_size=2"]
    return {
        "server": build_command(model, "server", ["abc" * 4, "cab" * 4, "a"], *flags, *server_flags),
        "colocate": build_command(model, "colocate", ["cab"], *flags, *colocate_flags, "--target_kl=0.5"),
    }


def save_deep_model():
    """With six layers, a process's shards and two gathered layers are less than the model."""
    build_language_model(vocabulary=len(LETTERS) + 1, num_hidden_layers=6, initializer_range=0.05).save_pretrained(
        "deep"
    )
    build_letter_tokenizer(LETTERS).save_pretrained("deep")
    return Path("deep").resolve()


def assert_single_process_matches(commands):
    """With SGD, equal adapters imply equal gradients at every update."""
    for name, command in commands.items():
        assert json.loads(Path(name, "run.json").read_text())["processes"] == 2
        flags = ["--per_device_train_batch_size=8", "--vllm_tensor_parallel_size=1"]
        assert main([*command, f"--output_dir={name}-single", *flags]) == 0
        assert_same_run(name, f"{name}-single")


def build_exact_command(model):
    """The prompt count is not a multiple of the process count."""
    flags = ["--num_generations=32", "--num_train_epochs=4", "--per_device_train_batch_size=16"]
    return build_command(model, "exact", [*PROMPTS * 256, "cab"], *flags)


def assert_exact_chain_matches(model):
    distances = measure_chain_distances(model, Path("exact"), strongly_cyclic, steps=2)
    print("total variation by step:", [round(distance, 3) for distance in distances])
    assert max(distances) < 0.05


def test_ddp_matches_the_exact_chain_and_a_single_process(enumerable_model):
    commands = build_uneven_commands(enumerable_model) | {
        "dpo": build_command(enumerable_model, "dpo", TEXTS[1:9], "--method=dpo", *SGD_FLAGS)
    }
    # RLOO samples from each process's own generator, so it cannot equal a run in one process.
    rloo, preference = (
        build_command(enumerable_model, "rloo", TEXTS[1:9], "--method=rloo"),
        build_preference_command(*SGD_FLAGS),
    )
    launch_two_processes("ddp", [*commands.values(), rloo, preference, build_exact_command(enumerable_model)])

    assert_exact_chain_matches(enumerable_model)
    assert_single_process_matches(commands)
    assert sorted(pq.read_table("rloo/step-2/pool.parquet")["prompt_index"].to_pylist()) == list(range(8))
    assert main([*preference, "--output_dir=judge-single", "--gradient_accumulation_steps=2"]) == 0
    for file in ("model.safetensors", "head.safetensors"):
        torch.testing.assert_close(load_file(f"judge/{file}"), load_file(f"judge-single/{file}"), atol=1e-4, rtol=1e-3)


def test_fsdp2_matches_the_exact_chain_and_a_single_process(enumerable_model, monkeypatch):
    """With vLLM, the driver also asserts that neither process ever holds all frozen weights."""
    commands = build_uneven_commands(enumerable_model)
    commands["odd-count"].append("--activation_checkpointing")
    install_fake_vllm(monkeypatch)
    shrink_kl_measurements(monkeypatch)
    with start_vllm_server(save_deep_model()) as server:
        commands |= build_vllm_commands(server)
        launch_two_processes("fsdp2", [*commands.values(), build_exact_command(enumerable_model)])
        assert_exact_chain_matches(enumerable_model)
        assert_single_process_matches(commands)
