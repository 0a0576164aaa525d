"""The head-to-head win rates of all models, and the metrics of each."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations_with_replacement, compress
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mchf_llm.data.records import Prompt
from mchf_llm.evaluation.group_win_rates import estimate_group_win_rates
from mchf_llm.evaluation.judging import find_judged_prompts, judge_pairs
from mchf_llm.evaluation.length_control import PairResult, estimate_length_controlled_win_rate, get_pair_lengths
from mchf_llm.evaluation.metrics import compute_completion_metrics, estimate_clustered_win_rate
from mchf_llm.evaluation.rewards import compute_mean_rewards
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.runs.directory import FORMAT_VERSION
from mchf_llm.utils.distributed import Process

# The reference model's name in stored results.
REFERENCE_NAME = "starting model"
EXAMPLE_COUNT = 8

# One seed's completions by model name, `REFERENCE_NAME` first.
Replicate = Mapping[str, CompletionSet]
PairResults = dict[tuple[str, str], PairResult]


def build_result_header(reference_name: str, judge_name: str | None, chosen_by_own_judge: bool) -> dict[str, Any]:
    """Return the first keys of `evaluation.json` and `comparison.json`."""
    return {
        "format_version": FORMAT_VERSION,
        "starting_model": reference_name,
        "preference_model": judge_name,
        "chosen_by_own_judge": chosen_by_own_judge,
    }


def compute_evaluation_results(
    judge: PreferenceModel, replicates: Sequence[Replicate], args: Process, details: Mapping[str, dict[str, Any]]
) -> dict[str, Any]:
    """Judge every model pair, and average over `replicates`.

    `head_to_head[i][j]` is the win rate of model i against model j. `details[name]` is added to that model's row.
    A prompt that a judge declined anywhere is excluded from every win rate, so that the rates remain comparable.
    """
    names, results = list(replicates[0]), [_judge_all_pairs(judge, replicate, args) for replicate in replicates]
    is_judged = find_judged_prompts(
        (pair.wins for result in results for pair in result.values()),
        [index for detail in details.values() for index in detail.get("skipped_prompt_indices", ())],
    )
    results = [{key: _select_prompts(pair, is_judged) for key, pair in result.items()} for result in results]
    matrix = np.full((len(names), len(names)), 0.5)
    for first, second in zip(*np.triu_indices(len(names), 1), strict=True):
        matrix[second, first] = fmean(result[names[first], names[second]].wins.mean() for result in results)
        matrix[first, second] = 1 - matrix[second, first]

    policies, prompts = [], replicates[0][REFERENCE_NAME].prompts
    for index, name in enumerate(names):
        worst_index = min((other for other in range(len(names)) if other != index), key=matrix[index].__getitem__)
        metrics = [compute_completion_metrics(replicate[name]) for replicate in replicates]
        policies.append({
            "name": name,
            **_compute_reference_win_rates(judge, name, results, list(compress(prompts, is_judged))),
            "worst_case": float(matrix[index, worst_index]),
            "worst_against": names[worst_index],
            **{key: _compute_optional_mean([row[key] for row in metrics]) for key in metrics[0]},
            **compute_mean_rewards(judge, [replicate[name] for replicate in replicates], args),
            **details.get(name, {}),
        })  # fmt: skip
    examples = [
        {"prompt": prompt, "answers": [_build_example(replicates[0][name], index) for name in names]}
        for index, prompt in enumerate(prompts[:EXAMPLE_COUNT])
    ]
    counts = {"prompts": int(is_judged.sum()), "skipped_prompts": int((~is_judged).sum())}
    return {**counts, "policies": policies, "head_to_head": matrix.tolist(), "examples": examples}


def _select_prompts(result: PairResult, mask: NDArray[np.bool_]) -> PairResult:
    return PairResult(result.lengths[mask.repeat(result.wins.shape[1])], result.wins[mask], result.group_wins[mask])


def _judge_all_pairs(judge: PreferenceModel, replicate: Replicate, args: Process) -> PairResults:
    name_pairs = list(combinations_with_replacement(replicate, 2))
    model_pairs = [(replicate[first], replicate[second]) for first, second in name_pairs]
    judged = zip(name_pairs, model_pairs, judge_pairs(judge, model_pairs, args), strict=True)
    return {names: PairResult(get_pair_lengths(pair), wins.overall, wins.by_group) for names, pair, wins in judged}


def _compute_reference_win_rates(
    judge: PreferenceModel, name: str, results: Sequence[PairResults], prompts: Sequence[Prompt]
) -> dict[str, Any]:
    between = [result[REFERENCE_NAME, name] for result in results]
    within = [result[model, model] for result in results for model in (REFERENCE_NAME, name)]
    rates = np.array([result.wins.mean(1) for result in between])
    group_rates = np.array([result.group_wins.mean(1) for result in between])
    estimate = partial(estimate_clustered_win_rate, prompts=prompts)
    return {
        **estimate(rates.mean(0)),
        **estimate_group_win_rates(judge, group_rates.mean(0), estimate),
        "win_rate_by_seed": rates.mean(1).tolist(),
        "length_controlled_win_rate": estimate_length_controlled_win_rate(between, within),
    }


def _compute_optional_mean(values: Sequence[float | None]) -> float | None:
    return fmean(value or 0.0 for value in values) if None not in values else None


def _build_example(completions: CompletionSet, prompt_index: int) -> dict[str, Any]:
    completion = completions.groups[prompt_index][0]
    return {"text": completion.text, "finished": completion.finished}
