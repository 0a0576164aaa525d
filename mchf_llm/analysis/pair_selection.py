"""Greedy selection of the pairs in a run's pools whose votes would be most informative.

A pair's score is the product of the variance of its vote under the judge, the target probability of its two
completions, and the Jaccard distance of their words. Each selected pair lowers the scores of the prompt's other pairs.
"""

import heapq
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mchf_llm.data.records import Prompt, get_prompt_key
from mchf_llm.runs.directory import RunDirectory, read_versioned_json
from mchf_llm.runs.pool import POOL_FILE, Pool, PoolRow, read_column

# A confident judge can be wrong, and a pair that differs only in word order or punctuation can have a winner.
MIN_VARIANCE, MIN_DISTANCE = 0.01, 0.05
# Bounds the K² candidate pairs of a prompt. The completions with the largest target probabilities are kept.
MAX_COMPLETION_COUNT = 64
# In Thai, Japanese and Chinese, which have no spaces, each character counts as a word.
WORD_PATTERN = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|\w+")


class SelectedPair(NamedTuple):
    prompt: Prompt
    completion_a: str
    completion_b: str


class RowLocation(NamedTuple):
    pool: Pool
    row_index: int
    beta: float
    link: str


def get_pair_key(prompt: Prompt, completion_a: str, completion_b: str) -> Hashable:
    return get_prompt_key(prompt), frozenset((completion_a, completion_b))


def locate_latest_rows(run: RunDirectory) -> list[RowLocation]:
    """Return each prompt's row in the latest finished step that sampled it, in the order of the pools."""
    config = read_versioned_json(run.record_path)["settings"]
    betas = {row["step"]: row.get("beta") for row in run.read_metrics()}
    locations: dict[Hashable, RowLocation] = {}
    for step in run.list_finished_steps():
        if (run.get_step_path(step) / POOL_FILE).exists():
            pool, beta = Pool.read(run.get_step_path(step)), betas.get(step) or config["beta"]
            for index, key in enumerate(map(get_prompt_key, read_column(run.get_step_path(step), "prompt"))):
                locations.pop(key, None)
                locations[key] = RowLocation(pool, index, beta, config["link"])
    return list(locations.values())


def compute_vote_variances(utility: NDArray[np.float64], link: str) -> NDArray[np.float64]:
    """`utility` is not divided by beta. NaN marks a pair that was not judged, which has the largest variance."""
    utility = np.nan_to_num(utility)
    margins = utility if link == "linear" else np.tanh(utility / 2) / 2
    return np.maximum(0.25 - margins**2, MIN_VARIANCE)


def compute_word_distances(texts: Sequence[str]) -> NDArray[np.float64]:
    """Return the Jaccard distances, in the order of `combinations(texts, 2)`."""
    word_sets = [set(WORD_PATTERN.findall(text.casefold())) for text in texts]
    counts = np.array([(len(a & b), len(a) + len(b)) for a, b in combinations(word_sets, 2)]).reshape(-1, 2)
    shared, total = counts.T
    return np.maximum((total - 2 * shared) / np.maximum(total - shared, 1), MIN_DISTANCE)


@dataclass
class PairSelector:
    """`prepare_text` converts a completion to what annotators see. `excluded_keys` come from `get_pair_key`."""

    prepare_text: Callable[[str], str]
    excluded_keys: Collection[Hashable]

    def select_pairs(self, locations: Sequence[RowLocation], count: int) -> list[SelectedPair]:
        """Return up to `count` pairs, in descending order of score."""
        # Only the `count` prompts with the best first pairs can contribute, so no other row stays in memory.
        if len(locations) > count:
            locations = heapq.nlargest(count, locations, key=self._compute_best_score)
        ranked = heapq.merge(*map(self._iterate_pairs, locations), key=lambda item: -item[0])
        return [pair for _, pair in islice(ranked, count)]

    def _compute_best_score(self, location: RowLocation) -> float:
        return next((score for score, _ in self._iterate_pairs(location)), -1.0)

    def _iterate_pairs(self, location: RowLocation) -> Iterator[tuple[float, SelectedPair]]:
        """Yield one prompt's pairs with their scores, which do not increase."""
        row = location.pool[location.row_index]
        if row.skipped or not row.is_judged:
            return
        texts, indices, weights = self._merge_duplicates(row)
        first, second = np.triu_indices(len(texts), 1)
        variances = compute_vote_variances(row.utility[indices[first], indices[second]] * location.beta, location.link)
        scores = variances * (weights[first] + weights[second]) * compute_word_distances(texts)
        prompt, use_counts, selected_count = row.prompt, np.zeros(len(texts)), 0
        del row  # The suspended generator would keep its token ids and utilities in memory.
        for _ in range(len(scores)):
            discounted = scores / ((1 + selected_count) * (1 + use_counts[first] + use_counts[second]))
            best = discounted.argmax()
            scores[best] = -np.inf
            pair = SelectedPair(prompt, texts[first[best]], texts[second[best]])
            if get_pair_key(*pair) not in self.excluded_keys:
                yield float(discounted[best]), pair
                use_counts[[first[best], second[best]]] += 1
                selected_count += 1

    def _merge_duplicates(self, row: PoolRow) -> tuple[list[str], NDArray[np.intp], NDArray[np.float64]]:
        """Return the distinct texts, with the index of one occurrence and the total target probability of each."""
        indices: dict[str, int] = {}
        labels = [indices.setdefault(self.prepare_text(text), index) for index, text in enumerate(row.completions)]
        weights = np.bincount(labels, row.weights).astype(np.float64)
        texts = sorted(indices, key=lambda text: -weights[indices[text]])[:MAX_COMPLETION_COUNT]
        kept = np.array([indices[text] for text in texts])
        return texts, kept, weights[kept]
