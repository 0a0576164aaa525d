"""Measure how far `comparisons_per_prompt` moves a step's target from that of all pairs.

python scripts/comparison_curve.py --preference_model JUDGE --pool runs/mchf/step-2
python scripts/comparison_curve.py --preference_model JUDGE --dataset_name prompts.jsonl --completions pools.json

The judge is called once on all pairs. Each limit then replays those judgments, one ordered pair per request.
"""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from statistics import fmean, stdev

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from mchf_llm.chain.links import compute_utility
from mchf_llm.chain.resampling import compute_total_variation
from mchf_llm.chain.seminorm import compute_seminorm
from mchf_llm.data.chat import encode_prompts
from mchf_llm.data.reading import read_prompts
from mchf_llm.data.records import as_messages, get_prompt_key
from mchf_llm.modeling.loading import load_model, load_tokenizer
from mchf_llm.policy.policy import Policy
from mchf_llm.preference.pairwise import PairwiseJudge, Question
from mchf_llm.preference.registry import load_preference_model
from mchf_llm.runs.pool import JudgedGroup, Pool, SampledGroup, ScoredGroup, stack_column
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.targets import Targets

REQUEST_FRACTIONS = (1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2)
# The simulated preference for the first position, in log-odds: its mean, and its standard deviation over pairs.
POSITION_BIAS = (1.0, 0.5)


class ReplayJudge(PairwiseJudge):
    """`matrices[prompt][i, j]` is the log-odds of completion j when i is shown first."""

    def __init__(self, groups: Sequence[ScoredGroup], matrices: Tensor) -> None:
        self.log_odds = {
            (get_prompt_key(group.prompt), first, second): -value
            for group, matrix in zip(groups, matrices.tolist(), strict=True)
            for first, row in zip(map(self.prepare_completion, group.completions), matrix, strict=True)
            for second, value in zip(map(self.prepare_completion, group.completions), row, strict=True)
        }

    def read(self, questions: Sequence[Question]) -> Iterator[dict[int, float]]:
        keys = [(get_prompt_key(prompt), first, second) for prompt, first, second in questions]
        yield {index: self.log_odds[key] for index, key in enumerate(keys)}


def sample_first_pool(options: argparse.Namespace) -> list[ScoredGroup]:
    """In step 1 all 2K completions are samples of the reference model, so their log-probabilities cancel."""
    prompts, size = read_prompts(options.dataset_name), 2 * options.num_generations
    prompts = prompts[:: max(1, len(prompts) // options.num_prompts)][: options.num_prompts]
    if not options.completions.exists():
        policy = Policy(
            load_model(AutoModelForCausalLM, options.model_name_or_path, torch.float32),
            load_tokenizer(options.model_name_or_path),
            temperature=options.temperature,
            max_completion_length=options.max_completion_length,
        )
        samples = policy.generate(encode_prompts(policy.tokenizer, prompts), size, range(len(prompts)))
        options.completions.write_text(json.dumps([[policy.decode(each.ids) for each in group] for group in samples]))
    zeros, pools = [0.0] * size, json.loads(options.completions.read_text())
    return [
        SampledGroup(index, as_messages(prompt), [], [], texts[:size], []).with_log_probs(
            proposal=zeros, reference=zeros, policy=zeros
        )
        for index, (prompt, texts) in enumerate(zip(prompts, pools, strict=True))
    ]


def compute_weights(groups: Sequence[ScoredGroup], log_odds: Tensor, targets: Targets) -> Tensor:
    """Return the weights that training would distil."""
    utilities = compute_utility(log_odds, "logit", targets.beta).numpy()
    judged = [
        JudgedGroup(
            **{field.name: getattr(group, field.name) for field in fields(ScoredGroup)}, utility=utility, seminorm=0.0
        )
        for group, utility in zip(groups, utilities, strict=True)
    ]
    return stack_column(targets.build_rows(judged, 1, 0.0), "weights")


def print_curve(groups: Sequence[ScoredGroup], options: argparse.Namespace) -> None:
    prompts, texts = [group.prompt for group in groups], [group.completions for group in groups]
    size = len(texts[0])
    targets = Targets(options.method, MCHFConfig(num_generations=size // 2, beta=options.beta))
    exact = torch.stack(load_preference_model(options.preference_model).batch_utilities(prompts, texts))
    # A symmetric term cancels if both orders are judged, so it leaves the target of all pairs unchanged.
    noise = torch.randn(exact.shape, generator=torch.Generator().manual_seed(0)).triu(1)
    bias = POSITION_BIAS[0] + POSITION_BIAS[1] * (noise + noise.mT)
    judges = [ReplayJudge(groups, exact), ReplayJudge(groups, exact - bias)]
    expected, all_count = compute_weights(groups, exact, targets), size * (size - 1)

    print("| Requests | Mean TV | 95% interval | 90th percentile | Mean TV with position bias | Median seminorm |")
    for limit in (0, *(round(fraction * all_count) for fraction in REQUEST_FRACTIONS), all_count):
        estimates = [
            torch.stack(judge.estimate_utilities(prompts, texts, limit)) if limit else 0 * exact for judge in judges
        ]
        errors, biased_errors = (
            compute_total_variation(compute_weights(groups, estimate, targets), expected) for estimate in estimates
        )
        mean, margin = fmean(errors.tolist()), 1.96 * stdev(errors.tolist()) / math.sqrt(len(errors))
        print(
            f"| {limit} | {mean:.3f} | {mean - margin:.3f} to {mean + margin:.3f} | {errors.quantile(0.9):.3f} "
            f"| {biased_errors.mean():.3f} | {compute_seminorm(estimates[0].double()).median():.3f} |"
        )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    add("--preference_model", required=True)
    source.add_argument("--pool", type=Path, help="A step directory of a run with the mixture proposal.")
    source.add_argument("--dataset_name", help="Prompts for which to sample a first step's pool.")
    add("--completions", type=Path, default=Path("pools.json"), help="Holds the samples, and is reused if it exists.")
    add("--model_name_or_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--num_prompts", type=int, default=40)
    add("--num_generations", type=int, default=8)
    add("--temperature", type=float, default=0.7)
    add("--max_completion_length", type=int, default=40)
    add("--method", choices=("mchf", "nlhf", "rlhf", "sppo"), default="mchf")
    add("--beta", type=float, default=0.5)
    return parser.parse_args()


if __name__ == "__main__":
    parsed = parse_options()
    pool = Pool.read(parsed.pool) if parsed.pool else None
    print_curve([pool[index] for index in range(len(pool))] if pool else sample_first_pool(parsed), parsed)
