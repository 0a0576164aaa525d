"""`mchf train` follows the paper's chain, and the check fails on incorrect implementations."""

import itertools

import pytest
import torch

from mchf_llm.chain import links, rules
from mchf_llm.chain.seminorm import compute_seminorm
from mchf_llm.modeling.scorer import Scorer
from mchf_llm.policy.policy import Policy
from mchf_llm.training import targets
from tests.exact import (
    PROMPTS,
    TEXTS,
    compute_exact_chain,
    compute_total_variation,
    measure_chain_distances,
    train_on_copies,
)
from tests.judges import five_voters, mildly_cyclic, strongly_cyclic

TOLERANCE = 0.05


def train_and_measure(model_directory, directory, judge, copies, steps=3, beta=0.5, **options):
    """Return the largest total variation between a step and the exact chain."""
    train_on_copies(model_directory, directory, judge, copies, num_markov_steps=steps, beta=beta, **options)
    distances = measure_chain_distances(model_directory, directory / "run", judge, beta, steps)
    print("total variation by step:", [round(distance, 3) for distance in distances])
    return max(distances)


def test_exact_step_distributions_are_far_apart(enumerable_model):
    assert (strongly_cyclic(PROMPTS[0], TEXTS) != strongly_cyclic(PROMPTS[1], TEXTS)).any()
    for prompt in PROMPTS:
        chain = compute_exact_chain(enumerable_model, strongly_cyclic, prompt, beta=0.5)
        assert min(itertools.starmap(compute_total_variation, itertools.combinations(chain, 2))) >= 0.1


@pytest.mark.parametrize(
    ("loss", "proposal"),
    [
        ("regression", "policy"),
        ("resample", "reference"),
        pytest.param("listwise", "policy", marks=pytest.mark.extended),
        pytest.param("listwise", "reference", marks=pytest.mark.extended),
        pytest.param("regression", "reference", marks=pytest.mark.extended),
        pytest.param("resample", "policy", marks=pytest.mark.extended),
    ],
)
def test_each_step_matches_the_exact_distribution(enumerable_model, tmp_path, loss, proposal):
    options = {"num_generations": 64, "loss": loss, "proposal": proposal}
    assert train_and_measure(enumerable_model, tmp_path, strongly_cyclic, 256, **options) < TOLERANCE


def test_defaults_follow_the_exact_chain_to_a_rare_majority_choice(enumerable_model, tmp_path):
    """`scripts/check_exact_chain.py` runs this for further judges and betas."""
    assert train_and_measure(enumerable_model, tmp_path, five_voters, 1024, steps=4, beta=0.1) < TOLERANCE


def test_mildly_cyclic_chain_is_far_from_the_reference(enumerable_model):
    for prompt in PROMPTS:
        assert compute_seminorm(torch.tensor(mildly_cyclic(prompt, TEXTS))) == pytest.approx(0.5)
        reference, *chain = compute_exact_chain(enumerable_model, mildly_cyclic, prompt, beta=0.5)
        assert min(compute_total_variation(reference, distribution) for distribution in chain) > 2 * TOLERANCE


@pytest.mark.extended
def test_defaults_tolerate_bfloat16_noise(enumerable_model, tmp_path, monkeypatch):
    """Every log-ratio gets noise of 0.5 nats, about that of a real model at the default completion length."""
    generator = torch.Generator().manual_seed(0)
    for owner, name in ((Scorer, "compute_log_probs"), (Policy, "score_samples")):

        def add_noise(*args, original=getattr(owner, name)):  # noqa: B008
            log_probs = original(*args)
            return log_probs + 0.5 / 2**0.5 * torch.randn(log_probs.shape, generator=generator)

        monkeypatch.setattr(owner, name, add_noise)
    assert train_and_measure(enumerable_model, tmp_path, mildly_cyclic, 1024) < TOLERANCE


def omit_normalizer(state):
    return (state.utility + state.log_policy_weights[..., None]).logsumexp(-2)


def swap_weights(state):
    """Start from the reference model's samples, and estimate Z from the policy's."""
    log_normalizer = (state.reference_utility + state.log_policy_weights[..., None, :]).logsumexp(-1)
    return (state.reference_utility + (state.reference_weights.log() - log_normalizer)[..., None]).logsumexp(-2)


def omit_reference_ratio(utility, log_ratio, log_base, build_pool_state=targets.build_pool_state):
    return build_pool_state(utility, log_ratio + log_base, 0 * log_base)


# Each bug with the first step that it affects. In step 1 the policy is still the reference model.
BUGS = {
    "no ref/q": (2, lambda patch: patch.setattr(targets, "build_pool_state", omit_reference_ratio)),
    "no Z": (1, lambda patch: patch.setattr(rules, "mchf", omit_normalizer)),
    "U transposed": (1, lambda patch: patch.setitem(links.LINKS, "logit", lambda log_odds: log_odds.mT)),
    "a and b swapped": (2, lambda patch: patch.setattr(rules, "mchf", swap_weights)),
}


@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=[pytest.mark.extended] * (step > 1)) for bug, (step, _) in BUGS.items()]
)
def test_check_fails_on_an_incorrect_implementation(enumerable_model, tmp_path, monkeypatch, bug):
    steps, inject_bug = BUGS[bug]
    inject_bug(monkeypatch)
    # A mixture is closer to `ref` than the policy is, so omitting ref/q would change its result less.
    options = {"proposal": "policy", "num_generations": 64} if bug == "no ref/q" else {"num_generations": 32}
    distance = train_and_measure(enumerable_model, tmp_path, strongly_cyclic, 256, steps, **options)
    assert distance > 2 * TOLERANCE
