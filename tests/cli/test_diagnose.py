"""The majority's choice, the cycles and the recommended beta of `diagnose`, on given log-odds."""

import json

import pytest
import torch

from mchf_llm import DiagnoseConfig, solve
from mchf_llm.analysis.diagnosis import JudgedCompletions, compute_diagnosis
from mchf_llm.chain.seminorm import find_preference_cycle
from mchf_llm.report.console.diagnosis import format_diagnosis
from tests.judges import five_voters, strongly_cyclic, transitive

# Under `five_voters`, "ab" is the majority's choice and "ac" the reward's.
COMPLETIONS = ["ab", "ac", "b", "bb", "c", "cbb"]


def diagnose_judges(*judges):
    """Return the diagnosis of one prompt for each judge, and its text."""
    log_odds = torch.stack([torch.as_tensor(judge("a", COMPLETIONS)).float() for judge in judges])
    prompts, lengths = [f"prompt {index}" for index in range(len(judges))], torch.ones(log_odds.shape[:2]).double()
    judged = JudgedCompletions(prompts, [COMPLETIONS] * len(judges), lengths, log_odds)
    result = compute_diagnosis(judged, DiagnoseConfig(num_generations=len(COMPLETIONS)))
    json.dumps(result, allow_nan=False)
    return result, " ".join(format_diagnosis(result).split())


@pytest.fixture(autouse=True)
def small_simulation(monkeypatch):
    monkeypatch.setattr("mchf_llm.analysis.diagnosis.SIMULATED_POOL_COUNT", 64)
    monkeypatch.setattr("mchf_llm.analysis.diagnosis.BETAS", ())
    monkeypatch.setattr("mchf_llm.analysis.diagnosis.SAMPLE_COUNTS", (4,))


def test_diagnosis_counts_and_shows_prompts_where_the_reward_overrules_the_majority():
    result, text = diagnose_judges(transitive, five_voters, strongly_cyclic, transitive)
    assert result["majority"]["differs_from_reward"] == 0.25
    assert result["majority"]["no_majority_choice"] == 0.25
    [example] = result["majority"]["examples"]
    assert example == {
        "prompt": "prompt 1",
        "majority_choice": "ab",
        "reward_choice": "ac",
        "win_probability": pytest.approx(3.5 / 6),
    }
    assert "differs from the reward's on 25% of prompts" in text
    assert "majority ab reward ac" in text
    assert [cycle["prompt"] for cycle in result["cycles"]] == ["prompt 2"]
    assert min(result["cycles"][0]["utilities"]) > 0


def test_nonadditive_margins_are_not_called_a_cycle():
    result, text = diagnose_judges(five_voters)
    assert result["seminorm"]["max"] > 0.5
    assert result["cycles"] == []
    assert "A cycle" not in text


def test_preference_cycle_is_found_where_the_maximum_mean_loop_has_a_negative_edge():
    upper = torch.zeros(7, 7, dtype=torch.float64)
    upper[0, 1], upper[1, 2], upper[0, 2] = 9, 9, 1
    upper[3, 4], upper[4, 5], upper[5, 6], upper[3, 6] = 0.1, 0.2, 0.3, -0.4
    assert solve(upper - upper.T).cycle[:3] == [0, 1, 2]
    assert find_preference_cycle(upper - upper.T) == [3, 4, 5, 6]


def test_recommended_beta_scales_with_the_judge_and_has_the_stated_kl():
    result, text = diagnose_judges(transitive)
    recommended = result["recommendation"]
    solution = solve(transitive("a", COMPLETIONS), beta=recommended["beta"])
    assert recommended["target_kl"] == pytest.approx(float(solution.kl(solution.mchf)), rel=0.05)
    assert recommended["target_kl"] > 0.5
    assert f"--beta {recommended['beta']:g}" in text
    scaled = diagnose_judges(lambda *inputs: 100 * transitive(*inputs))[0]["recommendation"]
    assert scaled["beta"] == pytest.approx(100 * recommended["beta"])


def test_no_beta_is_recommended_for_an_indifferent_judge():
    result, text = diagnose_judges(lambda *inputs: 0 * transitive(*inputs))
    assert result["recommendation"] is None
    assert "No beta is recommended" in text
