"""Chat template rendering and prompt tokenization."""

import re
from collections.abc import Sequence
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from mchf_llm.data.chat_content import RENDERING_ERRORS, apply_chat_template
from mchf_llm.data.chat_markers import ChatMarkers
from mchf_llm.data.chat_tools import convert_tools_to_text, insert_placeholders, iterate_tool_formats, uses_tools
from mchf_llm.data.records import Message, Prompt, as_messages, as_text, split_tools
from mchf_llm.data.tokenization import tokenize_texts
from mchf_llm.errors import InputError, summarize_error
from mchf_llm.utils.input_version import uses_legacy_inputs

# What a template writes instead of reasoning: an opening tag, a closing tag, or both.
EMPTY_REASONING = r"(?:(?:<think>|<\|channel>thought)\s*)?(?:(?:</think>|<channel\|>)\s*)?"


def render_chat(tokenizer: PreTrainedTokenizerBase, messages: list[Message], **options: bool) -> str:
    """Tools, calls, results and the last message's reasoning become text if the template would omit or reject them."""
    try:
        has_tools = uses_tools(messages) and not uses_legacy_inputs()
        rendering = (_render_with_tools if has_tools else _apply_template)(tokenizer, messages, options)
    except RENDERING_ERRORS as error:
        excerpt = messages[0]["content"][:60]
        raise InputError(
            f"the model's chat template rejects the prompt {excerpt!r}: {summarize_error(error)}"
        ) from error
    *prompt, last = messages
    answer = {key: value for key, value in last.items() if key != "reasoning_content"}
    if answer != last and rendering == render_chat(tokenizer, [*prompt, answer], **options):
        return _insert_reasoning(tokenizer, prompt, last["reasoning_content"], rendering)
    return rendering


def _apply_template(tokenizer: PreTrainedTokenizerBase, messages: list[Message], options: dict[str, bool]) -> str:
    turns, tools = split_tools(messages)
    return apply_chat_template(tokenizer, turns, tools=tools or None, **options)


def _render_with_tools(tokenizer: PreTrainedTokenizerBase, messages: list[Message], options: dict[str, bool]) -> str:
    for variant in iterate_tool_formats(messages):
        probe, placeholders = insert_placeholders(variant)
        with suppress(*RENDERING_ERRORS):
            rendering = _apply_template(tokenizer, probe, options)
            if all(placeholder in rendering for placeholder in placeholders):
                return _apply_template(tokenizer, variant, options)
    return _apply_template(tokenizer, convert_tools_to_text(messages), options)


def _insert_reasoning(tokenizer: PreTrainedTokenizerBase, prompt: list[Message], reasoning: str, rendering: str) -> str:
    """Write `reasoning` after the header of the completion that follows `prompt` in `rendering`."""
    header = re.sub(rf"{EMPTY_REASONING}\Z", "", render_chat(tokenizer, prompt, add_generation_prompt=True))
    if not rendering.startswith(header):
        return rendering
    is_gemma = "<|channel>thought" in str(tokenizer.chat_template)
    block = "<|channel>thought\n{}\n<channel|>" if is_gemma else "<think>\n{}\n</think>\n\n"
    return header + block.format(reasoning.strip()) + re.sub(rf"\A\s*{EMPTY_REASONING}", "", rendering[len(header) :])


def encode_prompts(
    tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt], detects_rendered: bool = True
) -> list[tuple[int, ...]]:
    """Return the token ids of each prompt, up to the start of the completion.

    A chat template inserts its own special tokens, so the tokenizer adds none. The template is never given a
    completion, because some templates render a prompt differently when one follows. With `detects_rendered`, a string
    that is already in the template's format is not rendered again.
    """
    if tokenizer.chat_template:
        is_detecting = detects_rendered and not uses_legacy_inputs()
        markers = ChatMarkers.from_tokenizer(tokenizer) if is_detecting else ChatMarkers()
        texts = [
            (isinstance(prompt, str) and markers.complete_rendered_prompt(prompt, tokenizer.bos_token))
            or render_chat(tokenizer, as_messages(prompt), add_generation_prompt=True)
            for prompt in prompts
        ]
    else:
        texts = [prompt if isinstance(prompt, str) else as_text(prompt) + "\n\nAssistant:" for prompt in prompts]
    return tokenize_texts(tokenizer, texts, add_special_tokens=not tokenizer.chat_template)
