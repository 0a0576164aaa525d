"""A change in the private API of TRL or transformers is an error, never a silently different run."""

import pytest
import torch
import trl
from transformers import Trainer

from mchf_llm import DPOTrainer, InputError, RLOOTrainer
from mchf_llm.baselines.private_api import replace_attribute
from mchf_llm.baselines.transformers_internals import TRAINER_METHODS, ResumableTrainer
from mchf_llm.baselines.trl_internals import (
    DPO_METHODS,
    RLOO_METHODS,
    TokenizedDPOTrainer,
    TokenizedRLOOTrainer,
    TRLAdapter,
)
from mchf_llm.runs.pool import Pool
from tests.commands import assert_same_run


@pytest.mark.parametrize(
    ("trainer_class", "owner", "name"),
    [
        (RLOOTrainer, trl.RLOOTrainer, "_tokenize_prompts"),
        (DPOTrainer, trl.DPOTrainer, "_prepare_dataset"),
        (DPOTrainer, Trainer, "_save_checkpoint"),
    ],
)
def test_renamed_method_is_an_error_before_training(trainer_factory, monkeypatch, trainer_class, owner, name):
    monkeypatch.setattr(owner, f"{name}_v2", getattr(owner, name), raising=False)
    monkeypatch.delattr(owner, name)
    with pytest.raises(InputError, match=f"is not supported.*{owner.__name__} has no method {name}"):
        trainer_factory(trainer_class)


def test_changed_signature_is_an_error_before_training(trainer_factory, monkeypatch):
    monkeypatch.setattr(trl.RLOOTrainer, "_tokenize_prompts", lambda self, prompts, images: None)
    with pytest.raises(InputError, match=r"_tokenize_prompts takes \(prompts, images\), expected \(prompts\)"):
        trainer_factory(RLOOTrainer)


def test_bypassed_tokenize_prompts_override_is_an_error_before_the_first_update(trainer_factory, monkeypatch):
    monkeypatch.delattr(TokenizedRLOOTrainer, "_tokenize_prompts")
    monkeypatch.setattr(trl.RLOOTrainer, "compute_loss", lambda *args, **kwargs: pytest.fail("an update started"))
    with pytest.raises(InputError, match="did not score the token ids of prompt"):
        trainer_factory(RLOOTrainer).train()


def test_renamed_attribute_is_an_error():
    with pytest.raises(InputError, match="object has no attribute precompute_ref_logps"):
        replace_attribute("trl", object(), "precompute_ref_logps", True)


@pytest.mark.parametrize(
    ("subclass", "checked"),
    [
        (ResumableTrainer, TRAINER_METHODS),
        (TRLAdapter, DPO_METHODS.keys() & RLOO_METHODS.keys()),
        (TokenizedDPOTrainer, DPO_METHODS),
        (TokenizedRLOOTrainer, RLOO_METHODS),
    ],
)
def test_every_private_override_is_checked(subclass, checked):
    methods = {name for name, value in vars(subclass).items() if callable(value) and not name.startswith("__")}
    assert {name for name in methods if name.startswith("_")} <= set(checked)


def test_rloo_result_is_independent_of_the_order_of_trl_calls(trainer_factory, monkeypatch):
    expected = trainer_factory(RLOOTrainer, name="expected", num_markov_steps=1)
    expected.train()
    generate, score = trl.RLOOTrainer._generate, trl.RLOOTrainer._get_per_token_logps_and_entropies
    calculate_rewards, calls = trl.RLOOTrainer._calculate_rewards, {}

    def reward_before_scoring(self, prompts):
        _, completion_ids, completions = result = generate(self, prompts)
        calls["rewards"] = calculate_rewards(self, [{}], prompts, completions, completion_ids)
        return result

    def record_scoring(self, model, input_ids, attention_mask, logits_to_keep, *args, **kwargs):
        calls["scoring"] = (model, input_ids, attention_mask, logits_to_keep)
        return score(self, model, input_ids, attention_mask, logits_to_keep, *args, **kwargs)

    def score_policy_last(self, *args):
        model, input_ids, attention_mask, logits_to_keep = calls["scoring"]
        with torch.no_grad():
            self._get_per_token_logps_and_entropies(model, input_ids.flip(0), attention_mask.flip(0), logits_to_keep)
        return calls["rewards"]

    actual = trainer_factory(RLOOTrainer, name="actual", num_markov_steps=1)
    monkeypatch.setattr(trl.RLOOTrainer, "_generate", reward_before_scoring)
    monkeypatch.setattr(trl.RLOOTrainer, "_get_per_token_logps_and_entropies", record_scoring)
    monkeypatch.setattr(trl.RLOOTrainer, "_calculate_rewards", score_policy_last)
    actual.train()

    assert_same_run(actual.run_directory.path, expected.run_directory.path)
    actual_pool, expected_pool = (Pool.read(trainer.run_directory.get_step_path(1)) for trainer in (actual, expected))
    assert expected_pool.column("log_policy") != expected_pool.column("log_reference")
    for column in ("log_policy", "log_reference", "utility"):
        torch.testing.assert_close(actual_pool.column(column), expected_pool.column(column), atol=1e-5, rtol=0)
