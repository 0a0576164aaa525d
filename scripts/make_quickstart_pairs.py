"""Sample completions of the quickstart's training prompts, and label every pair by the raters' majority.

python scripts/make_quickstart_pairs.py
"""

import itertools
import json

import torch
import yaml
from transformers import AutoModelForCausalLM

from mchf_llm.data.chat import encode_prompts
from mchf_llm.data.reading import read_prompts
from mchf_llm.data.records import Prompt
from mchf_llm.modeling.loading import load_model, load_tokenizer
from mchf_llm.policy.policy import Policy
from mchf_llm.preference.judges.panel import MajorityJudge
from mchf_llm.quickstart import DIRECTORY
from mchf_llm.quickstart.raters import RATERS

COMPLETIONS_PER_PROMPT = 5


def sample_completions(prompts: list[Prompt]) -> list[list[str]]:
    """Sample from the quickstart's reference model, at its temperature and completion length."""
    recipe = yaml.safe_load((DIRECTORY / "mchf.yaml").read_text(encoding="utf-8"))
    name = recipe["model_name_or_path"]
    policy = Policy(
        load_model(AutoModelForCausalLM, name, torch.float32),
        load_tokenizer(name),
        temperature=recipe["temperature"],
        max_completion_length=recipe["max_completion_length"],
    )
    samples = policy.generate(encode_prompts(policy.tokenizer, prompts), COMPLETIONS_PER_PROMPT, range(len(prompts)))
    return [[policy.decode(sample.ids) for sample in group] for group in samples]


def write_pairs(prompts: list[Prompt], completions: list[list[str]]) -> None:
    judge = MajorityJudge(RATERS)
    rows, prompts_with_cycles = [], 0
    for prompt, group in zip(prompts, completions, strict=True):
        texts = list(dict.fromkeys(group))
        wins = judge.win_probability(judge.utilities(prompt, texts))
        prompts_with_cycles += bool((wins == 1).float().matrix_power(3).trace())
        for a, b in itertools.combinations(range(len(texts)), 2):
            rows.append({"prompt": prompt, "response_a": texts[a], "response_b": texts[b], "p_a": float(wins[b, a])})
    (DIRECTORY / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    print(f"{len(rows)} pairs; {prompts_with_cycles} of {len(prompts)} prompts have a preference cycle of length 3")


if __name__ == "__main__":
    training_prompts = read_prompts(DIRECTORY / "prompts_train.jsonl")
    write_pairs(training_prompts, sample_completions(training_prompts))
