"""Training batches that encode each completion once, regardless of how many pairs contain it."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from mchf_llm.data.column_selection import get_row_key
from mchf_llm.data.records import Comparison
from mchf_llm.preference.learned.encoding import TextEncoder
from mchf_llm.preference.truncation import EncodedText


@dataclass
class PairBatch:
    """`pairs[n]` indexes the two completions of `comparisons[n]` among the completions in `texts`."""

    texts: list[EncodedText] = field(default_factory=list)
    pairs: list[tuple[int, int]] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)

    def add_tile(self, tile: Sequence[Comparison], encoder: TextEncoder) -> None:
        indices = {completion: len(self.texts) + index for index, completion in enumerate(_list_completions(tile))}
        self.texts += [encoder.encode(tile[0].prompt, completion) for completion in indices]
        self.pairs += [(indices[pair.response_a], indices[pair.response_b]) for pair in tile]
        self.comparisons += tile


def form_batches(comparisons: Sequence[Comparison], encoder: TextEncoder, size: int, seed: int) -> list[PairBatch]:
    """Partition the pairs into batches of about `size` completions, and at most twice as many."""
    tiles = list(split_into_tiles(comparisons, size))
    random.Random(seed).shuffle(tiles)
    batches: list[PairBatch] = []
    for tile in tiles:
        # A tile joins the current batch if that brings the batch closer to `size`.
        if not batches or len(batches[-1].texts) + len(_list_completions(tile)) / 2 > size:
            batches.append(PairBatch())
        batches[-1].add_tile(tile, encoder)
    return batches


def form_cross_batches(
    comparisons: Sequence[Comparison], encoder: TextEncoder, size: int, seed: int
) -> list[PairBatch]:
    """Form cross-encoder batches: each pair is one text, with its two completions in random order."""
    generator, pair_count = random.Random(seed), max(1, size // 2)
    shuffled = generator.sample(comparisons, len(comparisons))
    batches = [
        PairBatch(comparisons=shuffled[start : start + pair_count]) for start in range(0, len(shuffled), pair_count)
    ]
    for batch in batches:
        for index, pair in enumerate(batch.comparisons):
            order = generator.choice((1, -1))
            batch.texts.append(encoder.encode(pair.prompt, *(pair.response_a, pair.response_b)[::order]))
            batch.pairs.append((2 * index, 2 * index + 1) if order == 1 else (2 * index + 1, 2 * index))
    return batches


def _list_completions(comparisons: Sequence[Comparison]) -> list[str]:
    return list(dict.fromkeys(text for pair in comparisons for text in (pair.response_a, pair.response_b)))


def split_into_tiles(comparisons: Sequence[Comparison], size: int) -> Iterator[list[Comparison]]:
    """Yield each prompt's pairs. Above `2 * size` completions, yield the pairs of each two blocks of `size`."""
    by_prompt: dict[Hashable, list[Comparison]] = defaultdict(list)
    for pair in comparisons:
        by_prompt[get_row_key(pair.prompt)].append(pair)
    for pairs in by_prompt.values():
        completions = _list_completions(pairs)
        block_size = 2 * size if len(completions) <= 2 * size else size
        block_indices = {completion: index // block_size for index, completion in enumerate(completions)}
        tiles: dict[frozenset[int], list[Comparison]] = defaultdict(list)
        for pair in pairs:
            tiles[frozenset((block_indices[pair.response_a], block_indices[pair.response_b]))].append(pair)
        yield from tiles.values()
