import numpy as np
import pytest

from mchf_llm.evaluation.metrics import compute_diversity, compute_repetition, estimate_win_rate
from mchf_llm.runs.completions import EvaluationCompletion


@pytest.mark.parametrize("prompt_count", [6, 60])
def test_interval_has_95_percent_coverage(prompt_count):
    samples = np.random.default_rng(0).beta(3, 2, size=(2000, prompt_count)).tolist()
    is_covered = [
        estimate["win_rate_low"] <= 0.6 <= estimate["win_rate_high"] for estimate in map(estimate_win_rate, samples)
    ]
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.015)


def test_interval_of_one_prompt_is_uninformative():
    assert estimate_win_rate([0.9]) == {"win_rate": 0.9, "win_rate_low": 0.0, "win_rate_high": 1.0}


def test_diversity_is_the_jaccard_distance_of_ngrams():
    def measure_diversity(*id_lists):
        return compute_diversity([EvaluationCompletion("", ids, True, None) for ids in id_lists])

    assert measure_diversity([1, 2], [1, 2]) == 0
    assert measure_diversity([1], [2]) == 1
    assert measure_diversity([1, 2, 3, 4], [1, 2, 3, 5]) == pytest.approx(2 / 3)


def test_repetition_is_the_fraction_of_repeated_ngrams():
    assert compute_repetition([1, 2]) == compute_repetition(range(50)) == 0
    assert compute_repetition([1, 2, 3] * 4) == pytest.approx(0.7)
