"""Each baseline converges to the exact RLHF solution for the same beta, so comparisons with it are fair."""

import json

import numpy as np
import pytest

from tests.exact import (
    PROMPTS,
    TEXTS,
    compute_exact_targets,
    compute_total_variation,
    measure_step_distance,
    train_on_copies,
)
from tests.judges import bradley_terry, divisive

TOLERANCE = 0.1


def measure_rlhf_distance(model_directory, run_directory, judge, step, temperature=1.0):
    expected = {}
    for prompt in PROMPTS:
        targets = compute_exact_targets(model_directory, judge, prompt, temperature=temperature)
        assert compute_total_variation(targets["ref"], targets["rlhf"]) > 2 * TOLERANCE
        expected[prompt] = targets["rlhf"]
    distance = measure_step_distance(model_directory, run_directory, step, expected, temperature)
    print(f"total variation: {distance:.3f}")
    return distance


def test_offline_dpo_reaches_the_rlhf_solution_from_sampled_labels(enumerable_model, tmp_path):
    generator, rows = np.random.default_rng(0), []
    for prompt in PROMPTS:
        reference = compute_exact_targets(enumerable_model, bradley_terry, prompt, temperature=1.0)["ref"].numpy()
        probabilities = 1 / (1 + np.exp(-bradley_terry(prompt, TEXTS)))
        for first, second in generator.choice(len(TEXTS), (3000, 2), p=reference / reference.sum()):
            chosen, rejected = (second, first) if generator.random() < probabilities[first, second] else (first, second)
            rows.append({"prompt": prompt, "chosen": TEXTS[chosen], "rejected": TEXTS[rejected]})
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    options = {"dataset_name": tmp_path / "pairs.json", "num_markov_steps": 1, "num_train_epochs": 1}
    [metrics] = train_on_copies(enumerable_model, tmp_path, bradley_terry, 8 * 128, "dpo", **options)
    assert metrics["completions"] == 0
    assert metrics["pairs"] > 5000
    assert measure_rlhf_distance(enumerable_model, tmp_path / "run", bradley_terry, 1) < TOLERANCE


@pytest.mark.parametrize(
    ("method", "judge", "temperature"),
    [
        ("dpo", bradley_terry, 0.6),
        pytest.param("rloo", bradley_terry, 0.6, marks=pytest.mark.extended),
        ("rloo", divisive, 1.0),
    ],
)
def test_on_policy_baseline_reaches_the_rlhf_solution(enumerable_model, tmp_path, method, judge, temperature):
    options = {"per_device_train_batch_size": 8, "num_train_epochs": 1, "num_markov_steps": 2}
    history = train_on_copies(enumerable_model, tmp_path, judge, 128, method, temperature=temperature, **options)
    assert [row["completions"] for row in history] == [2 * 128 * 8] * 2
    assert measure_rlhf_distance(enumerable_model, tmp_path / "run", judge, 2, temperature) < TOLERANCE
