"""The GPU paths, run on a CPU with the reference attention function, agree with the model's own forward pass."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mchf_llm.generation import static_decoder, static_sampler
from mchf_llm.generation.sampler import Sampler
from mchf_llm.generation.scheduler import Scheduler
from mchf_llm.generation.static_decoder import StaticDecoder
from mchf_llm.generation.static_sampler import StaticSampler
from mchf_llm.generation.token_sampling import sample_tokens
from mchf_llm.modeling import varlen_attention
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.sequences import flatten_groups
from tests.exact import measure_chain_distances, train_on_copies
from tests.judges import strongly_cyclic
from tests.tiny import add_random_adapter, build_language_model, build_policy, compute_reference_log_probs, pop_gradient

PROMPTS = [(1, 2, 3, 4, 5, 6, 7, 1, 2), (1, 2, 3, 5), (6,), (7, 7, 3, 5), (1, 2, 3, 5), (2, 2), (4, 1, 4, 1, 4)]
SEEDS = range(len(PROMPTS))
HOST_READS = {"aten._local_scalar_dense", "aten.nonzero", "aten.masked_select", "aten._unique2", "aten.equal"}


@pytest.fixture(autouse=True)
def gpu_paths(monkeypatch):
    monkeypatch.setattr(Network, "prefers_varlen", True)
    monkeypatch.setattr(static_sampler, "STEPS_PER_HOST_READ", 3)
    monkeypatch.setattr(static_sampler, "MIN_BUCKET_SIZE", 2)
    monkeypatch.setattr(static_decoder, "MAX_PREFILL_TOKENS", 20)


def build_adapted_policy(architecture="llama", **options):
    model = build_language_model(architecture)
    model.generation_config.eos_token_id = [0, 5]
    return build_policy(add_random_adapter(model), **options)


def get_ids(groups):
    return [[completion.ids for completion in group] for group in groups]


@torch.no_grad()
def assert_agreement(policy, groups, tolerance=1e-4):
    sequences, completions = flatten_groups(PROMPTS, get_ids(groups)), [c for group in groups for c in group]
    for sequence, completion, scored in zip(
        sequences, completions, policy.scorer.compute_token_log_probs(sequences), strict=True
    ):
        expected = compute_reference_log_probs(policy.model, *sequence, policy.network.head.temperature)
        torch.testing.assert_close(torch.from_numpy(completion.token_log_probs), expected, atol=tolerance, rtol=0)
        torch.testing.assert_close(scored, expected, atol=tolerance, rtol=0)


def assert_gradient_agreement(policy, groups, activation_checkpointing):
    sequences = flatten_groups(PROMPTS, get_ids(groups))
    coefficients = torch.randn(len(sequences)) / sum(len(sequence.completion) for sequence in sequences)
    torch.stack([compute_reference_log_probs(policy.model, *s).sum() for s in sequences]).backward(coefficients)
    expected = pop_gradient(policy.model)
    with policy.scorer.patch_for_backward(activation_checkpointing):
        policy.scorer.compute_log_probs(sequences).backward(coefficients)
    assert expected.abs().max() > 1e-2
    torch.testing.assert_close(pop_gradient(policy.model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "olmo2", "qwen3", "gemma3_text", "mistral", "gpt2"])
def test_samples_and_scores_agree_with_the_forward_pass_across_refills(architecture, monkeypatch):
    policy = build_adapted_policy(architecture, temperature=0.8, cache_tokens=170)
    assert type(policy.backend) is StaticSampler
    refills, admit_groups = [], Scheduler.admit_groups

    def record_refill(scheduler):
        was_running, groups = bool(scheduler.running), admit_groups(scheduler)
        refills.append(was_running and bool(groups))
        return groups

    monkeypatch.setattr(Scheduler, "admit_groups", record_refill)
    for adapter_state in (nullcontext, policy.as_reference):
        with adapter_state():
            assert_agreement(policy, policy.generate(PROMPTS, 3, SEEDS))
    assert any(refills)


@pytest.mark.parametrize(("count", "cache_tokens"), [(2, 1), (5, 70), (5, 200), (19, 400), (19, None)])
def test_samples_equal_those_of_the_dynamic_sampler(count, cache_tokens, monkeypatch):
    actual = build_adapted_policy("gemma3_text", cache_tokens=cache_tokens).generate(PROMPTS, count, SEEDS)
    monkeypatch.setattr(Network, "prefers_varlen", False)
    assert get_ids(actual) == get_ids(build_adapted_policy("gemma3_text").generate(PROMPTS, count, SEEDS))


@pytest.mark.parametrize(("architecture", "activation_checkpointing"), [("llama", True), ("gemma3_text", False)])
def test_varlen_gradients_agree_with_the_forward_pass(architecture, activation_checkpointing):
    policy = build_adapted_policy(architecture)
    assert policy.scorer.uses_varlen
    assert_gradient_agreement(policy, policy.generate(PROMPTS, 3, SEEDS), activation_checkpointing)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        scalars = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, int | float)]
        is_masked_index = "index" in str(operator) and any(tensor.dtype == torch.bool for tensor in tensors)
        name = "aten.nonzero" if is_masked_index else str(operator.overloadpacket)
        self.calls.append((name, *(tensor.shape for tensor in tensors), *scalars))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text"])
def test_a_decode_step_has_no_host_read_and_constant_shapes(architecture, monkeypatch):
    policy, traces, decode_step = build_adapted_policy(architecture, cache_tokens=170), [], StaticDecoder.decode_step

    def record_step(decoder, batch_size):
        with OperatorRecorder() as recorder:
            decode_step(decoder, batch_size)
        traces.append((batch_size, tuple(recorder.calls)))

    monkeypatch.setattr(StaticDecoder, "decode_step", record_step)
    policy.generate(PROMPTS, 3, SEEDS)
    batch_sizes = {batch_size for batch_size, _ in traces}
    assert len(traces) > 3 * len(batch_sizes)
    assert len(set(traces)) == len(batch_sizes)
    operators = {call[0] for _, calls in traces for call in calls}
    assert "mchf.attend_ranges" in operators
    assert not operators & HOST_READS


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text"])
def test_a_decode_step_traces_as_one_graph(architecture, monkeypatch):
    policy, counter = build_adapted_policy(architecture), CompileCounterWithBackend("eager")
    torch.compiler.reset()
    monkeypatch.setattr(static_sampler, "MIN_BUCKET_SIZE", 64)
    monkeypatch.setattr(
        StaticDecoder, "decode_step", torch.compile(StaticDecoder.decode_step, fullgraph=True, backend=counter)
    )
    assert_agreement(policy, policy.generate(PROMPTS, 2, SEEDS))
    assert counter.frame_count == 1


@pytest.mark.extended
def test_one_compiled_layer_serves_all_layers_and_shapes():
    policy, counter = build_adapted_policy(cache_tokens=170), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    policy.compile_layers(counter)
    groups = policy.generate(PROMPTS, 3, SEEDS)
    assert_agreement(policy, groups)
    assert_gradient_agreement(policy, groups, activation_checkpointing=False)
    assert_gradient_agreement(policy, groups, activation_checkpointing=True)
    assert policy.scorer.compiled_layers
    assert policy.backend.compiled_layers
    assert counter.frame_count == 5, "a layer for scoring, training and decoding, and the head for the first two"
    with policy.as_reference():
        assert_agreement(policy, policy.generate(PROMPTS, 3, SEEDS))
    assert counter.frame_count == 7


def test_a_failing_compiler_leaves_the_layers_eager(caplog):
    def raise_error(graph, inputs):
        raise RuntimeError("no compiler")

    policy = build_adapted_policy()
    torch.compiler.reset()
    policy.compile_layers(raise_error)
    assert "Disabled compiled scoring" in caplog.text
    assert "Disabled compiled decoding" in caplog.text
    assert_agreement(policy, policy.generate(PROMPTS, 2, SEEDS))


@pytest.mark.parametrize("fast_path", ["variable-length attention", "static-shape decoding"])
def test_a_fast_path_that_disagrees_is_disabled(fast_path, monkeypatch, caplog):
    module = varlen_attention if fast_path == "variable-length attention" else static_decoder
    original = module.attend_ranges
    monkeypatch.setattr(module, "attend_ranges", lambda query, *inputs: original(query.flip(0), *inputs))
    policy = build_adapted_policy()
    assert f"Disabled {fast_path}" in caplog.text
    assert type(policy.backend) is Sampler
    assert_agreement(policy, policy.generate(PROMPTS, 2, SEEDS))


def test_a_layer_that_attends_twice_falls_back_to_the_dynamic_sampler():
    policy = build_adapted_policy("diffllama")
    assert type(policy.backend) is Sampler
    assert_agreement(policy, policy.generate(PROMPTS, 2, SEEDS))


def test_sampling_backs_off_when_memory_runs_out(monkeypatch):
    policy, initialize = build_adapted_policy(), StaticDecoder.__init__
    expected = policy.generate(PROMPTS, 4, SEEDS)
    max_slot_count = 9

    def initialize_with_limit(decoder, network, windows, shape):
        if shape.slot_count > max_slot_count:
            raise torch.OutOfMemoryError
        initialize(decoder, network, windows, shape)

    monkeypatch.setattr(StaticDecoder, "__init__", initialize_with_limit)
    assert get_ids(policy.generate(PROMPTS, 4, SEEDS)) == get_ids(expected)
    max_slot_count = 0
    with pytest.raises(torch.OutOfMemoryError):
        policy.generate(PROMPTS, 4, SEEDS)


@given(vocabulary_size=st.sampled_from([5, 256, 257, 1024, 3000]), seed=st.integers(0, 1000))
def test_sampling_by_blocks_inverts_the_cdf(vocabulary_size, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = 4 * torch.randn(50, vocabulary_size, generator=generator)
    log_probs = logits.masked_fill(logits < logits.median(1, keepdim=True).values, -torch.inf).log_softmax(-1)
    uniforms = torch.cat([torch.tensor([0, 1 - 2**-24]), torch.rand(48, generator=generator)])
    tokens, token_log_probs = sample_tokens(log_probs, uniforms)
    assert token_log_probs.isfinite().all()
    upper = log_probs.double().exp().cumsum(-1).gather(1, tokens[:, None])[:, 0]
    assert (uniforms < upper + 1e-5).all()
    assert (uniforms > upper - token_log_probs.exp() - 1e-5).all()


def test_each_markov_step_is_the_exact_distribution(enumerable_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Sampler, "generate", lambda *args: pytest.fail("used the dynamic sampler"))
    monkeypatch.setattr(static_decoder, "MAX_PREFILL_TOKENS", 8192)
    train_on_copies(enumerable_model, tmp_path, strongly_cyclic, 256, num_markov_steps=2, num_generations=32)
    assert max(measure_chain_distances(enumerable_model, tmp_path / "run", strongly_cyclic, steps=2)) < 0.05
