"""Converts sampled tokens to the texts that pools store, and that judges and reports receive."""

import logging
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from mchf_llm.data.reasoning import find_open_tag, format_reasoning_hint, has_unfinished_reasoning
from mchf_llm.data.records import Prompt, split_tools
from mchf_llm.policy.call_parser import CallParser
from mchf_llm.utils.input_version import uses_legacy_inputs

logger = logging.getLogger(__name__)

# More than any opening tag has, even with one token per byte.
PROMPT_TAIL_LENGTH = 48
MIN_COUNT_FOR_WARNING = 8


class DecodedGroup(NamedTuple):
    """A completion is `finished` if it has a stop token, and its reasoning, if any, has ended."""

    texts: list[str]
    finished: list[bool]


class GroupDecoder:
    """Logs one warning if most completions end inside their reasoning."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int], max_completion_length: int
    ) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._max_completion_length, self._is_legacy = max_completion_length, uses_legacy_inputs()
        self._completion_count, self._unfinished_count, self._has_warned = 0, 0, False

    @cached_property
    def _call_parser(self) -> CallParser:
        return CallParser(self._tokenizer)

    def has_stop_token(self, completion: Sequence[int]) -> bool:
        return completion[-1] in self._stop_ids

    def decode_ids(self, completion: Sequence[int]) -> str:
        ids = completion[:-1] if self.has_stop_token(completion) else completion
        return str(self._tokenizer.decode(ids, skip_special_tokens=self._is_legacy, clean_up_tokenization_spaces=False))

    def decode_group(
        self, prompt: Prompt, prompt_ids: Sequence[int], completion_ids: Sequence[Sequence[int]]
    ) -> DecodedGroup:
        """Each text starts with the reasoning tag that the prompt opened, and has its calls in the datasets' format."""
        keys = list(map(tuple, completion_ids))
        texts = {ids: self.decode_ids(ids) for ids in set(keys)}
        if self._is_legacy:
            return DecodedGroup([texts[ids] for ids in keys], list(map(self.has_stop_token, keys)))
        tag = find_open_tag(str(self._tokenizer.decode(prompt_ids[-PROMPT_TAIL_LENGTH:])))
        texts = {ids: tag + text for ids, text in texts.items()}
        unfinished = {ids for ids, text in texts.items() if has_unfinished_reasoning(text)}
        if tools := split_tools(prompt)[1]:
            for ids in filter(self.has_stop_token, texts.keys() - unfinished):
                texts[ids] = self._call_parser.convert_calls(texts[ids], prompt_ids, ids, tools)
        self._count_unfinished(sum(ids in unfinished for ids in keys), len(keys))
        finished = [self.has_stop_token(ids) and ids not in unfinished for ids in keys]
        return DecodedGroup([texts[ids] for ids in keys], finished)

    def _count_unfinished(self, unfinished_count: int, completion_count: int) -> None:
        self._unfinished_count += unfinished_count
        self._completion_count += completion_count
        is_majority = 2 * self._unfinished_count > self._completion_count >= MIN_COUNT_FOR_WARNING
        if is_majority and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%d of the first %d completions end inside their reasoning, and have no answer to judge. %s",
                *(self._unfinished_count, self._completion_count, format_reasoning_hint(self._max_completion_length)),
            )
