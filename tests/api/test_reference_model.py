"""The reference model is the one that the user passed: tied embeddings, adapter names and quantized weights."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from mchf_llm import DPOTrainer, InputError, MCHFConfig, MCHFTrainer, export
from mchf_llm.policy.reference import ReferenceModel
from tests.api.test_pinning import PROMPTS, train_run
from tests.judges import bradley_terry
from tests.tiny import build_language_model, build_letter_tokenizer


def assert_same_logits(actual, expected):
    input_ids = torch.tensor([[1, 2, 3, 4]])
    torch.testing.assert_close(*(model.eval()(input_ids).logits for model in (actual, expected)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [1, 2]},
    ],
)
def test_merging_into_tied_embeddings_preserves_the_outputs(options):
    build_language_model(tie_word_embeddings=True).save_pretrained("base")
    build_letter_tokenizer().save_pretrained("base")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), LoraConfig(task_type="CAUSAL_LM", **options))
    for weight in adapted.parameters():
        weight.data += 0.1 * weight.requires_grad * torch.randn_like(weight)
    adapted.save_pretrained("sft")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(export("sft", "merged")), adapted)
    train_run("sft")
    assert_same_logits(AutoModelForCausalLM.from_pretrained("run/starting-model"), adapted)
    export("run", "trained")


@pytest.mark.parametrize("trainer_class", [MCHFTrainer, DPOTrainer])
def test_adapter_with_another_name_is_saved_loadably(enumerable_model, trainer_class):
    config = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(enumerable_model), config, adapter_name="policy")
    args = MCHFConfig("run", num_markov_steps=1, max_completion_length=3, learning_rate=1e-2)
    trainer_class(model, bradley_terry, args, PROMPTS).train()
    loaded = AutoPeftModelForCausalLM.from_pretrained("run/step-1")
    assert any(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)
    input_ids = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(loaded(input_ids).logits, model.eval()(input_ids).logits)


def test_weights_without_a_backward_pass_are_rejected():
    model = build_language_model()
    model.is_quantized = True
    model.hf_quantizer = SimpleNamespace(is_trainable=False, quantization_config=SimpleNamespace(quant_method="mxfp4"))
    with pytest.raises(InputError, match="quant_method='mxfp4', which has no backward pass"):
        train_run(model, tokenizer=build_letter_tokenizer())


@pytest.mark.parametrize("is_for_training", [True, False])
def test_mxfp4_checkpoint_is_dequantized_for_training(enumerable_model, monkeypatch, is_for_training):
    config = json.loads((enumerable_model / "config.json").read_text())
    Path("config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    load_options = {}

    def record_options(*args, **options):
        load_options.update(options)
        return build_language_model()

    monkeypatch.setattr("mchf_llm.policy.base_model.load_model", record_options)
    ReferenceModel(".", torch.float32, build_letter_tokenizer(), is_for_training=is_for_training)
    assert getattr(load_options.get("quantization_config"), "dequantize", False) == is_for_training
