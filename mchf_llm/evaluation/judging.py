"""Pairwise judging of two models' completions."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mchf_llm.errors import InputError
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.groups import predict_wins
from mchf_llm.preference.skipping import collect_skipped_prompts
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.utils.distributed import Process, all_gather_objects, iterate_rank_shards

PROMPTS_PER_CALL = 32

ModelPair = tuple[CompletionSet, CompletionSet]
FloatArray = NDArray[np.float64]


class Wins(NamedTuple):
    """Win probabilities of shape (prompts, comparisons), and of shape (prompts, comparisons, voter groups).

    `log_odds` are those of `overall`, which saturates.
    """

    overall: FloatArray
    by_group: FloatArray
    log_odds: FloatArray


def list_comparisons(model_pair: ModelPair) -> list[tuple[int, int]]:
    """Return the index pairs to judge for each prompt, excluding same-seed completions, which would tie too often."""
    first, second = model_pair
    index_pairs = product(range(len(first.groups[0])), range(len(second.groups[0])))
    return [(i, j) for i, j in index_pairs if i != j or first.stream != second.stream]


def judge_pairs(judge: PreferenceModel, model_pairs: Sequence[ModelPair], args: Process) -> list[Wins]:
    """Return, for each model pair, the second model's win probabilities.

    All comparisons of a prompt go into one call, so that the judge can encode each completion once. The row of a
    prompt that the judge declines is NaN.
    """
    prompts, comparisons = model_pairs[0][0].prompts, list(map(list_comparisons, model_pairs))
    rows = []
    for shard in iterate_rank_shards(args, "Judging", len(prompts), PROMPTS_PER_CALL):
        text_pairs = [
            [
                (first.groups[index][i].text, second.groups[index][j].text)
                for (first, second), index_pairs in zip(model_pairs, comparisons, strict=True)
                for i, j in index_pairs
            ]
            for index in shard
        ]
        with collect_skipped_prompts() as skipped:
            judgments = predict_wins(judge, prompts[shard.start : shard.stop], text_pairs)
        for index, wins in zip(shard, judgments, strict=True):
            rows.append(np.full(wins.shape, np.nan) if prompts[index] in skipped else wins.numpy())
    results = np.split(np.stack(all_gather_objects(args, rows)), np.cumsum(list(map(len, comparisons)))[:-1], axis=1)
    return [Wins(result[..., 1], result[..., 2:], result[..., 0]) for result in results]


def find_judged_prompts(results: Iterable[FloatArray], skipped_indices: Sequence[int] = ()) -> NDArray[np.bool_]:
    """Return the mask of the prompts that were declined in none of `results` and are not in `skipped_indices`."""
    is_judged = ~np.isnan(np.concatenate(list(results), axis=1)).any(1)
    is_judged[list(skipped_indices)] = False
    if not is_judged.any():
        raise InputError(f"the judge declined all {len(is_judged)} evaluation prompts; use another judge")
    return is_judged
