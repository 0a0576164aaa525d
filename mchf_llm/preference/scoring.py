"""A judge's predictions on labelled pairs."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mchf_llm.data.records import Comparison
from mchf_llm.errors import InputError
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.groups import GroupedJudge
from mchf_llm.preference.learned.batches import split_into_tiles
from mchf_llm.preference.pairwise import PairwiseJudge, combine_orders
from mchf_llm.preference.skipping import collect_skipped_prompts
from mchf_llm.utils.distributed import Process
from mchf_llm.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)

COMPLETIONS_PER_TILE = 32
TILES_PER_CALL = 16


class Predictions(NamedTuple):
    """`log_odds` favour `response_a`. `orders` is the result of `judge_both_orders` for a `PairwiseJudge`."""

    comparisons: list[Comparison]
    log_odds: Tensor
    orders: Tensor | None


def predict_pairs(
    judge: PreferenceModel, comparisons: Sequence[Comparison], process: Process, by_group: bool = False
) -> Predictions:
    """Return predictions for the pairs of every prompt that the judge does not skip.

    Pairs are grouped by prompt, so that a judge that encodes completions separately encodes each once. With
    `by_group`, the log-odds of a `GroupedJudge` have a column for each group.
    """
    # A pairwise judge's cost is per pair, so large tiles would save nothing and stall the progress bar.
    judge_tiles, tile_size = (
        (judge.judge_both_orders, 2)
        if isinstance(judge, PairwiseJudge)
        else (judge.pair_utilities, COMPLETIONS_PER_TILE)
    )
    if by_group and isinstance(judge, GroupedJudge):
        judge_tiles = judge.judge_by_group
    tiles, results = list(split_into_tiles(comparisons, tile_size)), []
    with (
        create_progress_bar(process, "Evaluating", len(comparisons), "pair") as bar,
        collect_skipped_prompts() as skipped,
    ):
        for start in range(0, len(tiles), TILES_PER_CALL):
            batch = tiles[start : start + TILES_PER_CALL]
            pairs = [[(pair.response_b, pair.response_a) for pair in tile] for tile in batch]
            results += judge_tiles([tile[0].prompt for tile in batch], pairs)
            bar.update(sum(map(len, batch)))
    judged = [(tile, result) for tile, result in zip(tiles, results, strict=True) if tile[0].prompt not in skipped]
    ordered = [pair for tile, _ in judged for pair in tile]
    if not ordered:
        raise InputError(f"the judge declined the prompts of all {len(comparisons)} pairs; use another judge")
    if skipped:
        message = "Excluded %d of %d pairs from the metrics, because the judge declined their prompts."
        logger.warning(message, len(comparisons) - len(ordered), len(comparisons))
    outputs = torch.cat([result for _, result in judged])
    if isinstance(judge, PairwiseJudge):
        return Predictions(ordered, combine_orders(outputs), outputs)
    return Predictions(ordered, outputs, None)
