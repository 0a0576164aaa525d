"""Metrics of completions, and the confidence interval of a win rate."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import combinations
from statistics import fmean, stdev

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from mchf_llm.data.records import Prompt, get_prompt_key
from mchf_llm.runs.completions import CompletionSet, EvaluationCompletion

CONFIDENCE = 0.95
NGRAM_SIZE = 3


def estimate_win_rate(rates: Sequence[float]) -> dict[str, float]:
    """Return the mean of per-prompt `rates` and its 95% interval. The prompt is the unit of independence."""
    mean = fmean(rates)
    margin = 1.0
    if len(rates) > 1:
        # The quantile of Student's t. `scipy.stats` has it too, but takes most of a second to import.
        margin = float(stdtrit(len(rates) - 1, (1 + CONFIDENCE) / 2)) * stdev(rates) / len(rates) ** 0.5
    return {"win_rate": mean, "win_rate_low": max(0.0, mean - margin), "win_rate_high": min(1.0, mean + margin)}


def estimate_clustered_win_rate(rates: NDArray[np.float64], prompts: Sequence[Prompt]) -> dict[str, float]:
    """Duplicates of a prompt each count in the mean, but form one cluster in the confidence interval."""
    mean, deviations = float(rates.mean()), defaultdict[Hashable, float](float)
    for prompt, rate in zip(prompts, rates.tolist(), strict=True):
        deviations[get_prompt_key(prompt)] += rate - mean
    return estimate_win_rate([mean + total * len(deviations) / len(rates) for total in deviations.values()])


def _list_ngrams(ids: Sequence[int]) -> list[tuple[int, ...]]:
    """A completion shorter than `NGRAM_SIZE` counts as one n-gram."""
    return [tuple(ids[start : start + NGRAM_SIZE]) for start in range(max(1, len(ids) - NGRAM_SIZE + 1))]


def compute_repetition(ids: Sequence[int]) -> float:
    """Return the fraction of n-grams that repeat an earlier one in the same completion."""
    ngrams = _list_ngrams(ids)
    return 1 - len(set(ngrams)) / len(ngrams)


def compute_diversity(group: Sequence[EvaluationCompletion]) -> float:
    """Return the mean Jaccard distance between the n-gram sets of two completions of one prompt."""
    ngrams = [set(_list_ngrams(completion.ids)) for completion in group]
    return fmean(len(first ^ second) / len(first | second) for first, second in combinations(ngrams, 2))


def compute_completion_metrics(completion_set: CompletionSet) -> dict[str, float | None]:
    completions = [completion for group in completion_set.groups for completion in group]
    log_ratios = [completion.log_ratio for completion in completions if completion.log_ratio is not None]
    return {
        "kl": fmean(log_ratios) if log_ratios else None,
        "length": fmean(len(completion.ids) for completion in completions),
        "cut_off": fmean(not completion.finished for completion in completions),
        "repetition": fmean(compute_repetition(completion.ids) for completion in completions),
        "diversity": fmean(map(compute_diversity, completion_set.groups))
        if len(completion_set.groups[0]) > 1
        else None,
    }
