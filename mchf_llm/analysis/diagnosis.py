"""Tests whether a reward explains a judge, with each prompt's sampled completions as the finite space."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mchf_llm.analysis.majority import find_choices
from mchf_llm.analysis.recommendation import SAMPLE_COUNT, recommend_beta
from mchf_llm.chain import rules
from mchf_llm.chain.chunking import choose_chunk_size
from mchf_llm.chain.jackknife import correct_weights
from mchf_llm.chain.resampling import build_pool_state, compute_effective_sample_size, compute_total_variation
from mchf_llm.chain.seminorm import compute_preference_cycle_mean, find_preference_cycle
from mchf_llm.chain.solver import Solution, solve
from mchf_llm.data.records import Prompt
from mchf_llm.errors import InputError
from mchf_llm.evaluation.config import DiagnoseConfig
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.skipping import collect_skipped_prompts
from mchf_llm.utils.distributed import iterate_rank_shards
from mchf_llm.utils.seeding import Stream, derive_seed

logger = logging.getLogger(__name__)

PromptMetrics = dict[str, Tensor]

METHODS = ("mchf", "nlhf", "rlhf")
METHOD_PAIRS = ("mchf_nlhf", "mchf_rlhf", "nlhf_rlhf")
QUANTILES = {"min": 0.0, "p10": 0.1, "median": 0.5, "p90": 0.9, "max": 1.0}
BETAS = (2.0, 1.0, 0.5, 0.25, 0.1)
SAMPLE_COUNTS = (4, 8, 16)
SIMULATED_POOL_COUNT = 1024
MAX_EXAMPLE_COUNT = 3
# A reward is enough if MCHF and NLHF are within this total variation of RLHF on this fraction of the prompts.
TV_TOLERANCE = 0.05
MIN_PROMPT_FRACTION = 0.9


class JudgedCompletions(NamedTuple):
    """`lengths` is prompts × K, in tokens, and `log_odds` is prompts × K × K."""

    prompts: list[Prompt]
    completions: list[list[str]]
    lengths: Tensor
    log_odds: Tensor


def sample_and_judge(
    policy: Policy, judge: PreferenceModel, prompts: Sequence[EncodedPrompt], args: DiagnoseConfig
) -> JudgedCompletions:
    """Prompts that the judge declines are excluded: their log-odds of 0 would count as a perfect reward."""
    rows = []
    batch_size = policy.count_prompts_per_batch([prompt.ids for prompt in prompts], args.num_generations)
    for shard in iterate_rank_shards(args, "Sampling and judging", len(prompts), batch_size):
        seeds = [derive_seed(args.seed, Stream.DIAGNOSIS, prompt=index) for index in shard]
        samples = policy.generate([prompts[index].ids for index in shard], args.num_generations, seeds)
        texts = [
            policy.decoder.decode_group(*prompts[index], [sample.ids for sample in group]).texts
            for index, group in zip(shard, samples, strict=True)
        ]
        lengths = torch.tensor([[len(sample.ids) for sample in group] for group in samples], dtype=torch.float64)
        sources = [prompts[index].source for index in shard]
        with collect_skipped_prompts() as skipped:
            log_odds = judge.batch_utilities(sources, texts)
        rows += [row for row in zip(sources, texts, lengths, log_odds, strict=True) if row[0] not in skipped]
    if not rows:
        raise InputError("the judge declined every prompt; use other prompts or another preference_model")
    if len(rows) < len(prompts):
        logger.warning("Excluded %d of %d prompts, which the judge declined.", len(prompts) - len(rows), len(prompts))
    kept_prompts, kept_texts, kept_lengths, kept_log_odds = zip(*rows, strict=True)
    return JudgedCompletions(
        list(kept_prompts), list(kept_texts), torch.stack(kept_lengths), torch.stack(kept_log_odds)
    )


def compute_diagnosis(judged: JudgedCompletions, args: DiagnoseConfig) -> dict[str, Any]:
    betas = sorted({*BETAS, args.beta}, reverse=True)
    metrics = {beta: _solve_in_chunks(judged, beta, args.link, _measure_methods) for beta in betas}
    forecasts = {beta: _compute_forecast(judged, metrics[beta], beta, args) for beta in betas}
    unscaled = _solve_in_chunks(judged, 1.0, args.link, _measure_utility)
    return {
        "prompts": len(judged.prompts),
        "num_generations": args.num_generations,
        "beta": args.beta,
        "link": args.link,
        "seminorm": _compute_quantiles(unscaled["seminorm"]),
        "reward_range": _compute_quantiles(unscaled["reward_range"]),
        "cyclic_triples": float(unscaled["cyclic_triples"].mean()) / math.comb(args.num_generations, 3),
        "cycles": _describe_strongest_cycles(judged, unscaled, args.link),
        "majority": _compare_majority_with_reward(judged, unscaled["reward"]),
        "distances": {pair: _compute_quantiles(metrics[args.beta][pair]) for pair in METHOD_PAIRS},
        "length": _summarize_length_bias(judged.lengths, unscaled, metrics[args.beta]),
        "betas": [{"beta": beta, **forecast} for beta, forecast in forecasts.items()],
        "reward_is_enough": forecasts[args.beta]["reward_is_enough"],
        "recommendation": recommend_beta(
            float(unscaled["max_utility"].max()), lambda beta: _forecast_default_pool(judged, beta, args)
        ),
    }


def _solve_in_chunks(
    judged: JudgedCompletions, beta: float, link: str, measure: Callable[[Solution, Tensor], PromptMetrics]
) -> PromptMetrics:
    """Return `measure(solution, lengths)` for all prompts. A solution holds many K × K temporaries for each prompt."""
    chunk_size = choose_chunk_size(judged.log_odds)
    chunks = zip(judged.log_odds.split(chunk_size), judged.lengths.split(chunk_size), strict=True)
    metrics = [measure(solve(log_odds, beta=beta, link=link), lengths) for log_odds, lengths in chunks]
    return {name: torch.cat([chunk[name] for chunk in metrics]) for name in metrics[0]}


def _measure_utility(solution: Solution, lengths: Tensor) -> PromptMetrics:
    utility, length_differences = solution.utility, lengths[:, None, :] - lengths[:, :, None]
    is_longer = (length_differences > 0).double()
    return {
        "seminorm": solution.seminorm,
        "cycle_mean": compute_preference_cycle_mean(utility),
        "max_utility": utility.amax((-2, -1)),
        "reward": solution.reward,
        "reward_range": solution.reward.amax(-1) - solution.reward.amin(-1),
        "cyclic_triples": solution.cyclic_triples,
        "length_utility_product": (length_differences * utility).sum((-2, -1)),
        "squared_length_differences": length_differences.square().sum((-2, -1)),
        "squared_utilities": utility.square().sum((-2, -1)),
        "longer_pairs": is_longer.sum((-2, -1)),
        "longer_net_wins": (is_longer * utility.sign()).sum((-2, -1)),
    }


def _measure_methods(solution: Solution, lengths: Tensor) -> PromptMetrics:
    return {
        **solution.distances,
        **{f"{name}_length": (distribution * lengths).sum(-1) for name, distribution in solution.laws.items()},
        "kl": solution.kl(solution.mchf),
        "steps_needed": solution.steps_needed(TV_TOLERANCE),
    }


def _compute_quantiles(values: Tensor) -> dict[str, float]:
    return {name: float(values.quantile(level)) for name, level in QUANTILES.items()}


def _select_examples(scores: Tensor) -> list[int]:
    """Return the indices of the prompts with the largest positive scores."""
    indices = scores.argsort(descending=True, stable=True)[:MAX_EXAMPLE_COUNT]
    return indices[scores[indices] > 0].tolist()


def _describe_strongest_cycles(judged: JudgedCompletions, unscaled: PromptMetrics, link: str) -> list[dict[str, Any]]:
    cycles = []
    for index in _select_examples(unscaled["cycle_mean"]):
        utility = solve(judged.log_odds[index], link=link).utility
        cycle = find_preference_cycle(utility)
        cycles.append({
            "prompt": judged.prompts[index],
            "seminorm": float(unscaled["seminorm"][index]),
            "answers": [judged.completions[index][item] for item in cycle],
            "utilities": utility[cycle, cycle[1:] + cycle[:1]].tolist(),
        })  # fmt: skip
    return cycles


def _compare_majority_with_reward(judged: JudgedCompletions, rewards: Tensor) -> dict[str, Any]:
    choices = find_choices(judged.log_odds, rewards)
    examples = [
        {
            "prompt": judged.prompts[index],
            "majority_choice": judged.completions[index][choices.majority_index[index]],
            "reward_choice": judged.completions[index][choices.reward_index[index]],
            "win_probability": float(choices.margin[index].sigmoid()),
        }
        for index in _select_examples(choices.margin.where(choices.differs, 0))
    ]
    return {
        "differs_from_reward": float(choices.differs.double().mean()),
        "no_majority_choice": float((~choices.has_majority_choice).double().mean()),
        "examples": examples,
    }


def _forecast_default_pool(judged: JudgedCompletions, beta: float, args: DiagnoseConfig) -> dict[str, float]:
    kl = _solve_in_chunks(judged, beta, args.link, lambda solution, _: {"kl": solution.kl(solution.mchf)})["kl"]
    return {"kl": float(kl.mean()), **_simulate_first_step(judged.log_odds, SAMPLE_COUNT, beta, args)}


def _summarize_length_bias(lengths: Tensor, unscaled: PromptMetrics, metrics: PromptMetrics) -> dict[str, float | None]:
    """Compare completions within each prompt. A metric is None if the lengths or the utilities are constant."""
    totals = {name: float(values.sum()) for name, values in unscaled.items()}
    scale = math.sqrt(totals["squared_length_differences"] * totals["squared_utilities"])
    pair_count = totals["longer_pairs"]
    return {
        "correlation": totals["length_utility_product"] / scale if scale else None,
        "longer_wins": (totals["longer_net_wins"] / pair_count + 1) / 2 if pair_count else None,
        "reference": float(lengths.mean()),
        **{name: float(metrics[f"{name}_length"].mean()) for name in METHODS},
    }


def _compute_forecast(
    judged: JudgedCompletions, metrics: PromptMetrics, beta: float, args: DiagnoseConfig
) -> dict[str, Any]:
    """Return the predicted behaviour of MCHF at `beta`."""
    distance_from_reward = torch.maximum(metrics["mchf_rlhf"], metrics["nlhf_rlhf"])
    near_reward = float((distance_from_reward <= TV_TOLERANCE).double().mean())
    steps = metrics["steps_needed"].quantile(MIN_PROMPT_FRACTION, interpolation="higher")
    return {
        "kl": float(metrics["kl"].mean()),
        "steps_needed": int(steps) if steps.isfinite() else None,
        "distance_from_reward": float(distance_from_reward.median()),
        "near_reward": near_reward,
        "reward_is_enough": near_reward >= MIN_PROMPT_FRACTION,
        "pools": [_simulate_first_step(judged.log_odds, count, beta, args) for count in SAMPLE_COUNTS],
    }


def _simulate_first_step(log_odds: Tensor, sample_count: int, beta: float, args: DiagnoseConfig) -> dict[str, float]:
    """Return the trainer's first-step metrics on pools of 2 × `sample_count`, resampled from the completions."""
    prompts = (torch.arange(max(SIMULATED_POOL_COUNT, len(log_odds))) % len(log_odds))[:, None, None]
    generator = torch.Generator().manual_seed(args.seed)
    indices = torch.randint(log_odds.shape[-1], (len(prompts), 2 * sample_count), generator=generator)
    utility = solve(log_odds[prompts, indices[:, :, None], indices[:, None, :]], beta=beta, link=args.link).utility
    zeros = utility.new_zeros(indices.shape)
    state = build_pool_state(utility, zeros, zeros)
    target = rules.mchf(state)
    weights = correct_weights(rules.mchf, state, target, sample_count)
    return {
        "num_generations": sample_count,
        "ess": float(compute_effective_sample_size(weights).mean()),
        # For a mixture pool, this is the `bias` of `estimate_pool_errors`, without its two further jackknife passes.
        "pool_bias": float(compute_total_variation(state.at(target).policy_weights, weights).mean()),
    }
