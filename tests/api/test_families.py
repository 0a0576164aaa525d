"""Current model families, multimodal checkpoints, mixtures of experts, and the SFT adapters that are made on them."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mchf_llm import DPOTrainer, InputError, MCHFConfig, MCHFTrainer, RLOOTrainer, export
from mchf_llm.cli.main import main
from mchf_llm.generation.static_sampler import StaticSampler
from mchf_llm.modeling.memory import choose_cache_tokens, choose_tokens_per_pass
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.patching import find_transformer_layers
from mchf_llm.modeling.sequences import PromptCompletion
from mchf_llm.policy.reference import ReferenceModel
from tests.commands import build_train_command
from tests.families import FAMILIES, save_family_checkpoint
from tests.judges import bradley_terry
from tests.tiny import build_letter_tokenizer, build_policy, compute_reference_log_probs

DOCS_PAGE = Path(__file__).parents[2] / "docs/models.md"
PROMPTS = ["ab", "cab", "ba"]
SEQUENCE = PromptCompletion((1, 2, 3), (4, 5, 6, 7, 1, 0))


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Plotting takes longer than training these models."""
    monkeypatch.setattr("mchf_llm.api.trainers.write_report", lambda directory: None)


def train_steps(model, step_count=1, trainer_class=MCHFTrainer, tokenizer=None, **options):
    options = {"max_completion_length": 3, "num_generations": 4, "learning_rate": 1e-2, "lora_r": 2} | options
    args = MCHFConfig("run", num_markov_steps=step_count, num_train_epochs=1, disable_tqdm=True, **options)
    trainer = trainer_class(model, bradley_terry, args, PROMPTS, processing_class=tokenizer)
    trainer.train()
    return trainer


@torch.no_grad()
def compute_log_probs(model):
    return compute_reference_log_probs(model.eval(), *SEQUENCE)


def score_policy(policy):
    return policy.scorer.score_tokens([SEQUENCE])[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def load_complete_model(family, directory):
    model, report = FAMILIES[family].model_class.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values())
    assert model.config.architectures == [FAMILIES[family].class_name]
    return model


def get_vision_weights(model):
    return {name: weight for name, weight in model.state_dict().items() if "vision" in name or "visual" in name}


def get_expert_keys(directory):
    return {key for key in load_file(f"{directory}/model.safetensors") if ".experts." in key}


def save_sft_adapter(model, tokenizer=None, **options):
    """Return `model` with an adapter that changes its outputs."""
    options = {"target_modules": ["q_proj", "o_proj"], "task_type": "CAUSAL_LM", "r": 2} | options
    adapted = get_peft_model(model, LoraConfig(**options))
    for weight in adapted.parameters():
        weight.data += 0.1 * weight.requires_grad * torch.randn_like(weight)
    adapted.save_pretrained("sft")
    (tokenizer or build_letter_tokenizer()).save_pretrained("sft")
    return adapted


def assert_adapter_trains_and_exports(family, expected):
    """`expected` has the log-probabilities of the adapter in `sft`."""
    assert_close(compute_log_probs(load_complete_model(family, export("sft", "merged"))), expected)
    train_steps("sft")
    assert_close(compute_log_probs(load_complete_model(family, "run/starting-model")), expected)
    trained = score_policy(train_steps("sft", 2).policy)
    assert_close(compute_log_probs(load_complete_model(family, export("run", "exported"))), trained)


@pytest.mark.parametrize("family", FAMILIES)
def test_family_trains_resumes_exports_and_loads_in_its_own_class(family, monkeypatch):
    base = save_family_checkpoint(family)
    initial, vision_weights = compute_log_probs(base), get_vision_weights(base)
    first_step = score_policy(train_steps("base").policy)
    trainer = train_steps("base", 2)
    trained = score_policy(trainer.policy)
    assert (trained - first_step).abs().max() > 1e-3
    assert (trained - initial).abs().max() > 1e-3
    with trainer.policy.as_reference():
        assert_close(score_policy(trainer.policy), initial)
    # DDP fails on a trainable weight without a gradient.
    assert not [name for name, weight in trainer.model.named_parameters() if weight.requires_grad and not weight.any()]
    assert (
        len(find_transformer_layers(trainer.policy.network.backbone)) == base.config.get_text_config().num_hidden_layers
    )

    assert_close(compute_log_probs(PeftModel.from_pretrained(base, "run", strict_adapter_check="error")), trained)
    exported = load_complete_model(family, export("run", "exported"))
    assert_close(compute_log_probs(exported), trained)
    torch.testing.assert_close(get_vision_weights(exported), vision_weights, atol=0, rtol=0)
    assert Path("exported/preprocessor_config.json").exists() == bool(vision_weights)

    monkeypatch.setattr(Network, "prefers_varlen", True)
    for choose_tokens in (choose_cache_tokens, choose_tokens_per_pass):
        assert choose_tokens(trainer.policy.network.config, torch.bfloat16, free_bytes=2**30) > 0
    policy = build_policy(trainer.model, max_completion_length=6)
    assert (type(policy.backend) is StaticSampler) == FAMILIES[family].has_fast_paths
    assert_close(score_policy(policy), trained)
    for sample in policy.generate([SEQUENCE.prompt], 2, [0])[0]:
        expected = compute_reference_log_probs(exported, SEQUENCE.prompt, sample.ids)
        assert_close(torch.from_numpy(sample.token_log_probs), expected)


def test_docs_list_the_tested_families():
    rows = re.findall(r"^\| (.*) \| `(\w+)` \| \w+ \| (\w+) \|$", DOCS_PAGE.read_text(), re.MULTILINE)
    assert rows == [(name, f.class_name, "yes" if f.has_fast_paths else "no") for name, f in FAMILIES.items()]


@pytest.mark.parametrize("family", ["Qwen3.5", pytest.param("Gemma 3", marks=pytest.mark.extended)])
def test_run_of_an_earlier_release_resumes_and_exports(family, monkeypatch):
    vision_weights = get_vision_weights(save_family_checkpoint(family))
    with monkeypatch.context() as patch:
        patch.setattr("mchf_llm.policy.base_model.get_auto_class", lambda config: AutoModelForCausalLM)
        patch.setattr("mchf_llm.policy.reference.restrict_lora_targets", lambda config, model: config)
        train_steps("base")
    record = json.loads(Path("run/run.json").read_text())
    del record["auto_class"]
    Path("run/run.json").write_text(json.dumps(record))
    train_steps("base", 2)
    trained, exported = score_policy(train_steps("base", 3).policy), load_complete_model(family, export("run", "out"))
    assert_close(compute_log_probs(exported), trained)
    torch.testing.assert_close(get_vision_weights(exported), vision_weights)


def test_adapter_is_never_loaded_on_the_text_only_class_without_effect():
    save_family_checkpoint("Qwen3.5")
    # AutoTokenizer would add Qwen's special tokens, and PEFT would then resize the embeddings.
    trained = score_policy(train_steps("base", tokenizer=build_letter_tokenizer()).policy)
    assert_close(compute_log_probs(AutoPeftModelForCausalLM.from_pretrained("run")), trained)
    with pytest.raises(ValueError, match=r"target_modules|Target modules|excluded"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "run")


def test_loaded_model_gets_the_same_targets_in_a_second_trainer():
    model, args = save_family_checkpoint("Gemma 3"), MCHFConfig("run")
    first, second = (MCHFTrainer(model, bradley_terry, args, PROMPTS).policy.get_adapter_weights() for _ in range(2))
    assert first.keys() == second.keys()


def test_checkpoint_without_its_vision_weights_loads_as_text():
    expected = compute_log_probs(save_family_checkpoint("Qwen3.5"))
    weights = {key: weight for key, weight in load_file("base/model.safetensors").items() if "visual" not in key}
    Path("base/model.safetensors").unlink()
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    assert_close(compute_log_probs(ReferenceModel("base", torch.float32).model), expected)


def test_chat_template_of_the_processor_is_used():
    save_family_checkpoint("Mistral 3")
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": "g{{ messages[0].content }}"}))
    tokenizer = ReferenceModel("base", torch.float32).tokenizer
    assert tokenizer.apply_chat_template([{"role": "user", "content": "ab"}], tokenize=False) == "gab"


def test_dry_run_accepts_a_multimodal_checkpoint(capsys):
    save_family_checkpoint("Gemma 4")
    assert main(build_train_command("base", "--dry_run")) == 0
    assert "frozen weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "trainer_class"), [("Gemma 3", DPOTrainer), ("Qwen3-VL", RLOOTrainer), ("Llama 4", DPOTrainer)]
)
def test_baselines_train_multimodal_checkpoints(family, trainer_class):
    base = save_family_checkpoint(family)
    initial, trained = compute_log_probs(base), score_policy(train_steps("base", trainer_class=trainer_class).policy)
    assert (trained - initial).abs().max() > 1e-3
    assert_close(compute_log_probs(PeftModel.from_pretrained(base, "run")), trained)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Qwen3.5", {"target_modules": "all-linear"}),
        ("Gemma 3", {"modules_to_save": ["lm_head"]}),
    ],
)
def test_sft_adapter_of_the_own_class_trains_and_exports(family, options):
    assert_adapter_trains_and_exports(
        family, compute_log_probs(save_sft_adapter(save_family_checkpoint(family), **options))
    )


@pytest.mark.parametrize("family", ["Qwen3.5", "Llama 4"])
def test_sft_adapter_of_the_text_only_class_keeps_the_vision_tower(family):
    vision_weights = get_vision_weights(save_family_checkpoint(family))
    adapted = save_sft_adapter(AutoModelForCausalLM.from_pretrained("base"), modules_to_save=["lm_head"])
    assert_adapter_trains_and_exports(family, compute_log_probs(adapted))
    torch.testing.assert_close(get_vision_weights(load_complete_model(family, "exported")), vision_weights)


@pytest.mark.parametrize(
    ("family", "size", "options"),
    [
        ("Llama 3", 16, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("Qwen3", 10, {"trainable_token_indices": [8, 9]}),
        ("Gemma 3", 10, {"trainable_token_indices": [8, 9]}),
    ],
)
def test_sft_adapter_with_added_tokens_trains_and_exports(family, size, options):
    base = save_family_checkpoint(family)
    base.resize_token_embeddings(size)
    adapted = save_sft_adapter(base, build_letter_tokenizer("abcdefghi"), **options)
    assert_adapter_trains_and_exports(family, compute_log_probs(adapted))
    assert len(AutoTokenizer.from_pretrained("exported")) == 10


def test_adapter_on_fused_experts_trains_from_an_sft_adapter():
    adapted = save_sft_adapter(save_family_checkpoint("Qwen3-MoE"), target_modules="all-linear")
    expected = compute_log_probs(adapted)
    trainer = train_steps("sft", lora_target_modules=["gate_proj", "up_proj", "down_proj"])
    assert_close(compute_log_probs(load_complete_model("Qwen3-MoE", "run/starting-model")), expected)
    exported = load_complete_model("Qwen3-MoE", export("run", "exported"))
    assert_close(compute_log_probs(exported), score_policy(trainer.policy))


@pytest.mark.parametrize("family", ["Qwen3-MoE", "Llama 4"])
def test_qlora_quantizes_experts_and_not_the_vision_tower(family):
    base = save_family_checkpoint(family)
    for step_count in (1, 2):
        trainer = train_steps("base", step_count, load_in_4bit=True)
    assert {weight.dtype for name, weight in trainer.model.named_parameters() if ".experts." in name} == {torch.uint8}
    trained, exported = score_policy(trainer.policy), load_complete_model(family, export("run", "exported"))
    assert_close(compute_log_probs(exported), trained)
    torch.testing.assert_close(get_vision_weights(exported), get_vision_weights(base), atol=0, rtol=0)
    assert get_expert_keys("exported") == get_expert_keys("base")


def test_qlora_rejects_an_adapter_on_fused_experts():
    save_family_checkpoint("Qwen3-MoE")
    with pytest.raises(InputError, match=r"load_in_4bit, the fused experts model\.layers\.0\.mlp\.experts cannot"):
        train_steps("base", load_in_4bit=True, lora_target_modules=["q_proj", "down_proj"])
