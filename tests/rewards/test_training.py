"""Reward functions in every method, in evaluation and in a comparison."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from mchf_llm import CompareConfig, InputError, TrainConfig, compare
from mchf_llm.api.method_trainers import TRAINERS
from mchf_llm.cli.main import main
from mchf_llm.runs.pool import Pool
from tests.commands import assert_same_run, read_metrics
from tests.exact import PROMPTS, compute_exact_chain, compute_total_variation, measure_step_distance
from tests.judges import strongly_cyclic
from tests.rewards import functions
from tests.rewards.functions import GOLD, ROWS, count_tokens, gold_reward

GOLD_REWARD = f"{functions.__file__}:gold_reward"
OPTIONS = {"num_generations": 4, "max_completion_length": 3, "learning_rate": 2e-3, "disable_tqdm": True}
# Each prompt occurs with two gold answers.
TRAIN_ROWS = [{"prompt": prompt, "gold": gold} for prompt in PROMPTS for gold in "ab"]
EVAL_ROWS = [{"prompt": prompt, "gold": gold} for prompt in ("bb", "cc") for gold in "ab"]


def build_trainer(model, method="mchf", judge=None, rows=TRAIN_ROWS, eval_rows=None, rewards=gold_reward, **options):
    args = TrainConfig(**{"output_dir": "run", "num_markov_steps": 2, **OPTIONS, **options})
    return TRAINERS[method](model, judge, args, rows, eval_rows, reward_funcs=rewards)


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.mark.parametrize(
    ("method", "judge", "proposal"),
    [
        ("mchf", None, "mixture"),
        ("nlhf", strongly_cyclic, "policy"),
        ("dpo", strongly_cyclic, "mixture"),
        pytest.param("rloo", None, "mixture", marks=pytest.mark.extended),
        ("rloo", strongly_cyclic, "mixture"),
    ],
)
def test_pool_utility_is_the_judge_plus_the_weighted_rewards(enumerable_model, method, judge, proposal):
    options = {"reward_weights": [2, 0.25], "length_penalty": 0.1, "missing_eos_penalty": 0.5, "proposal": proposal}
    metrics = build_trainer(enumerable_model, method, judge, rewards=[gold_reward, count_tokens], **options).train()
    for step in (1, 2):
        pool, gold_rewards = Pool.read(Path(f"run/step-{step}")), []
        for row in map(pool.__getitem__, range(len(pool))):
            prompt, gold = TRAIN_ROWS[row.prompt_index].values()
            texts = [*row.completions, *row.reference_completions]
            matches = np.array([text.startswith(gold) for text in texts])
            lengths = np.array([len(text) for text in texts])
            rewards = 2 * matches + (0.25 - 0.1) * np.minimum(lengths + 1, 3) - 0.5 * (lengths == 3)
            expected = rewards - rewards[:, None] + (judge(prompt, texts) if judge else 0)
            np.testing.assert_allclose(row.utility * 0.5, expected, atol=1e-5)
            assert json.loads(row.rewards)["extra"]["last_id"][:4] == [ids[-1] for ids in row.completion_ids[:4]]
            gold_rewards += list(matches[:4])
        assert metrics[step - 1]["train_rewards/gold_reward/mean"] == pytest.approx(np.mean(gold_rewards))
        assert metrics[step - 1]["train_rewards/progress"] == (step - 1) / 2


def test_held_out_metrics_follow_the_rewards_without_the_penalties(enumerable_model, capsys):
    [metrics] = build_trainer(enumerable_model, eval_rows=EVAL_ROWS, num_markov_steps=1, length_penalty=9).train()
    policy, reference = (
        np.array([
            [completion["text"].startswith(row["gold"]) for completion in group]
            for row, group in zip(EVAL_ROWS, json.loads(Path("run", name).read_text())["groups"], strict=True)
        ]).mean()
        for name in ("step-1/answers.json", "reference-answers.json")
    )  # fmt: skip
    assert metrics["rewards/gold_reward/mean"] == pytest.approx(policy)
    assert metrics["reference_rewards/gold_reward/mean"] == pytest.approx(reference)
    assert metrics["win_rate"] == pytest.approx(0.5 + (policy - reference) / 2)
    assert f"gold_reward {policy:.3f} (reference {reference:.3f})" in capsys.readouterr().out

    flags = ["--model_name_or_path=run", f"--dataset_name={write_rows('test.jsonl', EVAL_ROWS)}", "--best_of=8"]
    for _ in ("sampled", "cached"):
        assert main(["evaluate", *flags, "--reward_funcs", GOLD_REWARD, "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert result["preference_model"] == "gold_reward"
        means = [row["rewards/gold_reward/mean"] for row in result["policies"]]
        assert means[2] > means[0] + 0.3


def test_resume_checks_the_rewards_and_only_the_columns_that_they_read(enumerable_model):
    def read_gold(completions, gold):
        return gold_reward(completions, gold)

    options = {"eval_rows": EVAL_ROWS, "rewards": read_gold, "proposal": "policy"}
    build_trainer(enumerable_model, output_dir="uninterrupted", **options).train()
    build_trainer(enumerable_model, num_markov_steps=1, **options).train()
    with pytest.raises(InputError, match=r"another judge_columns.*--allow_changes judge_columns"):
        build_trainer(enumerable_model, rows=[row | {"gold": "c"} for row in TRAIN_ROWS], **options)
    with pytest.raises(InputError, match="another preference_model"):
        build_trainer(enumerable_model, **options | {"rewards": gold_reward})
    with pytest.raises(InputError, match=r"length_penalty is None, not 0\.1"):
        build_trainer(enumerable_model, length_penalty=0.1, **options)
    build_trainer(enumerable_model, rows=[row | {"id": 1} for row in TRAIN_ROWS], **options).train()
    assert_same_run("run", "uninterrupted")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": PROMPTS}, "column 'gold', but train_dataset has no column"),
        ({"eval_rows": ["bb"]}, "column 'gold', but eval_dataset has no column"),
        ({"rewards": None, "length_penalty": 1}, "needs a preference_model or reward_funcs"),
        (
            {"method": "dpo", "rows": [{"prompt": "a", "chosen": "b", "rejected": "c"}], "length_penalty": 1},
            "length_penalty applies to sampled completions",
        ),
    ],
)
def test_invalid_inputs_are_rejected_before_the_model_loads(options, message):
    with pytest.raises(InputError, match=message):
        build_trainer("missing-model", **options)


@pytest.mark.extended
def test_target_kl_estimates_beta_from_the_rewards(enumerable_model):
    options = {"target_kl": 0.1, "num_markov_steps": 1}
    [first], [second] = (
        build_trainer(enumerable_model, output_dir=f"run-{weight}", reward_weights=[weight], **options).train()
        for weight in (1, 10)
    )
    assert second["beta"] == pytest.approx(10 * first["beta"])


@pytest.mark.extended
def test_comparison_trains_selects_and_evaluates_with_the_rewards(enumerable_model):
    args = TrainConfig("comparison", num_markov_steps=1, **OPTIONS)
    grid = CompareConfig(methods=["mchf"], seeds=[1], best_of=[8])
    result = compare(enumerable_model, None, args, TRAIN_ROWS, EVAL_ROWS, grid=grid, reward_funcs=GOLD_REWARD)
    reference, trained, best = (row["rewards/gold_reward/mean"] for row in result["policies"])
    assert trained == read_metrics(next(Path("comparison/runs").iterdir()))[0]["rewards/gold_reward/mean"]
    assert best > reference + 0.3
    with pytest.raises(InputError, match="another judge_columns"):
        rows = [row | {"gold": "c"} for row in TRAIN_ROWS]
        compare(enumerable_model, None, args, rows, EVAL_ROWS, grid=grid, reward_funcs=GOLD_REWARD)


def compute_gold_log_odds(prompt, completions):
    rewards = torch.tensor([float(completion.startswith(GOLD[prompt])) for completion in completions])
    return (rewards - rewards[:, None]).double().numpy()


@pytest.mark.extended
def test_gold_reward_reaches_the_exact_solution(enumerable_model):
    flags = [f"--model_name_or_path={enumerable_model}", f"--dataset_name={write_rows('rows.jsonl', ROWS * 256)}"]
    flags += ["--max_completion_length=3", "--learning_rate=2e-3", "--per_device_train_batch_size=32"]
    assert main(["train", *flags, "--num_train_epochs=4", "--output_dir=run", "--reward_funcs", GOLD_REWARD]) == 0
    chains = {prompt: compute_exact_chain(enumerable_model, compute_gold_log_odds, prompt, 0.5) for prompt in PROMPTS}
    distance = measure_step_distance(enumerable_model, Path("run"), 3, {key: chain[3] for key, chain in chains.items()})
    initial_distance = min(compute_total_variation(chain[0], chain[3]) for chain in chains.values())
    print(f"total variation: {distance:.3f}, from at least {initial_distance:.3f}")
    assert initial_distance > 0.3
    assert distance < 0.05
