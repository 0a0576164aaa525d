import json
import math

import pyarrow.parquet as pq
import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from mchf_llm import InputError, MCHFConfig, MCHFTrainer
from mchf_llm.errors import DivergenceError
from mchf_llm.training.losses import LOSSES
from tests.exact import LETTERS, PROMPTS, TEXTS, compute_distribution, compute_total_variation
from tests.judges import compute_reward_log_odds, strongly_cyclic
from tests.tiny import (
    add_random_adapter,
    build_language_model,
    build_letter_tokenizer,
    build_tokenizer,
    compute_reference_log_probs,
)


@pytest.fixture
def trainer_factory(enumerable_model, tmp_path):
    def build_trainer(
        model=enumerable_model, judge=strongly_cyclic, prompts=PROMPTS * 4, name="run", trainer_options=None, **options
    ):
        options = {"num_markov_steps": 2, "max_completion_length": 3, "learning_rate": 2e-3, **options}
        return MCHFTrainer(
            model, judge, MCHFConfig(str(tmp_path / name), **options), prompts, **(trainer_options or {})
        )

    return build_trainer


def read_pool(trainer, step):
    return pq.read_table(trainer.run_directory.get_step_path(step) / "pool.parquet").to_pylist()


def read_adapter_weights(trainer):
    weights = load_file(trainer.run_directory.path / "adapter_model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights) if "lora_B" in name])


def prefer_b(prompt, completions):
    return compute_reward_log_odds(["_" + completion for completion in completions])


def test_run_directory_contains_every_step_and_no_hub_token(trainer_factory, enumerable_model, capsys):
    prompts = Dataset.from_dict({"prompt": TEXTS[1:31]})
    trainer = trainer_factory(judge=prefer_b, prompts=prompts, hub_token="hf_secret", num_train_epochs=3)
    history, directory = trainer.train(), trainer.run_directory.path

    assert [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()] == history
    assert [row["step"] for row in history] == [1, 2]
    last = history[-1]
    assert 0.5 < last["win_rate_low"] < last["win_rate"] < last["win_rate_high"]
    assert last["kl"] > 0.1
    assert 1 <= last["ess"] <= 16
    assert last["seminorm"] == pytest.approx(0, abs=1e-9)
    line = capsys.readouterr().out.splitlines()[-1]
    assert all(word in line for word in ("Step 2", "win rate", "KL", "ESS", "length", "truncated", "repetition"))

    record = json.loads((directory / "run.json").read_text())
    assert (record["format_version"], record["base_model"]) == (1, str(enumerable_model))
    assert record["prompts"] == {"training": 27, "held_out": 3, "too_long": 0}
    held_out = {prompt.source for prompt in trainer.evaluator.prompts}
    assert not held_out & {row["prompt"][0]["content"] for row in read_pool(trainer, 1)}
    assert not any(b"hf_secret" in file.read_bytes() for file in directory.rglob("*") if file.is_file())

    assert (directory / "adapter_model.safetensors").read_bytes() == (
        directory / "step-2/adapter_model.safetensors"
    ).read_bytes()
    assert AutoTokenizer.from_pretrained(directory)("cab")["input_ids"] == [3, 1, 2]
    reference = compute_distribution(AutoModelForCausalLM.from_pretrained(enumerable_model), "cab")
    assert (
        compute_total_variation(
            compute_distribution(AutoPeftModelForCausalLM.from_pretrained(directory), "cab"), reference
        )
        > 0.2
    )


def test_kl_and_win_rate_match_exact_values(trainer_factory, enumerable_model):
    trainer_options = {"eval_dataset": ["bb", "ca"]}
    trainer = trainer_factory(
        judge=prefer_b,
        trainer_options=trainer_options,
        num_markov_steps=1,
        num_eval_generations=1500,
        num_train_epochs=4,
    )
    [metrics] = trainer.train()
    base = AutoModelForCausalLM.from_pretrained(enumerable_model)
    distributions = [
        (compute_distribution(base, prompt), compute_distribution(trainer.model, prompt)) for prompt in ("bb", "ca")
    ]
    win_probabilities = torch.tensor(prefer_b("", TEXTS)).double().sigmoid()
    assert metrics["kl"] == pytest.approx(
        sum(float(new @ (new / old).log()) for old, new in distributions) / 2, abs=0.05
    )
    assert metrics["judge_score"] == pytest.approx(
        sum(float(old @ win_probabilities.logit() @ new) for old, new in distributions) / 2, abs=0.1
    )
    assert metrics["win_rate"] == pytest.approx(
        sum(float(old @ win_probabilities @ new) for old, new in distributions) / 2, abs=0.02
    )


def test_pool_stores_sampled_ids_and_exact_log_probs(trainer_factory):
    # The text "a b" tokenizes to different ids than the token it was decoded from, which exposes retokenization.
    tokenizer = build_tokenizer(["a", "b", "a b"])
    model = build_language_model(vocabulary=4)
    trainer = trainer_factory(
        model, prefer_b, ["a b", "b"], trainer_options={"processing_class": tokenizer}, temperature=0.7
    )
    trainer.train()
    reference = build_language_model(vocabulary=4)
    rows = read_pool(trainer, 2)
    assert any(3 in ids for row in rows for ids in row["completion_ids"])
    for first, row in zip(read_pool(trainer, 1), rows, strict=True):
        scores = [
            compute_reference_log_probs(reference, row["prompt_ids"], ids, 0.7).sum().item()
            for ids in row["completion_ids"]
        ]
        assert row["log_reference"] == pytest.approx(scores, abs=1e-4)
        assert row["completion_ids"][8:] == first["completion_ids"][8:]
        mixture = (torch.tensor(row["log_policy"]).exp() + torch.tensor(scores).exp()) / 2
        assert row["log_proposal"] == pytest.approx(mixture.log().tolist(), abs=1e-4)
        assert row["utility"] == (prefer_b("", row["completions"]) / 0.5).tolist()
        assert sum(row["weights"]) == pytest.approx(1)


def test_stop_token_is_trained_when_it_equals_pad_token(trainer_factory):
    def prefer_empty_completion(prompt, completions):
        return -2.0 * compute_reward_log_odds(["_b" if completion else "" for completion in completions])

    trainer = trainer_factory(judge=prefer_empty_completion, prompts=["cab"] * 32, num_markov_steps=1)
    before = compute_distribution(trainer.model, "cab")[0]
    trainer.train()
    assert before < 0.2
    assert compute_distribution(trainer.model, "cab")[0] > 0.5


def test_dropout_is_disabled_so_first_update_starts_from_reference(trainer_factory, monkeypatch):
    gaps = []

    def record_gap(log_policy, batch):
        gaps.append(float((log_policy.detach() - batch.log_reference).abs().max()))
        return LOSSES["regression"](log_policy, batch)

    monkeypatch.setitem(LOSSES, "listwise", record_gap)
    model = build_language_model(vocabulary=4, attention_dropout=0.5).train()
    trainer_options = {"processing_class": build_letter_tokenizer(LETTERS), "peft_config": LoraConfig(lora_dropout=0.5)}
    trainer_factory(model, trainer_options=trainer_options, num_markov_steps=1).train()
    assert gaps[0] < 1e-4 < gaps[1]


@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
        {"per_device_train_batch_size": 8, "tokens_per_pass": 1},
        {"per_device_train_batch_size": 8, "cache_tokens": 50, "activation_checkpointing": True},
    ],
)
def test_memory_options_do_not_change_the_adapter(trainer_factory, options):
    sgd_options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    baseline = trainer_factory(name="baseline", per_device_train_batch_size=8, **sgd_options)
    baseline.train()
    split = trainer_factory(name="split", **sgd_options, **options)
    split.train()
    assert read_adapter_weights(baseline).abs().max() > 1e-3
    torch.testing.assert_close(read_adapter_weights(split), read_adapter_weights(baseline), atol=1e-6, rtol=0)


@pytest.mark.parametrize("proposal", ["mixture", "policy", "reference"])
def test_prompt_first_used_in_a_later_step_gets_reference_completions(trainer_factory, proposal):
    options = {"judge": prefer_b, "prompts": TEXTS[1:7], "proposal": proposal, "learning_rate": 0.02}
    baseline = trainer_factory(name="baseline", num_markov_steps=1, **options)
    baseline.train()
    reference_completions = {row["prompt_index"]: row["completions"][-8:] for row in read_pool(baseline, 1)}
    rotating = trainer_factory(name="rotating", num_markov_steps=3, prompts_per_step=4, **options)
    rotating.train()
    pools = [read_pool(rotating, step) for step in (1, 2, 3)]
    assert sorted(row["prompt_index"] for pool in pools for row in pool) == sorted(2 * list(range(6)))
    for row in pools[1] + pools[2]:
        assert (
            row["reference_completions" if proposal == "policy" else "completions"][-8:]
            == reference_completions[row["prompt_index"]]
        )
        assert row["log_policy"] != row["log_reference"]


def test_sft_adapter_becomes_part_of_the_reference_model(trainer_factory, enumerable_model, tmp_path):
    sft = add_random_adapter(AutoModelForCausalLM.from_pretrained(enumerable_model))
    sft.save_pretrained(tmp_path / "sft")
    assert (
        compute_total_variation(
            compute_distribution(sft, "cab"),
            compute_distribution(AutoModelForCausalLM.from_pretrained(enumerable_model), "cab"),
        )
        > 0.1
    )
    trainer = trainer_factory(tmp_path / "sft")
    trainer.train()
    with trainer.policy.as_reference():
        assert (
            compute_total_variation(compute_distribution(trainer.model, "cab"), compute_distribution(sft, "cab")) < 1e-5
        )
    reloaded = AutoPeftModelForCausalLM.from_pretrained(trainer.run_directory.get_step_path(2))
    assert (
        compute_total_variation(compute_distribution(reloaded, "cab"), compute_distribution(trainer.model, "cab"))
        < 1e-5
    )
    assert json.loads(trainer.run_directory.record_path.read_text())["starting_adapter"] == str(tmp_path / "sft")


def test_existing_untrained_adapter_is_trained_in_place(trainer_factory, enumerable_model):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(enumerable_model), LoraConfig(r=2))
    trainer = trainer_factory(model)
    trainer.train()
    assert trainer.model is model
    assert read_adapter_weights(trainer).any()
    assert not trainer.run_directory.reference_model_path.exists()


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["lm_head"]}, {"modules_to_save": ["norm"]}, {"init_lora_weights": False}],
)
def test_adapter_that_changes_the_reference_or_the_head_is_rejected(trainer_factory, options):
    with pytest.raises(InputError, match=r"only LoRA weights|a zero update"):
        trainer_factory(trainer_options={"peft_config": LoraConfig(**options)})


@pytest.mark.parametrize(("architecture", "bf16"), [("lfm2", False), ("gpt2", False), ("gemma3_text", True)])
def test_other_architectures_and_bfloat16_learn(trainer_factory, tmp_path, architecture, bf16):
    build_language_model(architecture, vocabulary=4).save_pretrained(tmp_path / "model")
    build_letter_tokenizer(LETTERS).save_pretrained(tmp_path / "model")
    trainer_options = {"eval_dataset": ["bba", "ca"]}
    trainer = trainer_factory(
        tmp_path / "model", prefer_b, PROMPTS * 24, trainer_options=trainer_options, bf16=bf16, num_eval_generations=100
    )
    assert trainer.train()[-1]["win_rate"] > 0.56


def test_non_finite_loss_raises_before_any_weights_are_saved(trainer_factory, monkeypatch):
    monkeypatch.setitem(LOSSES, "listwise", lambda log_policy, batch: log_policy.sum(-1) * math.nan)
    trainer = trainer_factory()
    with pytest.raises(DivergenceError, match="diverged"):
        trainer.train()
    assert not list(trainer.run_directory.path.rglob("*.safetensors"))


def test_logged_steps_increase_across_markov_steps(trainer_factory):
    logged = []

    class LogRecorder(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.append((state.global_step, logs))

    trainer_factory(trainer_options={"callbacks": [LogRecorder()]}, logging_steps=1).train()
    assert [step for step, logs in logged if "loss" in logs] == [1, 2, 3, 4]
    assert [(step, logs["chain/step"]) for step, logs in logged if "chain/kl" in logs] == [(2, 1), (4, 2)]
