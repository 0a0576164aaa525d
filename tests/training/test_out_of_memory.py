"""Scoring and training halve `tokens_per_pass` when the device runs out of memory."""

from itertools import count

import pytest
import torch

from mchf_llm.cli.main import main
from mchf_llm.modeling.prefix_tree import PrefixTree
from mchf_llm.modeling.sequences import PromptCompletion
from mchf_llm.optimization.engine import Engine
from mchf_llm.training.config import MCHFConfig
from mchf_llm.utils.lockstep import Lockstep
from tests.commands import assert_same_run, build_train_command
from tests.exact import TEXTS
from tests.tiny import build_language_model, build_policy

SEQUENCES = [PromptCompletion((first, 1, 2), (3, last)) for first in range(8) for last in range(4)]


def limit_tokens(monkeypatch, max_token_count):
    compute_hidden_states = PrefixTree.compute_hidden_states

    def compute_with_limit(tree, backbone):
        if len(tree.tokens) > max_token_count:
            raise torch.OutOfMemoryError
        return compute_hidden_states(tree, backbone)

    monkeypatch.setattr(PrefixTree, "compute_hidden_states", compute_with_limit)


def test_scoring_backs_off_until_a_single_sequence_does_not_fit(monkeypatch, caplog):
    scorer = build_policy(build_language_model()).scorer
    expected = scorer.score_completions(SEQUENCES)
    limit_tokens(monkeypatch, 10)
    torch.testing.assert_close(scorer.score_completions(SEQUENCES), expected)
    assert scorer.tokens_per_pass == 8
    assert "Out of memory while scoring; retrying with tokens_per_pass=8" in caplog.text
    limit_tokens(monkeypatch, 3)
    with pytest.raises(torch.OutOfMemoryError):
        scorer.score_completions(SEQUENCES)


def test_scoring_with_sharded_weights_does_not_back_off(monkeypatch):
    scorer, lockstep = build_policy(build_language_model()).scorer, Lockstep()
    scorer.synchronize_passes(lockstep)
    limit_tokens(monkeypatch, 10)
    with pytest.raises(torch.OutOfMemoryError), lockstep.synchronize_ranks():
        scorer.score_completions(SEQUENCES)


def test_repeated_update_discards_its_partial_gradients(enumerable_model, monkeypatch, capsys, caplog):
    flags = ["--optim=sgd", "--learning_rate=0.1", "--gradient_accumulation_steps=2", "--num_markov_steps=1"]
    command = build_train_command(enumerable_model, *flags, prompts=TEXTS[1:17])
    assert main([*command, "--output_dir=expected"]) == 0
    backpropagate_loss, call_numbers = Engine.backpropagate_loss, count(1)

    def fail_second_backward(engine, loss):
        backpropagate_loss(engine, loss)
        if next(call_numbers) == 2:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Engine, "backpropagate_loss", fail_second_backward)
    assert main(command) == 0
    assert "Out of memory while training" in capsys.readouterr().err + caplog.text
    assert_same_run("run", "expected")


@pytest.mark.parametrize(
    ("sharding", "synchronize", "expected"), [(None, False, True), (None, True, False), ("fsdp", False, False)]
)
def test_one_of_several_processes_repeats_an_update_only_before_any_collective_call(
    monkeypatch, sharding, synchronize, expected
):
    engine = Engine(torch.nn.Linear(1, 1), [], MCHFConfig("run"))
    monkeypatch.setattr(MCHFConfig, "world_size", 2)
    monkeypatch.setattr(MCHFConfig, "sharding", sharding)
    with engine.run_micro_batch(synchronize):
        engine.backpropagate_loss(engine.model(torch.ones(1)).sum())
    assert engine.can_restart_update == expected
    engine.start_update()
    assert engine.can_restart_update == (sharding is None)
