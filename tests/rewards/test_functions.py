"""Reward functions are loaded and called as TRL does, and their outputs are validated."""

import asyncio
import math
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward

from mchf_llm import InputError, MCHFConfig, Panel, attach_columns, load_preference_model
from mchf_llm.preference.groups import predict_wins
from mchf_llm.preference.rewards.judge import RewardedJudge
from mchf_llm.preference.rewards.loading import load_reward_functions
from mchf_llm.preference.rewards.scoring import RewardScorer
from mchf_llm.runs.completions import attach_tokens
from tests.judges import transitive
from tests.rewards import functions

SAMPLES = [attach_tokens("<think>a</think>b", [1, 1, 1, 1, 0], True), attach_tokens("bb", [2, 2], False)]
CHAT = [{"role": "user", "content": "Hi"}]


def build_scorer(sources, *options):
    return RewardScorer(load_reward_functions(sources), *options)


def compute_values(sources, prompt="Hi"):
    return build_scorer(sources).score_completions([prompt] * len(SAMPLES), SAMPLES).values.T.tolist()


def get_identity(source):
    return load_reward_functions(source)[0].identity


@pytest.mark.parametrize("prompt", ["Hi", CHAT])
def test_functions_of_trl_rewards_run_unchanged(prompt):
    sources = [think_format_reward, get_repetition_penalty_reward(2, -1.0), get_soft_overlong_punishment(6, 2)]
    assert compute_values(sources, prompt) == [[1, 0], [-0.5, 0], [-0.5, 0]]
    assert build_scorer(sources).names == [
        "think_format_reward", "repetition_penalty_reward", "soft_overlong_punishment_reward"
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("prompt", "expected_completion"), [("Hi", "bb"), (CHAT, [{"role": "assistant", "content": "bb"}])]
)
def test_arguments_have_the_names_and_the_format_of_trl(prompt, expected_completion):
    arguments = {}
    compute_values(lambda **kwargs: arguments.update(kwargs) or [0, 0], attach_columns(prompt, {"gold": 7}))
    context = {"trainer_state", "log_metric", "log_extra"}
    assert arguments.keys() == {"prompts", "completions", "completion_ids", "gold", *context}
    assert arguments["prompts"] == [prompt] * 2
    assert arguments["completions"][1] == expected_completion
    assert arguments["completion_ids"] == [[1, 1, 1, 1, 0], [2, 2]]
    assert arguments["gold"] == [7, 7]


def test_async_functions_run_concurrently_inside_a_running_event_loop():
    barrier = asyncio.Barrier(2)

    class Grader:
        async def __call__(self, completions):
            await asyncio.wait_for(barrier.wait(), 10)
            return torch.tensor([1, 2])

    async def score_twice():
        return [compute_values([Grader(), Grader()]) for _ in range(2)]

    assert asyncio.run(score_twice()) == [[[1, 2], [1, 2]]] * 2
    assert build_scorer([Grader(), Grader()]).names == ["Grader", "Grader_2"]


def test_none_counts_as_zero_and_a_completion_with_only_none_ties(caplog):
    sources = [lambda completions: [1, None, None], lambda completions: [1, 5, math.nan]]
    judge = RewardedJudge(None, build_scorer(sources, [2, 1]))
    log_odds = judge.utilities("Hi", [*SAMPLES, attach_tokens("c", [3], False)])
    assert log_odds.tolist() == [[0, 2, 0], [-2, 0, 0], [0, 0, 0]]
    assert "returned None for 1 of 3" in caplog.text


def test_rewards_and_penalties_are_added_to_the_judge_also_for_equal_texts():
    samples = [attach_tokens("ab", [1, 2, 0], True), attach_tokens("ab", [1, 2], False), attach_tokens("c", [3], False)]
    prompt, scorer = attach_columns("Hi", {"gold": "c"}), build_scorer(functions.gold_reward, [2], 0.1, 1.0)
    judge = RewardedJudge(load_preference_model(transitive), scorer)
    rewards = torch.tensor([0.7 - 0.3, 0.7 - 0.2 - 1, 2 - 0.1 - 1])
    torch.testing.assert_close(judge.utilities(prompt, samples), rewards - rewards[:, None])
    [log_odds] = judge.pair_utilities([prompt], [[(samples[0], samples[1]), (samples[1], samples[2])]])
    torch.testing.assert_close(log_odds, rewards.diff())


def test_group_win_rates_exclude_the_rewards():
    panel, pairs = Panel([load_preference_model(transitive)] * 2), [[tuple(SAMPLES)]]
    [expected] = predict_wins(panel, ["Hi"], pairs)
    [actual] = predict_wins(RewardedJudge(panel, build_scorer(lambda completions: [0, 3])), ["Hi"], pairs)
    torch.testing.assert_close(actual[:, 2:], expected[:, 2:])
    assert float(actual[0, 1].logit() - expected[0, 1].logit()) == pytest.approx(3)


def test_names_resolve_to_files_modules_and_trl_rewards(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("local_rewards.py").write_text("def score(completions): return [3, 4]\n")
    sources = [
        "local_rewards.py:score",
        "local_rewards.score",
        "think_format_reward",
        "trl.rewards.think_format_reward",
    ]
    assert compute_values(sources) == [[3, 4], [3, 4], [1, 0], [1, 0]]
    identities = list(map(get_identity, sources[:2]))
    Path("local_rewards.py").write_text("def score(completions): return [3, 5]\n")
    assert all(get_identity(source) != old for source, old in zip(sources, identities, strict=False))


def test_identity_changes_with_code_and_bound_parameters():
    def build_function(scale):
        return lambda completions: [scale] * len(completions)

    assert get_identity(build_function(1)) == get_identity(build_function(1))
    assert get_identity(build_function(1)) != get_identity(build_function(2))
    assert get_identity(get_soft_overlong_punishment(6, 2)) != get_identity(get_soft_overlong_punishment(6, 3))
    assert get_identity(partial(functions.gold_reward, a=1)) != get_identity(partial(functions.gold_reward, a=2))
    first = get_identity(lambda completions: [1])
    assert get_identity(lambda completions: [2]) != first


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda completions: [1], "returned 1 rewards for 2 completions"),
        (lambda completions: 1.0, "must return a list of numbers"),
        (lambda completions: ["good", "bad"], "must return a list of numbers"),
        (lambda completions: [1, math.inf], "returned infinity"),
        (lambda completions: completions[0][0]["content"], "raised TypeError.*each completion is a string"),
        (lambda prompt, responses: [1, 2], "takes neither `completions` nor `completion_ids`"),
        ("missing.py:score", "file missing.py does not exist"),
        (functions.__file__, "names no function"),
        (f"{functions.__file__}:missing", "defines no function 'missing'"),
        ("missing_reward", "cannot import 'missing_reward'"),
        ("account/reward-model", "pass a reward model as preference_model"),
        (torch.nn.Identity(), "pass a reward model as preference_model"),
    ],
)
def test_invalid_function_is_rejected(source, message):
    with pytest.raises(InputError, match=message):
        compute_values(source)


@pytest.mark.parametrize("weights", [[], [1, 2], [math.nan]])
def test_invalid_weights_are_rejected(weights):
    with pytest.raises(InputError, match="one finite number for each of the 1 reward_funcs"):
        build_scorer(functions.gold_reward, weights)


@pytest.mark.parametrize("name", ["length_penalty", "missing_eos_penalty"])
def test_negative_penalty_is_rejected(name):
    with pytest.raises(InputError, match=f"{name} is -1; .* must be 0 or more"):
        MCHFConfig("run", **{name: -1})
