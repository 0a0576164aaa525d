"""Win rates and their intervals, compared with exact values."""

import itertools
import math

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from mchf_llm import EvaluateConfig, MachineConfig, evaluate, load_preference_model
from mchf_llm.evaluation.candidates import resolve_candidate
from mchf_llm.evaluation.completions import CandidateSampler
from mchf_llm.evaluation.win_rates import REFERENCE_NAME, compute_evaluation_results
from mchf_llm.runs.completions import CompletionSet, EvaluationCompletion
from tests.exact import PROMPTS, TEXTS, compute_distribution, train_on_copies
from tests.judges import bradley_terry

QUIET_ARGS = MachineConfig(disable_tqdm=True)


@pytest.fixture(scope="module")
def adapter(enumerable_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapter")
    train_on_copies(enumerable_model, directory, bradley_terry, 32, num_markov_steps=1)
    return directory / "run/step-1"


def compute_distributions(model_directory, adapter, prompts):
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    before = [compute_distribution(model, prompt) for prompt in prompts]
    model = PeftModel.from_pretrained(model, adapter)
    return before, [compute_distribution(model, prompt) for prompt in prompts]


def compute_exact_win_rate(judge, prompt, loser, winner):
    return float(loser @ torch.tensor(judge(prompt, TEXTS)).sigmoid() @ winner)


@pytest.mark.extended
def test_intervals_have_95_percent_coverage_of_the_exact_win_rate(enumerable_model, adapter, tmp_path):
    population, size, repeats = list(map("".join, itertools.product("abc", repeat=5))), 20, 400
    distributions = compute_distributions(enumerable_model, adapter, population)
    expected = np.mean(
        [compute_exact_win_rate(bradley_terry, *entry) for entry in zip(population, *distributions, strict=True)]
    )
    assert abs(expected - 0.5) > 0.02
    prompts = np.random.default_rng(0).choice(population, size * repeats).tolist()
    args = EvaluateConfig(temperature=1.0, max_completion_length=3, num_generations=2, disable_tqdm=True)
    sampler = CandidateSampler(resolve_candidate(enumerable_model), prompts, tmp_path, args)
    completions, judge = (
        {
            REFERENCE_NAME: sampler.reference_completions,
            "adapter": sampler.sample_candidate(resolve_candidate(adapter)),
        },
        bradley_terry,
    )

    covered_count = 0
    for part in (slice(start, start + size) for start in range(0, len(prompts), size)):
        subset = {
            name: CompletionSet(full.stream, full.prompts[part], full.groups[part])
            for name, full in completions.items()
        }
        row = compute_evaluation_results(load_preference_model(judge), [subset], QUIET_ARGS, {})["policies"][1]
        covered_count += row["win_rate_low"] <= expected <= row["win_rate_high"]
    print(f"covered {covered_count} of {repeats}")
    assert abs(covered_count / repeats - 0.95) < 0.03


def test_win_rates_kl_and_best_of_n_match_exact_values(enumerable_model, adapter):
    args = EvaluateConfig(max_completion_length=3, best_of=[3])
    result = evaluate([adapter, enumerable_model], bradley_terry, PROMPTS * 400, args)
    _, trained, unchanged, best = result["policies"]
    before, after = compute_distributions(enumerable_model, adapter, PROMPTS)
    chosen = []
    for prompt, reference in zip(PROMPTS, before, strict=True):
        rewards, best_distribution = bradley_terry(prompt, TEXTS)[0], torch.zeros(len(TEXTS), dtype=torch.float64)
        samples = np.array(list(itertools.product(range(len(TEXTS)), repeat=3)))
        winners = np.take_along_axis(samples, rewards[samples].argmax(1)[:, None], 1)[:, 0]
        chosen.append(best_distribution.index_add(0, torch.from_numpy(winners), reference[samples].prod(1)))

    def compute_mean_win_rate(losers, winners):
        return np.mean(
            [compute_exact_win_rate(bradley_terry, *entry) for entry in zip(PROMPTS, losers, winners, strict=True)]
        )

    assert trained["win_rate_high"] - trained["win_rate_low"] > 0.05, "there are only two distinct prompts"
    assert trained["win_rate"] == pytest.approx(compute_mean_win_rate(before, after), abs=0.01)
    assert best["win_rate"] == pytest.approx(compute_mean_win_rate(before, chosen), abs=0.01)
    assert result["head_to_head"][3][1] == pytest.approx(compute_mean_win_rate(after, chosen), abs=0.01)
    assert (trained["worst_against"], trained["worst_case"]) == ("best-of-3", result["head_to_head"][1][3])
    kl = np.mean([float(p @ (p / q).log()) for p, q in zip(after, before, strict=True)])
    assert kl > 0.2
    assert trained["kl"] == pytest.approx(kl, abs=0.06)
    assert best["kl"] == pytest.approx(math.log(3) - 2 / 3)
    assert [unchanged[key] for key in ("win_rate", "length_controlled_win_rate", "kl")] == pytest.approx([0.5, 0.5, 0])


def build_completions(stream, typical_length, letter, spread):
    lengths = np.random.default_rng(ord(letter)).lognormal(math.log(typical_length), spread, (200, 4)).astype(int)
    groups = [
        [EvaluationCompletion(letter * length, [0], True, None) for length in group] for group in lengths.tolist()
    ]
    return CompletionSet(stream, ["prompt"] * len(groups), groups)


def build_judge(utility):
    def compute_utilities(prompt, responses):
        lengths, is_new = (np.array([f(text) for text in responses]) for f in (len, lambda text: 1.0 * ("n" in text)))
        return utility(lengths[None, :], lengths[:, None], is_new - is_new[:, None])

    return load_preference_model(compute_utilities)


@pytest.mark.parametrize(("new_length", "spread"), [(160, 0.4), (60, 0.4), (300, 0.3)])
@pytest.mark.parametrize(
    ("utility", "expected"),
    [
        (lambda y, x, newer: (y - x) / 40, 0.5),
        (lambda y, x, newer: 10.0 * np.sign(y - x), 0.5),
        (lambda y, x, newer: 2 * np.log(y / x), 0.5),
        (lambda y, x, newer: 1.0 * newer, 0.731),
        (lambda y, x, newer: (y - x) / 100 - newer, 0.269),
    ],
    ids=["length", "hard length", "log length", "quality", "both"],
)
def test_length_control_removes_length_bias_and_keeps_quality(utility, expected, new_length, spread):
    completions = {
        REFERENCE_NAME: build_completions("0", 100, "o", spread),
        "new": build_completions("1", new_length, "n", spread),
    }
    row = compute_evaluation_results(build_judge(utility), [completions], QUIET_ARGS, {})["policies"][1]
    print(f"win rate {row['win_rate']:.3f}, length-controlled {row['length_controlled_win_rate']:.3f}")
    assert expected != 0.5 or abs(row["win_rate"] - 0.5) > 0.15
    assert row["length_controlled_win_rate"] == pytest.approx(expected, abs=0.04)
