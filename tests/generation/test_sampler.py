"""Samples follow the model's distribution at the temperature, whatever the checkpoint or the batch."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from mchf_llm.data.chat import encode_prompts
from mchf_llm.errors import InputError
from mchf_llm.policy.prompts import encode_and_filter_prompts
from tests.exact import LETTERS, TEXTS, compute_distribution, compute_total_variation
from tests.tiny import add_random_adapter, build_language_model, build_letter_tokenizer, build_policy


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_a_checkpoints_own_generation_config_is_not_inherited(enumerable_model, temperature):
    model = AutoModelForCausalLM.from_pretrained(enumerable_model)
    model.generation_config.update(do_sample=True, top_k=2, top_p=0.5, repetition_penalty=3.0, temperature=0.1)
    policy = build_policy(model, 3, temperature, build_letter_tokenizer(LETTERS))
    [samples] = policy.generate(encode_prompts(policy.tokenizer, ["cab"]), 20_000, [0])
    counts = Counter(policy.decode(sample.ids) for sample in samples)
    observed = torch.tensor([counts[text] for text in TEXTS]) / len(samples)
    assert compute_total_variation(observed, compute_distribution(model, "cab", temperature)) < 0.025


def test_any_stop_token_ends_a_completion_and_is_scored():
    model = build_language_model()
    model.generation_config.eos_token_id = [5, 6]
    policy = build_policy(model)
    [samples] = policy.generate([(1, 2)], 200, [0])
    assert {sample.ids[-1] for sample in samples if policy.is_finished(sample.ids)} == {0, 5, 6}
    for sample in samples:
        assert not {0, 5, 6} & set(sample.ids[:-1])
        assert (
            len(sample.token_log_probs)
            == len(sample.ids)
            == len(policy.decode(sample.ids)) + policy.is_finished(sample.ids)
        )
        assert policy.is_finished(sample.ids) or len(sample.ids) == 12


@pytest.mark.parametrize("cache_tokens", [1, 70, 250])
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2", "lfm2"])
def test_samples_are_batch_invariant(architecture, cache_tokens):
    model, prompts = build_language_model(architecture), [(1, 2, 3, 4, 5, 6) * 2, (7,), (3, 3)]
    together = build_policy(model).generate(prompts, 12, [7, 8, 9])
    apart = build_policy(model, cache_tokens=cache_tokens).generate(prompts, 12, [7, 8, 9])
    assert [[sample.ids for sample in group] for group in together] == [
        [sample.ids for sample in group] for group in apart
    ]


def test_the_reference_model_is_the_same_weights_with_the_adapter_off():
    expected = build_policy(build_language_model()).score_completions([(1, 2)], [[(3, 4, 0)]])
    policy = build_policy(add_random_adapter(build_language_model()))
    with policy.as_reference():
        assert torch.equal(policy.score_completions([(1, 2)], [[(3, 4, 0)]]), expected)
    assert not torch.allclose(policy.score_completions([(1, 2)], [[(3, 4, 0)]]), expected, atol=0.01)


def test_merging_the_adapter_for_decoding_leaves_the_model_unchanged(monkeypatch):
    monkeypatch.setattr("mchf_llm.modeling.onednn.MIN_ONEDNN_WEIGHTS", 1)
    model = add_random_adapter(build_language_model())
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    build_policy(model).generate([(1, 2)], 4, [0])
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not any("forward" in vars(module) for module in model.modules())


def test_float32_weights_can_be_sampled_in_bfloat16(monkeypatch):
    monkeypatch.setattr("mchf_llm.modeling.onednn.MIN_ONEDNN_WEIGHTS", 1)
    policy = build_policy(add_random_adapter(build_language_model()), dtype=torch.bfloat16)
    [samples] = policy.generate([(1, 2)], 4, [0])
    assert policy.score_samples([(1, 2)], [samples])[0].tolist() == pytest.approx(
        [d.log_prob for d in samples], abs=0.5
    )


def test_in_bfloat16_both_sides_of_a_ratio_come_from_the_scorer():
    policy = build_policy(build_language_model().bfloat16(), max_completion_length=40)
    prompts = [(1, 2, 3), (4, 5, 6, 7, 1)]
    samples = policy.generate(prompts, 16, [0, 1])
    log_proposal = policy.score_samples(prompts, samples)
    assert log_proposal.dtype == torch.float32
    assert torch.equal(
        log_proposal, policy.score_completions(prompts, [[sample.ids for sample in group] for group in samples])
    )
    assert not torch.equal(log_proposal, torch.tensor([[sample.log_prob for sample in group] for group in samples]))


def test_a_template_gets_no_second_bos_and_never_sees_a_completion():
    # Once a completion follows, this template drops the "gg" that opens the assistant's turn.
    template = "<s>{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}gg{% endif %}"
    assert encode_prompts(build_letter_tokenizer(bos=True, chat_template=template), ["ab"]) == [(8, 1, 2, 7, 7)]
    assert encode_prompts(build_letter_tokenizer(bos=True), ["ab"]) == [(8, 1, 2)]


def test_long_prompts_are_skipped_and_counted(caplog):
    policy = build_policy(build_language_model(max_position_embeddings=16))
    assert [prompt.source for prompt in encode_and_filter_prompts(policy, ["abcd", "abcde"], None, "training")] == [
        "abcd"
    ]
    assert "Skipped 1 of 2 training prompts: over 4 tokens" in caplog.text
    with pytest.raises(InputError, match="every training prompt is over 3 tokens, which is max_prompt_length"):
        encode_and_filter_prompts(policy, ["abcd"], 3, "training")
