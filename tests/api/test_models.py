"""QLoRA, export, judge offloading and the dry run."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mchf_llm import MCHFConfig, MCHFTrainer, export
from mchf_llm.cli.main import main
from mchf_llm.generation.sampler import Sampler
from mchf_llm.preference.learned.model import VectorModel
from mchf_llm.preference.learned.network import PreferenceNetwork
from tests.commands import build_preference_command, build_train_command, read_files, read_metrics
from tests.exact import TEXTS, compute_distribution, compute_step_distribution, compute_total_variation
from tests.judges import strongly_cyclic
from tests.tiny import build_letter_tokenizer


def test_exported_model_samples_the_trained_distribution(enumerable_model):
    base = AutoModelForCausalLM.from_pretrained(enumerable_model)
    base.generation_config.update(do_sample=True, top_k=2, top_p=0.5, repetition_penalty=3.0, temperature=0.1)
    base.save_pretrained("base")
    AutoTokenizer.from_pretrained(enumerable_model).save_pretrained("base")
    assert main(build_train_command("base", "--temperature=0.7")) == 0
    assert main(["export", "run", "--output_dir=last"]) == 0
    for step, directory in ((1, export("run/step-1", "first")), (2, "last")):
        model, tokenizer = AutoModelForCausalLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
        trained = compute_step_distribution("base", Path("run"), step, "cab", 0.7)
        assert compute_total_variation(compute_distribution(model, "cab", 0.7), trained) < 1e-5
        assert not list(Path(directory).glob("adapter*"))
    torch.manual_seed(0)
    samples = model.generate(**tokenizer("cab", return_tensors="pt"), num_return_sequences=4000, max_new_tokens=3)[
        :, 3:
    ]
    texts = tokenizer.batch_decode(samples, skip_special_tokens=True)
    assert compute_total_variation(torch.tensor([texts.count(text) for text in TEXTS]) / len(texts), trained) < 0.05


def test_qlora_trains_resumes_loads_and_exports_on_the_quantized_model(enumerable_model):
    args = MCHFConfig("run", max_completion_length=3, learning_rate=2e-3, load_in_4bit=True, num_markov_steps=1)
    for args.num_markov_steps in (1, 2):
        trainer = MCHFTrainer(enumerable_model, strongly_cyclic, args, TEXTS[1:21])
        trainer.train()
    assert trainer.model.is_loaded_in_4bit
    assert read_metrics("run")[0]["kl"] > 0.1
    trained = compute_distribution(trainer.model, "cab")
    unquantized = compute_step_distribution(enumerable_model, Path("run"), 2, "cab")
    reloaded = compute_distribution(AutoPeftModelForCausalLM.from_pretrained("run").train(), "cab")
    exported = compute_distribution(AutoModelForCausalLM.from_pretrained(export("run", "exported")), "cab")
    assert compute_total_variation(unquantized, trained) > 1e-3
    assert compute_total_variation(reloaded, trained) < 1e-4
    assert compute_total_variation(exported, trained) < 1e-4


def test_baseline_keeps_its_adapter_in_float32_on_a_quantized_model(enumerable_model):
    flags = ["--method=dpo", "--load_in_4bit", "--bf16", "--num_markov_steps=1"]
    assert main(build_train_command(enumerable_model, *flags)) == 0
    assert {weight.dtype for weight in load_file("run/adapter_model.safetensors").values()} == {torch.float32}


def test_judge_is_on_the_device_only_while_judging(enumerable_model, monkeypatch):
    assert main(build_preference_command()) == 0
    args = MCHFConfig("run", max_completion_length=3, cache_tokens=100)
    trainer = MCHFTrainer(enumerable_model, "judge", args, TEXTS[1:21])
    judge_devices, calls = [], set()
    monkeypatch.setattr(PreferenceNetwork, "to", lambda self, device: judge_devices.append(device.type))
    trainer.evaluator.judge.offload_to_cpu(torch.device("cuda"))
    for owner, name in ((Sampler, "generate"), (VectorModel, "judge")):

        def record_call(*args, name=name, original=getattr(owner, name)):  # noqa: B008
            calls.add((name, judge_devices[-1]))
            return original(*args)

        monkeypatch.setattr(owner, name, record_call)
    trainer.train()
    assert calls == {("generate", "cpu"), ("judge", "cuda")}
    assert judge_devices.count("cuda") == 1 + 3 * 2


@pytest.mark.parametrize("is_preference", [False, True])
def test_dry_run_needs_no_weights_and_writes_nothing(enumerable_model, capsys, is_preference):
    model_config = json.loads((enumerable_model / "config.json").read_text())
    model_config |= {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}
    model_config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "eos_token_id": [0, 3]}
    template = "{% for turn in messages %}ccc{{ turn.content }}{% endfor %}aaa"
    build_letter_tokenizer("abc", chat_template=template).save_pretrained("large")
    Path("large/config.json").write_text(json.dumps(model_config))
    command = (
        build_preference_command("--lora_r=16")
        if is_preference
        else build_train_command("large", "--beta=0.3", prompts=["b"])
    )
    files_before = read_files(".")
    assert main([*command, "--model_name_or_path=large", "--dry_run", "--bf16", "--hub_token=hf_secret"]) == 0
    output = capsys.readouterr().out
    printed_config = yaml.safe_load(output.split("\n\n")[0])
    assert read_files(".") == files_before
    assert "hf_secret" not in output
    assert printed_config["lora_r"] == 16
    if is_preference:
        assert "93 pairs" in output
        assert "15.0 GB" in output
    else:
        assert printed_config["beta"] == 0.3
        assert "'cccbaaa'" in output
        assert "'</s>' (0), 'c' (3)" in output
        assert "16.1 GB" in output
