"""The sampler, the scorer and the model's own forward pass describe one distribution."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mchf_llm.generation import shared_prefix
from mchf_llm.modeling import lm_head, onednn
from mchf_llm.modeling.sequences import PromptCompletion
from tests.tiny import (
    ARCHITECTURES,
    add_random_adapter,
    build_language_model,
    build_policy,
    compute_reference_log_probs,
    pop_gradient,
)

PROMPTS = [(1, 2, 3, 4, 5, 6, 7, 1, 2), (1, 2, 3, 5), (6,), (7, 7, 3, 5)]
PREFIX_TREE_ARCHITECTURES = {"olmo2", "llama", "qwen3", "gemma3_text", "mistral", "gpt2", "diffllama"}


@pytest.fixture(params=["small", "large"])
def model_size(request, monkeypatch):
    """With `large`, a tiny model uses oneDNN, and its vocabulary and its prompts take several blocks."""
    if request.param == "large":
        monkeypatch.setattr(onednn, "MIN_ONEDNN_WEIGHTS", 1)
        monkeypatch.setattr(onednn, "MAX_ONEDNN_ROWS", 10_000)
        monkeypatch.setattr(lm_head, "CPU_BLOCK_SHAPE", (50, 3))
        monkeypatch.setattr(shared_prefix, "CPU_PREFILL_TOKENS", 20)


@cache
def get_adapted_model(architecture):
    """Tests share the model, and so must not modify it."""
    return add_random_adapter(build_language_model(architecture))


def build_adapted_policy(architecture, temperature=1.0, **options):
    return build_policy(get_adapted_model(architecture), temperature=temperature, **options)


@cache
@torch.no_grad()
def compute_expected_log_probs(architecture, sequence, temperature):
    return compute_reference_log_probs(get_adapted_model(architecture), *sequence, temperature)


@cache
def compute_expected_gradient(architecture, sequences, temperature):
    """Return random weights, and the gradient of the weighted sum of the log-probabilities of `sequences`."""
    model, token_count = get_adapted_model(architecture), sum(len(sequence.completion) for sequence in sequences)
    weights = torch.randn(len(sequences), generator=torch.Generator().manual_seed(0)) / token_count
    log_probs = [compute_reference_log_probs(model, *sequence, temperature).sum() for sequence in sequences]
    torch.stack(log_probs).backward(weights)
    return weights, pop_gradient(model)


def sample_sequences(policy, count=6):
    samples = policy.generate(PROMPTS, count, range(len(PROMPTS)))
    return [
        (PromptCompletion(prompt, sample.ids), sample)
        for prompt, group in zip(PROMPTS, samples, strict=True)
        for sample in group
    ]


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampler_scorer_and_forward_pass_agree(architecture, temperature, model_size):
    policy = build_adapted_policy(architecture, temperature)
    assert policy.scorer.uses_prefix_tree == (architecture in PREFIX_TREE_ARCHITECTURES)
    assert (policy.backend.windows is not None) == (architecture in PREFIX_TREE_ARCHITECTURES - {"diffllama"})
    sequences, samples = zip(*sample_sequences(policy), strict=True)
    assert len({len(sample.ids) for sample in samples}) > 2
    with torch.no_grad():
        for sequence, sample, scored in zip(
            sequences, samples, policy.scorer.compute_token_log_probs(sequences), strict=True
        ):
            expected = compute_expected_log_probs(architecture, sequence, temperature)
            torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)
            torch.testing.assert_close(torch.from_numpy(sample.token_log_probs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradients_agree_with_the_forward_pass(architecture, checkpointed, model_size):
    policy = build_adapted_policy(architecture, temperature=0.8)
    sequences = tuple(sequence for sequence, _ in sample_sequences(policy))
    weights, expected = compute_expected_gradient(architecture, sequences, 0.8)
    with policy.scorer.patch_for_backward(checkpointed):
        policy.scorer.compute_log_probs(sequences).backward(weights)
    assert expected.abs().max() > 1e-2
    torch.testing.assert_close(pop_gradient(policy.model), expected, atol=1e-4, rtol=0)


ids = st.lists(st.integers(0, 2), min_size=1, max_size=40).map(tuple)


@pytest.fixture(scope="module", params=["llama", "gemma3_text", "lfm2"])
def small_batch_policy(request):
    return build_adapted_policy(request.param, tokens_per_pass=200)


@given(sequences=st.lists(st.builds(PromptCompletion, ids, ids), min_size=1, max_size=12))
def test_log_probs_are_batch_invariant(small_batch_policy, sequences):
    with torch.no_grad():
        expected = [compute_reference_log_probs(small_batch_policy.model, *sequence).sum() for sequence in sequences]
    torch.testing.assert_close(
        small_batch_policy.scorer.score_completions(sequences), torch.stack(expected), atol=1e-3, rtol=0
    )


def test_a_row_of_many_attention_blocks_is_exact():
    policy = build_adapted_policy("gemma3_text")
    torch.manual_seed(0)
    prompt = tuple(torch.randint(8, (300,)).tolist())
    sequences = [PromptCompletion(prompt, tuple(torch.randint(8, (150,)).tolist())) for _ in range(4)]
    with torch.no_grad():
        for sequence, scored in zip(sequences, policy.scorer.compute_token_log_probs(sequences), strict=True):
            torch.testing.assert_close(scored, compute_reference_log_probs(policy.model, *sequence), atol=1e-4, rtol=0)


def test_the_prompt_runs_once_for_all_its_completions():
    policy = build_policy(add_random_adapter(build_language_model("llama")))
    tokens_read = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens_read.append(ids[0].numel()))
    prompt = (1, 2, 3) * 10
    [samples] = policy.generate([prompt], 8, [0])
    # Finished rows leave the batch.
    assert sum(tokens_read) == len(prompt) + sum(len(sample.ids) - 1 for sample in samples)
    sampled, tokens_read[:] = sum(tokens_read), []
    policy.score_completions([prompt], [[sample.ids for sample in samples]])
    assert len(prompt) < sum(tokens_read) <= sampled
