"""Applies a chat template with message content in the form that it reads: a string, or a list of text parts.

The templates of Idefics and SmolVLM iterate over the content, and render nothing for a string.
"""

from contextlib import suppress
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from mchf_llm.data.records import Message, as_messages

RENDERING_ERRORS = (TemplateError, ValueError, TypeError)
PROBE_TEXT = "placeholder question"

_needs_parts_by_template: dict[str, bool] = {}


def apply_chat_template(tokenizer: PreTrainedTokenizerBase, messages: list[Message], **options: Any) -> str:
    if (template := str(tokenizer.chat_template)) not in _needs_parts_by_template:
        _needs_parts_by_template[template] = _probe_needs_parts(tokenizer)
    turns = _convert_to_parts(messages) if _needs_parts_by_template[template] else messages
    return str(tokenizer.apply_chat_template(turns, tokenize=False, **options))


def _convert_to_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _probe_needs_parts(tokenizer: PreTrainedTokenizerBase) -> bool:
    probe, omits_string = as_messages(PROBE_TEXT), False
    with suppress(*RENDERING_ERRORS):
        if _renders_probe(tokenizer, probe):
            return False
        omits_string = True
    with suppress(*RENDERING_ERRORS):
        if _renders_probe(tokenizer, _convert_to_parts(probe)):
            return True
    if omits_string:
        raise TemplateError("it omits the user's message; set chat_template_path to another template")
    # The template rejects the probe, but may accept the actual conversation.
    return False


def _renders_probe(tokenizer: PreTrainedTokenizerBase, messages: list[Message]) -> bool:
    return (
        PROBE_TEXT in str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)).lower()
    )
