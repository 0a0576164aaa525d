"""Converts sampled tool calls from the policy's own format to that of datasets, on which judges are trained."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from mchf_llm.data.chat import render_chat
from mchf_llm.data.chat_markers import USER_TEXT
from mchf_llm.data.reasoning import split_reasoning
from mchf_llm.data.records import StructuredCompletion, append_completion
from mchf_llm.data.template_prelude import remove_preludes
from mchf_llm.data.tools import parse_tool_calls
from mchf_llm.errors import InputError


class CallParser:
    """Parses with the tokenizer's response template, or else with the one that TRL has for its chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._response_template = getattr(tokenizer, "response_template", None) or _find_response_template(tokenizer)

    def convert_calls(
        self, text: str, prompt_ids: Sequence[int], completion_ids: Sequence[int], tools: list[dict[str, Any]]
    ) -> str:
        """Return `text` unchanged unless it has calls and is well-formed, so that no error is hidden from the judge."""
        if not self._response_template:
            return text
        # A parser raises any of these for a malformed sample.
        with suppress(InputError, ValueError, TypeError, LookupError, RecursionError):
            parsed = self._tokenizer.parse_response(
                list(completion_ids), self._response_template, prefix=list(prompt_ids), tools=tools
            )
            calls = parse_tool_calls(parsed.get("tool_calls"), "tool_calls")
            message = {"role": "assistant", "content": (parsed.get("content") or "").strip(), "tool_calls": calls}
            reasoning, answer = split_reasoning(text)
            if calls and self._is_rendered_as(message, answer or ""):
                return StructuredCompletion(message | ({"reasoning_content": reasoning} if reasoning else {}))
        return text

    def _is_rendered_as(self, message: dict[str, Any], answer: str) -> bool:
        """Return whether the template renders `message` with all of `answer`, apart from whitespace."""
        rendering = render_chat(self._tokenizer, append_completion(USER_TEXT, StructuredCompletion(message)))
        return "".join(answer.split()) in "".join(rendering.split())


def _find_response_template(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any] | None:
    if not isinstance(tokenizer.chat_template, str):
        return None
    # TRL is slow to import.
    from trl.chat_template_utils import add_response_schema

    original = copy.copy(tokenizer)
    original.chat_template = remove_preludes(tokenizer.chat_template)
    try:
        return add_response_schema(original).response_template
    except ValueError:
        return None
