"""Checks of the shipped recipes, accelerate configs, Slurm script and Dockerfile."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from peft import get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from mchf_llm import CompareConfig, PreferenceConfig, TrainConfig
from mchf_llm.api.method_trainers import TRAINERS
from mchf_llm.cli import memory_estimate
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.compare import CompareInputs
from mchf_llm.cli.inputs import TrainingInputs
from mchf_llm.cli.memory_estimate import estimate_policy_memory
from mchf_llm.cli.train import TrainInputs

ROOT = Path(__file__).parents[1]
# The 70B directory has one recipe, because the baselines and the judge cannot train on sharded weights.
OTHER_DIRECTORIES = ("data", "accelerate_configs", "tulu-3-70b-8gpu")
DIRECTORIES = sorted(path for path in ROOT.glob("recipes/*") if path.name not in OTHER_DIRECTORIES)


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)
def test_recipes_parse_and_state_whether_they_have_been_run(directory):
    recipes, output_directories, judges = sorted(directory.glob("*.yaml")), [], set()
    assert {*TRAINERS, "preference"} <= {recipe.stem for recipe in recipes}
    for recipe in recipes:
        classes = [TrainingInputs, PreferenceConfig] if "preference" in recipe.stem else [TrainInputs, TrainConfig]
        classes = [CompareInputs, CompareConfig, TrainConfig] if recipe.stem == "compare" else classes
        inputs, *_, args = parse_arguments("train", classes, [f"--config={recipe}", "--dataset_name=pairs.jsonl"])
        assert "# Has been run: " in recipe.read_text() or "# Has not been run." in recipe.read_text()
        output_directories.append(args.output_dir)
        if recipe.stem in TRAINERS:
            assert inputs.method == recipe.stem
            assert TRAINERS[inputs.method].build_targets(args)
            judges.add(inputs.preference_model)
    assert len(set(output_directories)) == len(output_directories)
    assert judges < set(output_directories)


def test_70b_recipe_is_estimated_to_fit_only_with_sharded_weights(monkeypatch):
    recipe = ROOT / "recipes/tulu-3-70b-8gpu/mchf.yaml"
    inputs, args = parse_arguments("train", [TrainInputs, TrainConfig], [f"--config={recipe}", "--bf16"])
    assert "# Has not been run." in recipe.read_text()
    assert f"output_dir: {inputs.preference_model}" in (ROOT / "recipes/tulu-3-8b-8gpu/preference.yaml").read_text()
    sizes = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "vocab_size": 128_256}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8))
        model = get_peft_model(model, args.build_lora_config("CAUSAL_LM"))
    monkeypatch.setattr(TrainConfig, "world_size", 8)
    monkeypatch.setattr(memory_estimate, "measure_vllm_bytes", lambda args: 85e9 * args.vllm_gpu_memory_utilization)
    assert dict(estimate_policy_memory(model, args, args.max_prompt_length))["peak"] > 141e9
    monkeypatch.setattr(TrainConfig, "sharding", "fsdp")
    estimate = {name: round(size / 1e9) for name, size in estimate_policy_memory(model, args, args.max_prompt_length)}
    assert estimate == {
        "frozen weights, sharded": 25,
        "adapter and optimizer": 3,
        "colocated vLLM, at least": 38,
        "activations, during training": 25,
        "peak": 66,
    }


def test_accelerate_configs_select_the_expected_backend_and_process_count():
    actual = {}
    for path in ROOT.glob("recipes/accelerate_configs/*"):
        args, _, _ = _validate_launch_command(launch_command_parser().parse_args([f"--config_file={path}", "train.py"]))
        backends = [flag for flag in ("multi_gpu", "use_fsdp", "use_deepspeed") if getattr(args, flag)]
        actual[path.stem] = (*backends, args.num_machines, args.num_processes)
    assert actual == {
        "single_gpu": (1, 1),
        "ddp": ("multi_gpu", 1, 8),
        "fsdp2": ("use_fsdp", 1, 8),
        "deepspeed_zero2": ("use_deepspeed", 1, 8),
        "multi_node": ("multi_gpu", 2, 16),
    }


def test_slurm_script_passes_the_machine_rank_to_each_node():
    mock_programs = {
        "scontrol": "echo first; echo second",
        "srun": 'shift; SLURM_NODEID=1 exec "$@"',
        "accelerate": 'printf "%s\\n" "$@"',
    }
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/activate").write_text('PATH="$PWD/.venv/bin:$PATH"')
    for name, body in mock_programs.items():
        Path(".venv/bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path(".venv/bin", name).chmod(0o755)
    slurm = ["env", "SLURM_JOB_NODELIST=nodes", "SLURM_NNODES=3", "SLURM_GPUS_ON_NODE=4", "bash"]
    output = subprocess.check_output([*slurm, ROOT / "scripts/train.slurm", "--config", "my recipe.yaml"], text=True)
    args = launch_command_parser().parse_args(output.splitlines()[1:])
    assert (args.machine_rank, args.num_machines, args.num_processes, args.main_process_ip) == (1, 3, 12, "first")
    assert args.training_script_args == ["--config", "my recipe.yaml"]
    assert (ROOT / args.config_file).exists()


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("useradd"), reason="needs root and useradd")
@pytest.mark.parametrize("user_id", [0, 1000])
def test_dockerfile_creates_its_user_with_any_uid(tmp_path, user_id):
    [command] = re.findall(r"^RUN (useradd [^&]+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
    (tmp_path / "etc/group").write_text("root:x:0:\n")
    subprocess.run([*shlex.split(command.replace("$UID", str(user_id))), "--prefix", tmp_path], check=True)
    assert f":{user_id}:" in (tmp_path / "etc/passwd").read_text().splitlines()[-1]
