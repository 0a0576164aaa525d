"""Step sizes and custom rules."""

import json

import pyarrow.parquet as pq
import pytest
import torch

from mchf_llm import InputError, MCHFConfig, MCHFTrainer, NLHFConfig, NLHFTrainer
from tests.exact import TEXTS
from tests.judges import compute_reward_log_odds, strongly_cyclic

ONE_STEP_OPTIONS = {"num_markov_steps": 1, "max_completion_length": 3, "num_eval_prompts": 0}


def read_first_pool(trainer, *columns):
    table = pq.read_table(trainer.run_directory.get_step_path(1) / "pool.parquet")
    return [torch.tensor(table[column].to_pylist(), dtype=torch.float64) for column in columns]


def test_all_shards_use_the_step_size_of_the_median_seminorm(enumerable_model, tmp_path):
    def scale_by_prompt_length(prompt, completions):
        return len(prompt) * strongly_cyclic(prompt, completions)

    args = NLHFConfig(str(tmp_path), kernel_steps=1, cache_tokens=100, **ONE_STEP_OPTIONS)
    trainer = NLHFTrainer(enumerable_model, scale_by_prompt_length, args, TEXTS[1:18])
    [metrics] = trainer.train()
    utility, target, seminorms = read_first_pool(trainer, "utility", "target", "seminorm")
    assert seminorms.min() < seminorms.median() < seminorms.max()
    assert metrics["step_size"] == pytest.approx(1 / (1 + float(seminorms.median()) ** 2))
    assert metrics["contraction_bound"] == pytest.approx(1 - float((-2 * seminorms.median()).exp()))
    torch.testing.assert_close(target, metrics["step_size"] * utility.mean(1))


def maximin(state):
    """The example rule of the docs."""
    return state.reference_utility.amin(-2)


def test_custom_rule_sets_the_target(enumerable_model, tmp_path):
    args = MCHFConfig(str(tmp_path), **ONE_STEP_OPTIONS)
    trainer = MCHFTrainer(
        enumerable_model, lambda _, texts: compute_reward_log_odds(texts), args, TEXTS[1:9], rule=maximin
    )
    trainer.train()
    utility, target = read_first_pool(trainer, "utility", "target")
    assert target.any()
    assert torch.equal(target, utility.amin(1))
    assert json.loads(trainer.run_directory.record_path.read_text())["method"] == "maximin"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda state: state.utility, "returned shape"),
        (lambda state: None, "a NoneType"),
        (lambda state: state.log_ratio / 0, "NaN"),
    ],
)
def test_invalid_rule_is_rejected_before_any_model_loads(tmp_path, rule, message):
    with pytest.raises(InputError, match=message):
        MCHFTrainer("no/such-model", strongly_cyclic, MCHFConfig(str(tmp_path)), ["a"], rule=rule)
