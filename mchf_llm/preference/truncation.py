"""Truncation of a prompt and its completions to a judge's context length."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from mchf_llm.data.chat_tools import convert_tools_to_text
from mchf_llm.data.records import Prompt, as_messages, flatten_prompt, is_structured
from mchf_llm.data.row_columns import attach_columns, get_columns
from mchf_llm.data.tokenization import clip_texts
from mchf_llm.errors import InputError

logger = logging.getLogger(__name__)

Span = tuple[int, int]


class EncodedText(NamedTuple):
    """`spans` are the ranges of `ids` whose hidden states the head pools."""

    ids: list[int]
    spans: Sequence[Span] = ()
    token_type_ids: list[int] | None = None
    is_truncated: bool = False


Encode = Callable[..., EncodedText]


def get_context_length(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int | None) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(limit for limit in (max_length, positions, tokenizer.model_max_length) if limit)


class Truncator:
    """Guarantees each text an equal fraction of `max_length`, plus the capacity that the other texts do not use.

    A prompt is truncated on the left and a completion on the right. Truncation applies to the strings and not to the
    token ids, so the template's own tokens stay intact.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self._has_warned = False

    def encode_truncated(self, encode: Encode, prompt: Prompt, *completions: str) -> EncodedText:
        """Return `encode(prompt, *completions)`, truncated to `max_length` tokens."""
        prompt = self._clip_prompt(prompt)
        completions = tuple(clip_texts(self.tokenizer, [text], self.max_length)[0] for text in completions)
        encoded = encode(prompt, *completions)
        if len(encoded.ids) <= self.max_length:
            return encoded
        if is_structured(prompt):
            # Only contents can be truncated, and tool definitions alone may exceed `max_length`.
            flattened = flatten_prompt(convert_tools_to_text(as_messages(prompt)))
            return self.encode_truncated(encode, attach_columns(flattened, get_columns(prompt)), *completions)
        turns = as_messages(prompt)
        texts = [*(turn["content"] for turn in turns), *completions]
        tokenized = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = [[start for start, _ in spans] for spans in tokenized["offset_mapping"]]
        prompt_offsets, completion_offsets = offsets[: len(turns)], offsets[len(turns) :]
        lengths = [sum(map(len, prompt_offsets)), *map(len, completion_offsets)]
        capacity = sum(lengths)
        # A truncated string can split into more tokens than its prefix had, so this may need another iteration.
        while len(encoded.ids) > self.max_length:
            capacity -= len(encoded.ids) - self.max_length
            if (cap := _compute_length_cap(lengths, capacity)) < 1:
                raise InputError(
                    f"the judge's max_length is {self.max_length}, and its template leaves no tokens for the prompt "
                    "and completions; raise max_length or shorten the template"
                )
            truncated = [
                text[: starts[cap]] if len(starts) > cap else text
                for text, starts in zip(completions, completion_offsets, strict=True)
            ]
            encoded = encode(_drop_leading_tokens(prompt, prompt_offsets, lengths[0] - cap), *truncated)
        return encoded._replace(is_truncated=True)

    def _clip_prompt(self, prompt: Prompt) -> Prompt:
        contents = [turn["content"] for turn in as_messages(prompt)]
        return _replace_contents(prompt, clip_texts(self.tokenizer, contents, self.max_length, keeps_end=True))

    def encode_groups(
        self, encode: Encode, prompts: Sequence[Prompt], completions: Sequence[Sequence[str]]
    ) -> list[EncodedText]:
        """Encode each completion separately, with its prompt."""
        groups = zip(prompts, completions, strict=True)
        return self.encode_batch(encode, [(prompt, completion) for prompt, group in groups for completion in group])

    def encode_batch(self, encode: Encode, inputs: Sequence[tuple]) -> list[EncodedText]:
        """Encode each `(prompt, *completions)`, and warn the first time that any is truncated."""
        texts = [self.encode_truncated(encode, *parts) for parts in inputs]
        if not self._has_warned and (truncated_count := sum(text.is_truncated for text in texts)):
            self._has_warned = True
            message = "The judge's max_length is %d tokens; it truncated %d of %d inputs in a batch (logged only once)."
            logger.warning(message, self.max_length, truncated_count, len(texts))
        return texts


def _compute_length_cap(lengths: Sequence[int], capacity: int) -> int:
    """Return the highest cap under which `lengths` sum to at most `capacity`."""
    ordered = sorted(lengths)
    return max((capacity - sum(ordered[:uncapped])) // (len(ordered) - uncapped) for uncapped in range(len(ordered)))


def _drop_leading_tokens(prompt: Prompt, offsets: Sequence[Sequence[int]], token_count: int) -> Prompt:
    contents = []
    for turn, starts in zip(as_messages(prompt), offsets, strict=True):
        start = 0 if token_count <= 0 else starts[token_count] if token_count < len(starts) else len(turn["content"])
        contents.append(turn["content"][start:])
        token_count -= len(starts)
    return _replace_contents(prompt, contents)


def _replace_contents(prompt: Prompt, contents: Sequence[str]) -> Prompt:
    if isinstance(prompt, str):
        return attach_columns(contents[0], get_columns(prompt))
    turns = [{**turn, "content": content} for turn, content in zip(prompt, contents, strict=True)]
    return attach_columns(turns, get_columns(prompt))
