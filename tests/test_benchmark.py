"""Both sides of the benchmark process the stated number of tokens. Nothing here is timed."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import LlamaModel

from tests.tiny import build_language_model


@pytest.mark.parametrize(("side", "batch_count", "prompt_copies"), [("time_mchf", 1, 1), ("time_grpo", 2, 4)])
def test_a_training_step_processes_the_stated_tokens(tmp_path, monkeypatch, side, batch_count, prompt_copies):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    build_language_model(vocabulary=50).config.save_pretrained(tmp_path)
    case = importlib.import_module("benchmarks.cases").CASES["short"]
    case = replace(case, shape=str(tmp_path), prompts=2, prompt_tokens=30, generations=4, new_tokens=20, repeats=1)
    trained_counts, forward = [], LlamaModel.forward

    def count_trained_tokens(self, **inputs):
        output = forward(self, **inputs)
        trained_counts.append(inputs["input_ids"].numel() * output.last_hidden_state.requires_grad)
        return output

    monkeypatch.setattr(LlamaModel, "forward", count_trained_tokens)
    [sample] = getattr(importlib.import_module("benchmarks.training"), side)(case)
    timed_counts = [count for count in trained_counts if count][-batch_count:]
    assert sum(timed_counts) == pytest.approx(2 * (prompt_copies * 30 + 4 * 20), rel=0.06)
    assert sample["new_tokens"] == 2 * 4 * 20
    assert sample["seconds"] == pytest.approx(sample["sample"] + sample["score"] + sample["train"])
