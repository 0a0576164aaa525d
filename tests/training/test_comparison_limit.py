"""`comparisons_per_prompt`: which pairs are judged, the imputed matrix, and its use in training."""

import json
from collections import Counter
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch

from mchf_llm import InputError, MCHFConfig, MCHFTrainer, PairwiseJudge, Panel, RLOOTrainer, load_preference_model
from mchf_llm.chain.imputation import Judgments, impute_log_odds
from mchf_llm.chain.resampling import compute_total_variation
from mchf_llm.preference.skipping import collect_skipped_prompts
from tests.commands import assert_same_run, read_metrics
from tests.exact import TEXTS
from tests.judges import ROCK_PAPER_SCISSORS, compute_vote_log_odds, strongly_cyclic

COMPLETIONS = [f"{index:02}" for index in range(16)]


class RecordingJudge(PairwiseJudge):
    """Reads the matrix function `compute_matrix` one ordered pair at a time."""

    def __init__(self, compute_matrix, position_bias=0.0, max_question_count=None):
        self.compute_matrix, self.position_bias = compute_matrix, position_bias
        self.questions, self.max_question_count = [], max_question_count

    def read(self, questions):
        self.questions += questions
        if self.max_question_count and len(self.questions) > self.max_question_count:
            raise InputError("the judge is out of credit")
        yield {
            index: None if prompt == "declined" else self.compute_matrix(prompt, pair)[1, 0] + self.position_bias
            for index, (prompt, *pair) in enumerate(questions)
        }


def build_matrix_function(matrix):
    return lambda prompt, completions: matrix[np.ix_(*[list(map(int, completions))] * 2)]


def build_reward_matrix(seed):
    rewards = np.random.default_rng(seed).normal(size=16)
    return rewards - rewards[:, None]


def compute_target(log_odds):
    """The first MCHF step at beta 0.5."""
    return (torch.as_tensor(log_odds) / 0.5).softmax(-1).mean(0)


@pytest.mark.parametrize("limit", [1, 16, 60, 120, 239])
def test_limit_is_met_and_no_pair_is_repeated_before_all_are_judged(limit):
    judge = RecordingJudge(build_matrix_function(build_reward_matrix(0)))
    judge.estimate_utilities(["Hi"], [COMPLETIONS], limit)
    assert len(set(judge.questions)) == len(judge.questions) == limit
    assert len({frozenset(question[1:]) for question in judge.questions}) == min(limit, 120)


@pytest.mark.parametrize("position_bias", [0, 3])
def test_reward_is_recovered_despite_position_bias(position_bias):
    expected = build_reward_matrix(0)
    [actual] = RecordingJudge(build_matrix_function(expected), position_bias).estimate_utilities(
        ["Hi"], [COMPLETIONS], 40
    )
    assert float(compute_total_variation(compute_target(actual), compute_target(expected))) < 0.03


def test_best_completions_get_more_comparisons():
    matrix = build_reward_matrix(0)
    judge = RecordingJudge(build_matrix_function(matrix))
    judge.estimate_utilities(["Hi"], [COMPLETIONS], 60)
    counts = Counter(int(text) for question in judge.questions for text in question[1:])
    ranked_counts = [counts[index] for index in matrix.mean(0).argsort()]
    assert sum(ranked_counts[-4:]) > 1.5 * sum(ranked_counts[:4])


def test_cycle_is_kept_on_judged_pairs_and_extended_to_imputed_pairs():
    classes = np.arange(15) % 3
    expected = ROCK_PAPER_SCISSORS[np.ix_(classes, classes)].astype(float)
    judge = RecordingJudge(build_matrix_function(expected))
    actual = torch.stack(judge.estimate_utilities(list("012345"), [COMPLETIONS[:15]] * 6, 60)).numpy()
    expected, is_judged = np.broadcast_to(expected, actual.shape), np.zeros(actual.shape, dtype=bool)
    for prompt, first, second in (map(int, question) for question in judge.questions):
        is_judged[prompt, first, second] = is_judged[prompt, second, first] = True
    np.testing.assert_allclose(actual[is_judged], expected[is_judged], atol=0.2)
    # A reward explains none of this matrix, so a Bradley-Terry imputation would have a coefficient of about 0.
    coefficient = (actual * expected)[~is_judged].sum() / np.square(expected)[~is_judged].sum()
    assert coefficient > 0.3


def test_majority_of_three_is_closer_to_its_target_than_with_ties_for_unjudged_pairs():
    errors = []
    for seed in range(8):
        generator = np.random.default_rng(seed)
        expected = compute_vote_log_odds(generator.normal(size=(3, 16)))
        judge = RecordingJudge(build_matrix_function(expected))
        [actual] = judge.estimate_utilities([str(seed)], [COMPLETIONS], 60)
        judged = np.zeros((16, 16))
        for _, first, second in judge.questions:
            judged[int(first), int(second)] = expected[int(first), int(second)]
        targets = torch.stack([compute_target(actual.double()), compute_target(judged - judged.T)])
        errors.append(compute_total_variation(targets, compute_target(expected)))
    imputed_error, tied_error = torch.stack(errors).mean(0).tolist()
    assert imputed_error < min(0.12, 0.8 * tied_error)


def test_both_orders_of_every_pair_give_the_exact_matrix():
    ordered = np.random.default_rng(0).normal(size=(5, 5))
    first, second = np.array(list(permutations(range(5), 2))).T
    actual = impute_log_odds(5, Judgments(first, second, ordered[first, second]))
    np.testing.assert_allclose(actual, (ordered - ordered.T) / 2, atol=1e-12)


@pytest.mark.parametrize("position_bias", [0, 2])
def test_indifferent_judge_gives_ties(position_bias):
    judge = RecordingJudge(build_matrix_function(np.zeros((16, 16))), position_bias)
    assert float(judge.estimate_utilities(["Hi"], [COMPLETIONS], 30)[0].abs().max()) < 0.01


def test_estimate_depends_on_neither_order_duplicates_nor_batch():
    judge = RecordingJudge(build_matrix_function(compute_vote_log_odds(np.random.default_rng(0).normal(size=(3, 16)))))
    [expected] = judge.estimate_utilities(["Hi"], [COMPLETIONS], 30)
    groups = [["00"], [*COMPLETIONS[::-1], "03"], COMPLETIONS[:9]]
    single, actual, _ = judge.estimate_utilities(["Go", "Hi", "Stop"], groups, 30)
    assert torch.equal(actual[:16, :16].flip(0, 1), expected)
    assert torch.equal(actual[16], actual[12])
    assert single.tolist() == [[0]]


def test_panel_imputes_only_its_pairwise_member():
    pairwise = RecordingJudge(build_matrix_function(build_reward_matrix(0)))
    function = load_preference_model(build_matrix_function(compute_vote_log_odds(np.arange(16)[None])))
    [actual] = Panel([pairwise, function]).estimate_utilities(["Hi"], [COMPLETIONS], 20)
    assert len(pairwise.questions) == 20
    [estimate] = pairwise.estimate_utilities(["Hi"], [COMPLETIONS], 20)
    torch.testing.assert_close(actual, (estimate + function.utilities("Hi", COMPLETIONS)) / 2)


def test_declined_prompt_is_skipped_and_gets_no_second_round():
    judge = RecordingJudge(build_matrix_function(build_reward_matrix(0)))
    with collect_skipped_prompts() as skipped:
        declined, judged = judge.estimate_utilities(["declined", "Hi"], [COMPLETIONS] * 2, 30)
    assert Counter(question.prompt for question in judge.questions) == {"declined": 12, "Hi": 30}
    assert ["declined" in skipped, "Hi" in skipped] == [True, False]
    assert not declined.any()
    assert judged.any()


def test_limit_below_the_pool_size_is_rejected():
    with pytest.raises(InputError, match="comparisons_per_prompt is 15; it must be at least twice num_generations=8"):
        MCHFConfig("run", comparisons_per_prompt=15)


def build_trainer(model, judge, directory, trainer_class=MCHFTrainer):
    options = {"num_markov_steps": 2, "max_completion_length": 3, "learning_rate": 2e-3, "disable_tqdm": True}
    return trainer_class(model, judge, MCHFConfig(directory, comparisons_per_prompt=16, **options), TEXTS[1:5])


def test_resumed_run_sends_the_same_questions_and_gives_the_same_adapter(enumerable_model):
    judge = RecordingJudge(strongly_cyclic)
    build_trainer(enumerable_model, judge, "complete").train()
    assert len(judge.questions) == 2 * sum(row["judge_calls"] for row in read_metrics("complete")) == 2 * 4 * 16

    # The judge fails in the third round of step 2.
    failing, resumed = RecordingJudge(strongly_cyclic, max_question_count=100), RecordingJudge(strongly_cyclic)
    with pytest.raises(InputError, match="out of credit"):
        build_trainer(enumerable_model, failing, "resumed").train()
    build_trainer(enumerable_model, resumed, "resumed").train()
    assert resumed.questions == judge.questions[64:]
    assert_same_run("resumed", "complete")
    assert json.loads(Path("resumed/run.json").read_text())["plan"]["comparisons_per_prompt"] == 16


@pytest.mark.extended
def test_rloo_meets_the_limit(enumerable_model):
    judge = RecordingJudge(strongly_cyclic)
    rows = build_trainer(enumerable_model, judge, "run", RLOOTrainer).train()
    assert len(judge.questions) == 2 * sum(row["judge_calls"] for row in rows) == 2 * 4 * 16


def test_judge_without_a_cost_per_pair_warns(enumerable_model, caplog):
    build_trainer(enumerable_model, strongly_cyclic, "run")
    assert "comparisons_per_prompt has no effect" in caplog.text
