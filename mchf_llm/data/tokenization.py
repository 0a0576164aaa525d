"""Tokenization with bounded memory. A fast tokenizer needs several hundred bytes for each token of one call."""

from collections.abc import Iterator, Sequence

from transformers import PreTrainedTokenizerBase

MAX_BATCH_CHARACTERS = 2**16
# The upper limit of `max_prompt_length` and `max_length`.
MAX_EXACT_TOKENS = 2**20
# A bound on the extra tokens that one chunk boundary causes.
MAX_BOUNDARY_TOKENS = 64


def tokenize_texts(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], add_special_tokens: bool
) -> list[tuple[int, ...]]:
    """Return the token ids of each text.

    The ids are exact for a text of at most `MAX_EXACT_TOKENS` tokens. A longer text exceeds every length limit, so
    only its length is of use. It is tokenized in chunks, and its ids may differ at their boundaries.
    """
    token_ids = []
    for batch in _batch_by_characters(texts):
        if len(batch[0]) > MAX_BATCH_CHARACTERS and (ids := _tokenize_if_over_limit(tokenizer, batch[0])):
            token_ids.append(ids)
        else:
            token_ids += map(tuple, tokenizer(batch, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
    return token_ids


def clip_texts(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], min_tokens: int, keeps_end: bool = False
) -> list[str]:
    """Drop the characters of `texts` that certainly lie beyond their first `min_tokens` tokens in total, or their last.

    Texts that are clipped still have more than `min_tokens` tokens. The cost depends on that, not on their length.
    """
    if sum(map(len, texts)) <= MAX_BATCH_CHARACTERS:
        return list(texts)
    direction, clipped, remaining = -1 if keeps_end else 1, [], min_tokens
    for text in texts[::direction]:
        chunks = []
        for start in range(0, len(text), MAX_BATCH_CHARACTERS)[::direction]:
            if remaining < 0:
                break
            chunks.append(text[start : start + MAX_BATCH_CHARACTERS])
            token_count = len(tokenizer(chunks[-1], add_special_tokens=False, verbose=False)["input_ids"])
            remaining -= max(0, token_count - MAX_BOUNDARY_TOKENS)
        clipped.append("".join(chunks[::direction]))
    return clipped[::direction]


def _batch_by_characters(texts: Sequence[str]) -> Iterator[list[str]]:
    """Yield consecutive batches of at most `MAX_BATCH_CHARACTERS`. A longer text forms its own batch."""
    batch: list[str] = []
    character_count = 0
    for text in texts:
        if batch and character_count + len(text) > MAX_BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
        batch.append(text)
        character_count += len(text)
    if batch:
        yield batch


def _tokenize_if_over_limit(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[int, ...] | None:
    """Tokenize `text` in chunks, and return the ids only if it certainly has more than `MAX_EXACT_TOKENS` tokens."""
    starts = range(0, len(text), MAX_BATCH_CHARACTERS)
    ids: list[int] = []
    # Interning saves a 32-byte int object for each token.
    interned: dict[int, int] = {}
    for start in starts:
        chunk = tokenizer(text[start : start + MAX_BATCH_CHARACTERS], add_special_tokens=False, verbose=False)
        ids += (interned.setdefault(token, token) for token in chunk["input_ids"])
    return tuple(ids) if len(ids) > MAX_EXACT_TOKENS + MAX_BOUNDARY_TOKENS * len(starts) else None
