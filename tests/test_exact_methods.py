"""Every method of `mchf train` reaches its exact target, and `mchf sample` samples from the exact chain."""

import itertools
import json
from collections import Counter

import pytest
import torch

from mchf_llm import SampleConfig, sample
from mchf_llm.cli.main import main
from tests.exact import (
    PROMPTS,
    TEXTS,
    compute_exact_chain,
    compute_exact_targets,
    compute_total_variation,
    format_judge_name,
    measure_step_distance,
    train_on_copies,
)
from tests.judges import divisive, mildly_cyclic, strongly_cyclic, transitive

TOLERANCE = 0.05


def measure_target_distance(model_directory, run_directory, target):
    expected = {prompt: compute_exact_targets(model_directory, divisive, prompt)[target] for prompt in PROMPTS}
    return measure_step_distance(model_directory, run_directory, 3, expected)


def test_exact_targets_are_far_apart(enumerable_model):
    for prompt in PROMPTS:
        targets = compute_exact_targets(enumerable_model, divisive, prompt)
        for first, second in itertools.combinations(["ref", "mchf", "nlhf", "rlhf", "sppo"], 2):
            assert compute_total_variation(targets[first], targets[second]) >= 0.1, (first, second)


@pytest.mark.parametrize(
    ("method", "options", "target"),
    [
        pytest.param("nlhf", {}, "nlhf", marks=pytest.mark.extended),
        pytest.param("nlhf", {"loss": "resample", "proposal": "reference"}, "nlhf", marks=pytest.mark.extended),
        pytest.param("nlhf", {"step_size": 0.3}, "nlhf, steps of 0.3", marks=pytest.mark.extended),
        ("rlhf", {}, "rlhf"),
        ("sppo", {}, "sppo"),
        pytest.param("mchf", {"kernel_steps": 2}, "mchf, 6 steps", marks=pytest.mark.extended),
        pytest.param("mchf", {"kernel_steps": "stationary"}, "mchf", marks=pytest.mark.extended),
    ],
)
def test_method_reaches_its_exact_target(enumerable_model, tmp_path, method, options, target):
    sample_count = 64 if "proposal" in options else 32  # A mixture pool has twice as many completions.
    train_on_copies(enumerable_model, tmp_path, divisive, 256, method, num_generations=sample_count, **options)
    distance = measure_target_distance(enumerable_model, tmp_path / "run", target)
    print(f"total variation, {method} {options}: {distance:.3f}")
    assert distance < TOLERANCE


def test_nlhf_reaches_the_equilibrium_with_defaults(enumerable_model, tmp_path):
    train_on_copies(enumerable_model, tmp_path, divisive, 1024, "nlhf")
    distance = measure_target_distance(enumerable_model, tmp_path / "run", "nlhf")
    print(f"total variation, nlhf at K = 8: {distance:.3f}")
    assert distance < TOLERANCE


@pytest.mark.parametrize(
    ("judge", "stop_kl", "expected_step_counts"),
    # For mildly_cyclic, the exact KL of steps 2 and 3 is 0.011 and 0.002.
    [
        (transitive, 0.01, [2]),
        pytest.param(mildly_cyclic, 0.005, [3, 4, 5], marks=pytest.mark.extended),
        pytest.param(strongly_cyclic, 0.01, [6], marks=pytest.mark.extended),
    ],
)
def test_stop_kl_ends_the_run_once_the_chain_converges(
    enumerable_model, tmp_path, judge, stop_kl, expected_step_counts
):
    options = {"num_markov_steps": 6, "stop_kl": stop_kl, "num_generations": 16}
    history = train_on_copies(enumerable_model, tmp_path, judge, 256, **options)
    print([round(row["step_kl"], 3) for row in history])
    assert len(history) in expected_step_counts
    assert len(list((tmp_path / "run").glob("step-*"))) == len(history)


def compute_frequencies(texts):
    counts = Counter(texts)
    return torch.tensor([counts[text] for text in TEXTS], dtype=torch.float64) / len(texts)


def estimate_sampling_error(distribution, sample_count):
    """Return the 99.9th percentile of the total variation between `distribution` and `sample_count` exact samples."""
    torch.manual_seed(0)
    frequencies = torch.distributions.Multinomial(sample_count, distribution).sample((2000,)) / sample_count
    return float(((frequencies - distribution).abs().sum(1) / 2).quantile(0.999))


@pytest.mark.parametrize("count", [8, pytest.param(64, marks=pytest.mark.extended)])
def test_sample_matches_the_exact_chain(enumerable_model, capsys, count):
    flags = [f"--model_name_or_path={enumerable_model}", f"--preference_model={format_judge_name(strongly_cyclic)}"]
    flags += ["--prompt=cab", "--max_completion_length=3", f"--num_generations={count}", "--num_chains=2000", "--json"]
    assert main(["sample", *flags]) == 0
    chains = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    trajectories = [[chain["start"], *(move["text"] for move in chain["moves"])] for chain in chains]
    distributions = compute_exact_chain(enumerable_model, strongly_cyclic, "cab", beta=0.5)
    for step, expected in enumerate(distributions):
        actual = compute_frequencies([texts[step] for texts in trajectories])
        bias = sum(move["bias"] for chain in chains for move in chain["moves"][:step]) / len(chains)
        distance, noise = compute_total_variation(actual, expected), estimate_sampling_error(expected, len(chains))
        print(f"K = {count}, step {step}: {distance:.3f}; noise {noise:.3f}, bias {bias:.3f}")
        assert distance < noise + bias
        if count == 64:
            assert min(distributions, key=lambda other: compute_total_variation(actual, other)) is expected


@pytest.mark.extended
def test_sample_starts_from_the_given_text(enumerable_model):
    args = SampleConfig(start="bc", num_markov_steps=1, num_generations=64, num_chains=2000, max_completion_length=3)
    chains = sample(enumerable_model, strongly_cyclic, ["abba"], args)
    [reference] = compute_exact_chain(enumerable_model, strongly_cyclic, "abba", beta=0.5, steps=0)
    expected = (reference.log() + torch.tensor(strongly_cyclic("abba", TEXTS))[TEXTS.index("bc")] / 0.5).softmax(0)
    assert {chain.start for chain in chains} == {"bc"}
    assert compute_total_variation(expected, reference) > 0.3
    bias = sum(chain.bias for chain in chains) / len(chains)
    actual = compute_frequencies([chain.text for chain in chains])
    assert compute_total_variation(actual, expected) < estimate_sampling_error(expected, 2000) + bias
