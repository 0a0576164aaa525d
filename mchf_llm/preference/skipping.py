"""Prompts that a judge declines, as a content filter does. They are counted, and carry no preference."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from mchf_llm.data.records import Prompt, as_text, get_prompt_key
from mchf_llm.errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_MAX_SKIPPED_FRACTION = 0.05
# The limit applies to at least this many prompts, or one declined prompt in the first batch would exceed it.
MIN_PROMPT_COUNT = 100


class SkippedPrompts:
    """A set of prompts, in which a string equals the single user message with the same content."""

    def __init__(self) -> None:
        self.keys: set[Hashable] = set()

    def __contains__(self, prompt: Prompt) -> bool:
        return bool(self.keys) and get_prompt_key(prompt) in self.keys

    def __len__(self) -> int:
        return len(self.keys)


_collectors: ContextVar[tuple[SkippedPrompts, ...]] = ContextVar("collectors", default=())


@contextmanager
def collect_skipped_prompts() -> Iterator[SkippedPrompts]:
    """Collect the prompts that any judge skips in this block. Their log-odds are 0, but are not judgments."""
    skipped = SkippedPrompts()
    token = _collectors.set((*_collectors.get(), skipped))
    try:
        yield skipped
    finally:
        _collectors.reset(token)


class SkipCounter:
    """Counts one judge's distinct prompts in this process. A prompt's most recent outcome counts."""

    def __init__(self, max_fraction: float) -> None:
        self.max_fraction = max_fraction
        self._seen_keys: set[Hashable] = set()
        self._skipped_keys: set[Hashable] = set()

    def record_batch(self, prompts: Sequence[Prompt], declined: Sequence[Prompt]) -> None:
        """Count `prompts`, report those in `declined`, and raise if the skipped fraction exceeds the limit."""
        keys, declined_keys = set(map(get_prompt_key, prompts)), set(map(get_prompt_key, declined))
        self._seen_keys |= keys
        self._skipped_keys = (self._skipped_keys - keys) | declined_keys
        if not declined:
            return
        counts = f"{len(self._skipped_keys)} of {len(self._seen_keys)} prompts"
        example = repr(as_text(declined[0])[:60])
        if len(self._skipped_keys) / max(len(self._seen_keys), MIN_PROMPT_COUNT) > self.max_fraction:
            raise InputError(
                f"the judge declined {counts}, such as {example}, which exceeds max_skipped_fraction="
                f"{self.max_fraction}; use another judge, or raise that option in the judge's YAML file"
            )
        # Only errors are printed by every rank, and each rank judges other prompts.
        logger.error(
            "The judge has declined %s so far, most recently %s (max_skipped_fraction=%s). A declined prompt carries "
            "no preference: all of its log-odds are 0, as for ties.",
            *(counts, example, self.max_fraction),
        )
        for collector in _collectors.get():
            collector.keys |= declined_keys
