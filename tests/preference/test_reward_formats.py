"""Variants of other trainers' checkpoint formats. `test_contract.py` covers one checkpoint of each format."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification

from mchf_llm import InputError, load_preference_model
from tests.preference.judge_factories import (
    CHAT_TEMPLATE,
    build_chat_reward_model,
    build_gpm,
    build_llama_factory_reward_model,
    build_model,
    build_openrlhf_reward_model,
    save_tokenizer,
    subtract_rewards,
    update_config,
)

PROMPT, PAIR = "your turn", ["rock", "we play paper\n"]


def assert_log_odds_match(source, compute_expected, **options):
    actual = load_preference_model(source, **options).utilities(PROMPT, PAIR)[0, 1]
    with torch.no_grad():
        expected = float(compute_expected(PROMPT, *PAIR))
    assert abs(expected) > 1e-3
    assert float(actual) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(partial(build_openrlhf_reward_model, prefix="reward_head"), id="openrlhf with a prefix"),
        pytest.param(partial(build_openrlhf_reward_model, chat_template=None), id="openrlhf without a template"),
        pytest.param(partial(build_openrlhf_reward_model, chat_template=CHAT_TEMPLATE + "]"), id="openrlhf adds eos"),
        pytest.param(build_llama_factory_reward_model, id="llama-factory full"),
        pytest.param(partial(build_gpm, normalize=False), id="gpm without normalization"),
    ],
)
def test_log_odds_match_the_trainer(tmp_path, build):
    assert_log_odds_match(*build(tmp_path, None))


@pytest.mark.parametrize("prefix", ["score", "value_head"])
def test_intermediate_openrlhf_checkpoint_needs_no_prefix(tmp_path, prefix):
    source, compute_expected = build_openrlhf_reward_model(tmp_path, None, prefix)
    update_config(tmp_path, value_head_prefix=None)
    assert_log_odds_match(source, compute_expected)


@pytest.mark.parametrize(
    ("build", "stem", "filename"),
    [
        (build_openrlhf_reward_model, "model", "pytorch_model.bin"),
        (build_llama_factory_reward_model, "value_head", "value_head.bin"),
    ],
)
def test_head_loads_from_a_bin_file(tmp_path, build, stem, filename):
    source, compute_expected = build(tmp_path, None)
    torch.save(load_file(tmp_path / f"{stem}.safetensors"), tmp_path / filename)
    (tmp_path / f"{stem}.safetensors").unlink()
    assert_log_odds_match(source, compute_expected)
    (tmp_path / filename).write_text("not a checkpoint")
    with pytest.raises(InputError, match=f"{filename} is not a state dict"):
        load_preference_model(source)


def test_missing_or_misshapen_head_raises(tmp_path):
    build_openrlhf_reward_model(tmp_path, None)
    update_config(tmp_path, value_head_prefix="other")
    with pytest.raises(InputError, match=r"has no other\.weight"):
        load_preference_model(tmp_path)
    build_llama_factory_reward_model(tmp_path, None)
    save_file({"v_head.summary.weight": torch.ones(1, 16)}, tmp_path / "value_head.safetensors")
    with pytest.raises(InputError, match=r"shape \(1, 16\); expected \(1, 32\)"):
        load_preference_model(tmp_path)


def test_gpm_warns_until_normalize_is_set(tmp_path, caplog):
    source, compute_expected = build_gpm(tmp_path, None)
    assert_log_odds_match(source, compute_expected, normalize=True)
    assert "assuming" not in caplog.text
    load_preference_model(source)
    assert "assuming `normalize: true`" in caplog.text


def save_encoder_adapter(directory, architecture, label_count=1, base_label_count=None, modules_to_save=None):
    """Only the base model has a tokenizer. With `base_label_count`, it is itself a classifier."""
    tokenizer = save_tokenizer(directory / "base", None, pairs=True)
    auto_class = AutoModelForSequenceClassification if base_label_count else AutoModel
    base = build_model(auto_class, architecture, tokenizer, num_labels=base_label_count or 2, pad_token_id=0)
    base.save_pretrained(directory / "base")
    model = AutoModelForSequenceClassification.from_pretrained(
        directory / "base", num_labels=label_count, ignore_mismatched_sizes=True
    )
    options = {"target_modules": ["query", "q_lin", "query_proj"], "modules_to_save": modules_to_save}
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, **options)).eval()
    model.save_pretrained(directory)

    def compute_reward(prompt, completion):
        [logits] = model(**tokenizer([prompt], [completion], return_tensors="pt")).logits
        return logits[0] if label_count == 1 else logits.softmax(0)[1].logit()

    return directory, subtract_rewards(compute_reward)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("bert", {}),
        ("bert", {"label_count": 2}),
        ("bert", {"base_label_count": 3}),
        ("roberta", {}),
        ("distilbert", {}),
        ("deberta-v2", {"modules_to_save": ["pooler"]}),
    ],
)
def test_encoder_adapter_matches_the_peft_model(tmp_path, architecture, options):
    assert_log_odds_match(*save_encoder_adapter(tmp_path, architecture, **options), label="LABEL_1")


def test_adapter_that_did_not_save_a_random_pooler_raises(tmp_path):
    save_encoder_adapter(tmp_path, "deberta-v2")
    with pytest.raises(InputError, match=r"pooler\.dense.* modules_to_save"):
        load_preference_model(tmp_path)


def test_adapter_without_head_weights_raises(tmp_path):
    build_chat_reward_model(tmp_path, None, as_adapter=True)
    path = tmp_path / "adapter_model.safetensors"
    save_file({key: weight.clone() for key, weight in load_file(path).items() if "score" not in key}, path)
    with pytest.raises(InputError, match="no `score` or `classifier` weights"):
        load_preference_model(tmp_path)
