"""In bfloat16, the GPU paths are as close to a float32 forward pass as the model's own bfloat16 pass is."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch

from mchf_llm.generation.static_sampler import StaticSampler
from mchf_llm.modeling.sequences import flatten_groups
from tests.tiny import add_random_adapter, build_language_model, build_policy, compute_reference_log_probs, pop_gradient

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.04}
ARCHITECTURES = {
    "llama": SIZES,
    "qwen3": SIZES | {"head_dim": 128},
    "olmo2": SIZES | {"num_key_value_heads": 4},
    "gemma3_text": SIZES | {"sliding_window": 24},
    "mistral": SIZES | {"sliding_window": 24},
}
PROMPTS = [tuple(range(1, length + 1)) for length in (1, 7, 30, 150)] + [(5, 9) * n for n in range(1, 12)]
MAX_ERROR_RATIO = 2


def build_models(architecture, **options):
    """Return a bfloat16 policy whose cache needs refills, and the same weights in float32."""
    model = build_language_model(architecture, vocabulary=1000, **ARCHITECTURES[architecture]).bfloat16()
    model.generation_config.eos_token_id = list(range(25))
    model = add_random_adapter(model).cuda()
    float32_model = deepcopy(model).float()
    return build_policy(model, max_completion_length=80, cache_tokens=9000, **options), float32_model


def generate_sequences(policy):
    groups = policy.generate(PROMPTS, 8, range(len(PROMPTS)))
    sequences = flatten_groups(PROMPTS, [[completion.ids for completion in group] for group in groups])
    return sequences[::3], [completion for group in groups for completion in group][::3]


def assert_agreement(policy, float32_model):
    adapter_states = [(nullcontext, nullcontext), (policy.as_reference, float32_model.disable_adapter)] * 2
    for select_weights, select_float32_weights in adapter_states[:3]:
        with select_weights(), select_float32_weights(), torch.no_grad():
            sequences, completions = generate_sequences(policy)
            expected, standard = (
                torch.cat([compute_reference_log_probs(model, *sequence) for sequence in sequences])
                for model in (float32_model, policy.model)
            )
            sampled = torch.cat([torch.from_numpy(completion.token_log_probs) for completion in completions]).cuda()
            scored = torch.cat(policy.scorer.compute_token_log_probs(sequences))
        errors = [float((actual - expected).abs().mean()) for actual in (standard, sampled, scored)]
        print("mean error of the model's own pass, the sampler and the scorer:", errors)
        assert len({len(completion.ids) for completion in completions}) > 10
        assert max(errors[1:]) < MAX_ERROR_RATIO * errors[0]

    for activation_checkpointing in (False, True):
        sum(compute_reference_log_probs(float32_model, *sequence).sum() for sequence in sequences).backward()
        with policy.scorer.patch_for_backward(activation_checkpointing):
            policy.scorer.compute_log_probs(sequences).sum().backward()
        expected = pop_gradient(float32_model)
        assert (pop_gradient(policy.model) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_graph_replay_and_flash_attention_agree_with_float32(architecture):
    policy, float32_model = build_models(architecture)
    assert type(policy.backend) is StaticSampler
    assert policy.backend.uses_graphs
    assert_agreement(policy, float32_model)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_compiled_layers_agree_with_float32(architecture):
    policy, float32_model = build_models(architecture)
    torch.compiler.reset()
    policy.compile_layers()
    assert policy.scorer.compiled_layers
    assert policy.backend.compiled_layers
    assert_agreement(policy, float32_model)


def test_graph_replay_samples_the_same_tokens_as_eager_steps():
    policy, _ = build_models("llama")
    replayed, _ = generate_sequences(policy)
    policy.backend.uses_graphs = False
    assert generate_sequences(policy)[0] == replayed
