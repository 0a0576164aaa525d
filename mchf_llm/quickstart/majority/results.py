"""The exact and the measured outcome distributions of the majority task, and the voters' head-to-head vote."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from mchf_llm.chain.solver import solve
from mchf_llm.data.chat import encode_prompts
from mchf_llm.data.records import Prompt
from mchf_llm.evaluation.judging import judge_pairs
from mchf_llm.evaluation.metrics import estimate_win_rate
from mchf_llm.policy.policy import Policy
from mchf_llm.quickstart.majority.voters import OUTCOMES, SPELLINGS, VOTERS, classify_completion
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.training.config import MCHFConfig

# `solve` needs a reference probability above 0 for every outcome.
MIN_PROBABILITY = 1e-12

Distribution = dict[str, float]


def compute_outcome_probabilities(policy: Policy, prompts: Sequence[Prompt]) -> Tensor:
    """Return the probabilities of `OUTCOMES`, of shape (prompts, 3), from the standard tokenization of `SPELLINGS`."""
    prompt_ids, columns = encode_prompts(policy.tokenizer, prompts), []
    for option, spellings in SPELLINGS.items():
        candidates = {
            (*ids, stop_id)[: policy.max_completion_length]
            for ids in policy.tokenizer(spellings, add_special_tokens=False)["input_ids"]
            for stop_id in policy.stop_ids
        }
        # Truncation or an unknown token can change the text.
        completions = sorted(ids for ids in candidates if classify_completion(policy.decode(ids)) == option)
        if completions:
            columns.append(policy.score_completions(prompt_ids, [completions] * len(prompts)).exp().sum(1))
        else:
            columns.append(torch.zeros(len(prompts)))
    return torch.stack([*columns, 1 - torch.stack(columns).sum(0)], 1).clamp(min=MIN_PROBABILITY)


def solve_exact_distributions(
    reference: Policy, prompts: Sequence[Prompt], args: MCHFConfig
) -> dict[str, Distribution]:
    """Solve each prompt under the voters' own U, and return the mean distributions of the chain and of RLHF."""
    log_odds = torch.stack([VOTERS.utilities(prompt, list(OUTCOMES)) for prompt in prompts])
    solution = solve(log_odds, compute_outcome_probabilities(reference, prompts), beta=args.beta, link=args.link)
    distributions = {
        "reference": solution.reference,
        "mchf": solution.mchf_iterates(args.num_markov_steps)[-1],
        "rlhf": solution.rlhf,
    }
    return {name: dict(zip(OUTCOMES, rows.mean(0).tolist(), strict=True)) for name, rows in distributions.items()}


def measure_distribution(completions: CompletionSet) -> Distribution:
    counts = Counter(classify_completion(completion.text) for group in completions.groups for completion in group)
    return {outcome: counts[outcome] / counts.total() for outcome in OUTCOMES}


def estimate_vote(candidate: CompletionSet, baseline: CompletionSet, args: MCHFConfig) -> dict[str, float]:
    """Return how often the majority prefers `candidate` to `baseline`, with a 95% interval. A tie counts as half."""
    [wins] = judge_pairs(VOTERS, [(baseline, candidate)], args)
    return estimate_win_rate(wins.overall.mean(1).tolist())
