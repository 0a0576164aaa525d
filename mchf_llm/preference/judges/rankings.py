"""Rankings of a listwise judge: the lists that it is shown, the parsing of its replies, and their log-odds."""

import math
import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mchf_llm.chain.votes import VoteCounts
from mchf_llm.preference.judges.replies import read_reply_text

# Part of the cache identity. Increment it when the same reply would give different ranks.
RANKING_PARSER_VERSION = 1
# The rank of a completion that the reply omits. Other ranks start at 1, the best.
UNRANKED = 0

LABEL = r"[*\[(]{0,4}(?:(?i:response) ?\[?)?\d{1,4}(?!\d)[*\])]{0,4}"
RANKING = re.compile(rf"{LABEL}(?:\s*[>=]\s*{LABEL})+")


def split_into_lists(order: Sequence[int], max_list_size: int) -> list[list[int]]:
    """Return lists that together contain every pair: `order` itself, or else every pair of its blocks."""
    if len(order) <= max_list_size:
        return [list(order)] if len(order) > 1 else []
    blocks = np.array_split(np.array(order), math.ceil(len(order) / (max_list_size // 2)))
    return [[*first.tolist(), *second.tolist()] for first, second in combinations(blocks, 2)]


def shuffle_into_lists(completion_count: int, ranking_count: int, max_list_size: int, seed: int) -> list[list[int]]:
    """Return the lists of an even number of rankings. Each is also reversed, so every pair is shown in both orders."""
    generator = np.random.default_rng(seed)
    orders = [generator.permutation(completion_count).tolist() for _ in range(ranking_count // 2)]
    lists = [indices for order in orders for indices in split_into_lists(order, max_list_size)]
    return [*lists, *(indices[::-1] for indices in lists)]


def parse_ranks(reply: Any, list_size: int) -> list[int]:
    """Return the rank of each listed completion, from the reply's last longest ranking, such as `[2] > [1] = [3]`.

    It must rank more than half of them, or all if the reply is truncated. Raises the errors of `read_reply_text`.
    """
    text = read_reply_text(reply)
    rankings = [_read_ranking(ranking, list_size) for ranking in RANKING.findall(text.final_text)]
    ranks = max(reversed(rankings), key=len, default={})
    if len(ranks) < (list_size if text.is_truncated else list_size // 2 + 1):
        raise text.build_parse_error()
    return [ranks.get(label, UNRANKED) for label in range(1, list_size + 1)]


def _read_ranking(ranking: str, list_size: int) -> dict[int, int]:
    """Map each valid label to the rank of its first occurrence."""
    ranks: dict[int, int] = {}
    for rank, tied in enumerate(ranking.split(">"), 1):
        for label in map(int, re.findall(r"\d+", tied)):
            if 1 <= label <= list_size:
                ranks.setdefault(label, rank)
    return ranks


def compute_ranking_log_odds(
    completion_count: int, lists: Sequence[Sequence[int]], ranks: Sequence[Sequence[float]], ranking_count: int
) -> Tensor:
    """Return the log-odds of each pair's vote fraction, as `ranking_count` votes and half a vote for each side."""
    wins, ties = np.zeros((2, completion_count, completion_count))
    for indices, list_ranks in zip(lists, ranks, strict=True):
        # NaN is neither less than nor equal to a rank, so an omitted completion gets no votes.
        values = np.where(np.array(list_ranks) == UNRANKED, np.nan, list_ranks)
        wins[np.ix_(indices, indices)] += values < values[:, None]
        ties[np.ix_(indices, indices)] += values == values[:, None]
    counts = VoteCounts(torch.from_numpy(wins), torch.from_numpy(ties))
    log_votes = (ranking_count * counts.scores / counts.totals.clamp(min=1) + 0.5).log()
    return log_votes - log_votes.T
