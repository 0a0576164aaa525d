import json
from itertools import product
from pathlib import Path

import pytest
import torch

from mchf_llm import solve
from mchf_llm.cli.main import main
from mchf_llm.data.chat import encode_prompts
from mchf_llm.data.records import get_prompt_key
from mchf_llm.quickstart.majority import prompts
from mchf_llm.quickstart.majority.baselines import BASELINES
from mchf_llm.quickstart.majority.results import compute_outcome_probabilities
from mchf_llm.quickstart.majority.voters import OUTCOMES, VOTERS, classify_completion
from tests.preference.tasks import save_backbone
from tests.tiny import build_language_model, build_policy, build_tokenizer, compute_reference_log_probs

WORDS = ["pick", "blue", "red", "Blue"]


def build_color_policy(max_completion_length):
    tokenizer = build_tokenizer(WORDS)
    return build_policy(build_language_model(vocabulary=len(tokenizer)), max_completion_length, tokenizer=tokenizer)


def test_prompt_splits_are_disjoint():
    keys = [get_prompt_key(prompt) for split in prompts.SPLIT_SLICES for prompt in prompts.build_prompts(split)]
    assert len(set(keys)) == len(keys) == len(prompts.OBJECTS)


def test_majority_prefers_blue_but_the_reward_selects_red():
    log_odds = VOTERS.utilities("prompt", ["blue", "Red.", "blue or red"])
    assert (log_odds[1:, 0] > 0).all()
    solution = solve(log_odds, [0.17, 0.26, 0.57], beta=0.1)
    assert solution.mchf_iterates(4)[-1, 0] > 0.7
    assert solution.rlhf[1] > 0.99


@pytest.mark.parametrize("max_completion_length", [1, 2])
def test_outcome_probabilities_match_enumeration(max_completion_length):
    policy, prompt = build_color_policy(max_completion_length), "pick blue"
    [prompt_ids], expected = encode_prompts(policy.tokenizer, [prompt]), torch.zeros(len(OUTCOMES))
    sequences = product(range(len(policy.tokenizer)), repeat=max_completion_length)
    for ids in {ids[: ids.index(0) + 1] if 0 in ids else ids for ids in sequences}:
        log_prob = compute_reference_log_probs(policy.model, list(prompt_ids), list(ids)).sum().detach()
        expected[OUTCOMES.index(classify_completion(policy.decode(ids)))] += log_prob.exp()
    torch.testing.assert_close(compute_outcome_probabilities(policy, [prompt])[0], expected)


def test_majority_task_runs_on_tiny_models(tmp_path, capsys, monkeypatch):
    splits = {"train": slice(2), "test": slice(2, 6)}
    monkeypatch.setattr(prompts, "SPLIT_SLICES", splits)
    monkeypatch.setitem(BASELINES["dpo"].options, "max_steps", 2)
    policy = build_color_policy(1)
    policy.model.save_pretrained("model")
    policy.tokenizer.save_pretrained("model")
    flags = [
        "quickstart", "--task=majority", "--model_name_or_path=model", "--num_markov_steps=2",
        f"--preference_backbone={save_backbone(tmp_path / 'bert', 'bert')}", "--max_completion_length=1",
    ]  # fmt: skip
    assert main(flags) == 0
    assert "Exact chain" in capsys.readouterr().out
    results = json.loads(Path("runs/majority/results.json").read_text())
    assert list(results["votes"]) == ["reference", "rloo", "dpo"]
    for vote in results["votes"].values():
        assert vote["win_rate_low"] < vote["win_rate"] < vote["win_rate_high"]
    groups = json.loads(Path("runs/majority/mchf/step-2/answers.json").read_text())["groups"]
    texts = [completion["text"].lower() for group in groups for completion in group]
    assert results["sampled"]["mchf"]["blue"] == texts.count("blue") / len(texts)

    Path("runs/majority/results.json").unlink()
    assert main(flags) == 0
    assert json.loads(Path("runs/majority/results.json").read_text()) == results
