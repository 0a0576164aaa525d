"""Detection of a prompt that a server truncated without an error, from the reply's `usage.prompt_tokens`.

The server's tokenizer is unknown, and some servers omit cached tokens from the count. An implausible count is
therefore confirmed by a second request.
"""

from collections.abc import Callable
from contextlib import suppress
from secrets import token_hex
from typing import Any

from mchf_llm.utils.http import RequestRejectedError

# Some proxies report a small constant instead of a count.
MIN_PROMPT_TOKENS = 32
MAX_CHARACTERS_PER_TOKEN = 6
# Almost every tokenizer has at least one token per word.
MIN_TOKENS_PER_WORD = 0.75
# A truncated prompt typically fills the context, or half of it, to within a few tokens.
CONTEXT_GRANULARITY, CONTEXT_TOLERANCE = 1024, 4
PADDING_WORD_COUNT = 16


def detect_truncation(text: str, reply: Any, request_reply: Callable[[str], Any]) -> int | None:
    """Return the number of tokens to which the server truncated `text`, or None if there is no evidence of it."""
    token_count, words = _get_prompt_tokens(reply), text.split()
    if token_count is None or not _is_suspicious(token_count, words):
        return None
    # A random prefix misses the server's prefix cache, and raises the count unless the server truncates.
    padding = " ".join(token_hex(2) for _ in range(PADDING_WORD_COUNT))
    try:
        padded_count = _get_prompt_tokens(request_reply(f"{padding}\n\n{text}"))
    except RequestRejectedError:
        # This server rejects a prompt that exceeds its context.
        return None
    is_truncated = padded_count == token_count or (padded_count or token_count) < MIN_TOKENS_PER_WORD * len(words)
    return token_count if is_truncated else None


def _get_prompt_tokens(reply: Any) -> int | None:
    with suppress(LookupError, TypeError):
        if (token_count := reply["usage"]["prompt_tokens"]) >= MIN_PROMPT_TOKENS:
            return int(token_count)
    return None


def _is_suspicious(token_count: int, words: list[str]) -> bool:
    min_expected_count = max(len(words), sum(map(len, words)) / MAX_CHARACTERS_PER_TOKEN)
    fills_context = (token_count + CONTEXT_TOLERANCE) % CONTEXT_GRANULARITY <= 2 * CONTEXT_TOLERANCE
    return token_count < min_expected_count or fills_context
