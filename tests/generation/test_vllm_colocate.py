import sys
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from mchf_llm import MCHFConfig, MCHFTrainer
from mchf_llm.cli.main import main
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.training.distiller import Distiller
from tests.commands import assert_same_run, build_train_command
from tests.exact import LETTERS, TEXTS, save_adapter
from tests.generation import fake_vllm
from tests.generation.vllm_server import start_vllm_server
from tests.judges import strongly_cyclic
from tests.tiny import LLAMA_LIKE, build_letter_tokenizer


@pytest.fixture
def engines(monkeypatch):
    return fake_vllm.install_fake_vllm(monkeypatch)


def run_training(model, *flags):
    flags = ["--use_vllm", "--vllm_mode=colocate", "--num_eval_prompts=1", *flags]
    return main(build_train_command(model, *flags, prompts=TEXTS[1:4]))


def test_colocated_run_equals_a_server_run_and_sleeps_during_judging_and_training(
    enumerable_model, engines, monkeypatch
):
    with start_vllm_server(enumerable_model) as server:
        flags = ["--vllm_mode=server", f"--vllm_server_base_url={server.url}", "--output_dir=server"]
        assert run_training(enumerable_model, *flags) == 0
    assert not engines
    sleep_states = set()

    def record_sleep_state(owner, name):
        method = getattr(owner, name)

        def call_method(*args, **kwargs):
            sleep_states.add((name, engines[0].is_sleeping))
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, call_method)

    record_sleep_state(Distiller, "fit")
    record_sleep_state(PreferenceModel, "load_on_device")
    assert run_training(enumerable_model, "--vllm_enable_sleep_mode", "--vllm_gpu_memory_utilization=0.5") == 0
    assert sleep_states == {("fit", True), ("load_on_device", True)}
    assert_same_run("run", "server")
    [engine] = engines
    assert engine.args.gpu_memory_utilization == 0.5
    assert engine.args.max_model_len == 1 + 3
    assert not Path("run/.work").exists()


def test_evaluate_before_and_after_training_leaves_no_temporary_files(enumerable_model, engines):
    options = {"use_vllm": True, "vllm_mode": "colocate", "num_markov_steps": 1, "max_completion_length": 3}
    trainer = MCHFTrainer(enumerable_model, strongly_cyclic, MCHFConfig("run", **options), ["a"], ["b"])
    trainer.evaluate()
    [row] = trainer.train()
    assert trainer.evaluate()["eval_win_rate"] == row["win_rate"]
    assert not Path("run/.work").exists()


def test_colocated_engine_loads_the_merged_reference_model(enumerable_model, engines):
    assert run_training(save_adapter(enumerable_model, Path("sft")), "--num_markov_steps=1", "--lora_r=4") == 0
    assert engines[0].model == str(Path("run/starting-model").resolve())
    assert engines[0].args.max_lora_rank == 8


def test_adapter_on_fused_experts_is_declared_3d_with_twice_the_rank(engines):
    sizes = LLAMA_LIKE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = AutoConfig.for_model("qwen3_moe", **sizes, vocab_size=len(LETTERS) + 1, eos_token_id=0)
    AutoModelForCausalLM.from_config(config).save_pretrained("moe")
    build_letter_tokenizer(LETTERS).save_pretrained("moe")
    expert_flags = ["--num_markov_steps=1", "--lora_target_modules", "q_proj", "gate_proj", "up_proj", "down_proj"]
    assert run_training("moe", *expert_flags) == 0
    assert engines[0].args.max_lora_rank == 32
    assert engines[0].args.enable_mixed_moe_lora_format

    with start_vllm_server("moe") as server:
        flags = ["--vllm_mode=server", f"--vllm_server_base_url={server.url}", "--output_dir=server"]
        assert run_training("moe", *expert_flags, *flags) == 0
    assert {body["is_3d_lora_weight"] for route, body in server.requests if route == "load_lora_adapter"} == {True}


def test_colocated_engine_that_ignores_the_adapter_stops_the_run(enumerable_model, engines, monkeypatch, capsys):
    monkeypatch.setattr(fake_vllm.LLM, "_load_model", lambda engine, adapter: engine.models[None])
    assert run_training(enumerable_model, "--learning_rate=2e-2") == 2
    assert "ignores the adapter" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--vllm_tensor_parallel_size=2", "must divide the number of processes, which is 1"),
        ("--vllm_gpu_memory_utilization=30", "vllm_gpu_memory_utilization is 30.0"),
        ("--vllm_max_model_length=3", "vllm_max_model_length is 3"),
        ("--lora_r=513", "cannot start vLLM"),
    ],
)
def test_invalid_colocate_options_are_rejected(enumerable_model, engines, capsys, flag, cause):
    assert run_training(enumerable_model, flag) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_missing_vllm_is_reported_before_the_model_loads(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert run_training("no-such-model") == 2
    assert "pip install vllm" in capsys.readouterr().err
