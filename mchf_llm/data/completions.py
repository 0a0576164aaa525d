"""Tokenization of given completions, exactly as the chat template renders them in a conversation."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from mchf_llm.data.chat import render_chat
from mchf_llm.data.chat_markers import (
    ASSISTANT_TEXT,
    USER_TEXT,
    ChatMarkers,
    find_end_of_turn_id,
    measure_common_prefix,
)
from mchf_llm.data.records import Message, Prompt, StructuredCompletion, append_completion, as_messages
from mchf_llm.data.tokenization import clip_texts, tokenize_texts
from mchf_llm.errors import InputError
from mchf_llm.utils.input_version import uses_legacy_inputs

REASONING_TAG = "<think>"


class EncodedCompletions(NamedTuple):
    prompt_ids: Sequence[int]
    completion_ids: list[Sequence[int]]
    finished: list[bool]


class CompletionEncoder:
    """A completion ends with a stop token, or is truncated where a sampled one would be and then has none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int], max_length: int) -> None:
        self.tokenizer, self.max_length, self._is_legacy = tokenizer, max_length, uses_legacy_inputs()
        self._stop_ids = stop_ids
        self._markers = ChatMarkers.from_tokenizer(tokenizer)
        end_id = find_end_of_turn_id(tokenizer)
        if self._is_legacy and end_id is not None:
            end_id = end_id if self._markers.final_suffix.rstrip().endswith(str(tokenizer.decode([end_id]))) else None
        candidates = (end_id, tokenizer.eos_token_id)
        self._stop_suffix = tuple(token for token in candidates if token is not None and token in stop_ids)[:1]

    def encode_completions(self, prompt: Prompt, prompt_ids: Sequence[int], texts: Sequence[str]) -> EncodedCompletions:
        """`prompt_ids` is the prompt as it is sampled from.

        A template may render the end of a prompt differently when a completion follows, and a token may span their
        boundary. The result's prompt then ends earlier, and each completion starts with the rest.
        """
        context, renderings = self._render_completions(prompt, texts)
        min_tokens = len(prompt_ids) + self.max_length
        clipped = [clip_texts(self.tokenizer, [text], 2 * min_tokens)[0] for text in renderings]
        context_ids, *sequences = tokenize_texts(self.tokenizer, [context, *clipped], add_special_tokens=False)
        start = measure_common_prefix(context_ids, *sequences)
        moved_count = len(context_ids) - start
        suffixes = [self._call_stop_suffix if _has_calls(text) else self._stop_suffix for text in texts]
        completions = [self._end_at_stop_token(ids[start:], end) for ids, end in zip(sequences, suffixes, strict=True)]
        limit = self.max_length + moved_count
        return EncodedCompletions(
            prompt_ids[: len(prompt_ids) - moved_count],
            [ids[:limit] for ids in completions],
            [len(ids) - len(suffix) < limit for ids, suffix in zip(completions, suffixes, strict=True)],
        )

    @cached_property
    def _call_stop_suffix(self) -> tuple[int, ...]:
        """The stop token between a call and its result, such as gpt-oss's `<|call|>` or GLM's `<|observation|>`."""
        if not self.tokenizer.chat_template:
            return self._stop_suffix
        call = {"type": "function", "function": {"name": "function", "arguments": {"key": ASSISTANT_TEXT}}}
        turns: list[Message] = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": USER_TEXT},
        ]
        rendering = render_chat(self.tokenizer, [*as_messages(USER_TEXT), *turns])
        separator = rendering.partition(ASSISTANT_TEXT)[2].partition(USER_TEXT)[0]
        [ids] = tokenize_texts(self.tokenizer, [separator], add_special_tokens=False)
        return tuple(token for token in ids if token in self._stop_ids)[:1] or self._stop_suffix

    def _render_completions(self, prompt: Prompt, texts: Sequence[str]) -> tuple[str, list[str]]:
        """Return a context that ends as `prompt` does, and that context with each completion."""
        if self._is_legacy or (not self.tokenizer.chat_template and isinstance(prompt, str)):
            return "", list(texts)
        if not self.tokenizer.chat_template:
            return "Assistant:", [f"Assistant: {text}" for text in texts]
        is_rendered = isinstance(prompt, str) and self._markers.complete_rendered_prompt(
            prompt, self.tokenizer.bos_token
        )
        if not is_rendered:
            context, renderings = self._render_after_prompt(prompt, texts)
            # Some templates, such as Mistral's, drop the system message when a completion follows.
            if len(context) - measure_common_prefix(context, *renderings) <= len(self._markers.generation_prompt):
                return context, renderings
        return self._render_after_prompt(USER_TEXT, texts)

    def _render_after_prompt(self, prompt: Prompt, texts: Sequence[str]) -> tuple[str, list[str]]:
        context, renderings = render_chat(self.tokenizer, as_messages(prompt), add_generation_prompt=True), []
        for completion in texts:
            text = (
                completion if isinstance(completion, StructuredCompletion) else self._markers.strip_markers(completion)
            )
            try:
                renderings.append(self._render_conversation(prompt, text))
            except InputError:
                # gpt-oss's template rejects a completion that already has its channel headers.
                renderings.append(context + text)
        return context, renderings

    def _render_conversation(self, prompt: Prompt, text: str) -> str:
        rendering, prefix = (
            render_chat(self.tokenizer, append_completion(prompt, text)),
            self._markers.completion_prefix,
        )
        if REASONING_TAG in prefix and text.startswith(REASONING_TAG) and not isinstance(text, StructuredCompletion):
            # A template that does not parse the completion's reasoning would write an empty block before it.
            head, separator, tail = rendering.rpartition(prefix + text.rstrip())
            return head + prefix.partition(REASONING_TAG)[0] + text.rstrip() + tail if separator else rendering
        return rendering

    def _end_at_stop_token(self, ids: tuple[int, ...], suffix: tuple[int, ...]) -> tuple[int, ...]:
        """Drop what the template wrote after the end of the turn, or append the stop token if it wrote none."""
        tail_start = max(0, len(ids) - len(self._markers.final_suffix.encode()))
        if not self._is_legacy and suffix and suffix[0] in ids[tail_start:]:
            return ids[: len(ids) - ids[::-1].index(suffix[0])]
        return ids + suffix


def _has_calls(completion: str) -> bool:
    return isinstance(completion, StructuredCompletion) and "tool_calls" in completion.message
