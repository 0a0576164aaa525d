"""The text that a chat template writes around each turn, found by rendering placeholder conversations."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from mchf_llm.data.chat_content import apply_chat_template

USER_TEXT, ASSISTANT_TEXT = "placeholder question", "placeholder reply"
# A shorter marker could occur in an ordinary text.
MIN_MARKER_LENGTH = 4
TAG_PATTERN = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")


class ChatMarkers(NamedTuple):
    """Each is empty if the template has none, or rejects the placeholder conversation."""

    # Before the first user message.
    start: str = ""
    # After the last user message: up to the first sampled token, and up to the text of a given completion.
    generation_prompt: str = ""
    completion_prefix: str = ""
    # After a completion: at the end of the conversation, and up to the text of the next user message.
    final_suffix: str = ""
    inner_suffix: str = ""

    @classmethod
    def from_tokenizer(cls, tokenizer: PreTrainedTokenizerBase) -> "ChatMarkers":
        if not tokenizer.chat_template:
            return cls()
        start, _, generation_prompt = _render_placeholders(tokenizer, 1).partition(USER_TEXT)
        exchange, separator, final_suffix = _render_placeholders(tokenizer, 2).rpartition(ASSISTANT_TEXT)
        inner_suffix = _render_placeholders(tokenizer, 3).partition(ASSISTANT_TEXT)[2].partition(USER_TEXT)[0]
        completion_prefix = exchange.partition(USER_TEXT)[2]
        return cls(start, generation_prompt, completion_prefix, final_suffix if separator else "", inner_suffix)

    @property
    def common_suffix(self) -> str:
        return self.final_suffix[: measure_common_prefix(self.final_suffix, self.inner_suffix)]

    def complete_rendered_prompt(self, text: str, bos_token: str | None) -> str | None:
        """Return `text` with its full generation prompt if it is already in this template's format, or else None."""
        bos = bos_token if bos_token and self.start.startswith(bos_token) else ""
        text, start = text.rstrip().removeprefix(bos), self.start.removeprefix(bos).strip()
        # Phi-3's template appends EOS where there is no generation prompt.
        text = text.removesuffix(self.final_suffix.removeprefix(self.common_suffix) if self.common_suffix else "")
        user_header = self.inner_suffix.removeprefix(self.common_suffix).strip()
        endings = (self.generation_prompt[:end] for end in range(len(self.generation_prompt), 0, -1))
        ending = next((ending for ending in endings if text.endswith(ending)), "")
        if len(ending.strip()) >= MIN_MARKER_LENGTH and user_header in text:
            return bos + text + self.generation_prompt.removeprefix(ending)
        # DeepSeek's template writes nothing after a user message, so only the start identifies it.
        if TAG_PATTERN.search(start) and text.startswith(start):
            return bos + text + self.generation_prompt
        return None

    def strip_markers(self, completion: str) -> str:
        """Remove the assistant's header and the end of its turn from a completion that a template has rendered."""
        prefix = self.completion_prefix
        ends = {len(prefix), *(match.end() for match in re.finditer(r"assistant\n?", prefix))}
        headers = [prefix[start:end] for end in ends for start in range(end) if TAG_PATTERN.search(prefix, start, end)]
        for suffix in (self.final_suffix.strip(), self.common_suffix.strip(), *self.final_suffix.split()[:1]):
            if len(suffix) >= MIN_MARKER_LENGTH and completion.rstrip().endswith(suffix):
                completion = completion.rstrip().removesuffix(suffix)
                headers.append(prefix.removeprefix(self.generation_prompt))
                break
        return completion.removeprefix(max(filter(completion.startswith, headers), key=len, default=""))


def measure_common_prefix(*sequences: Sequence[object]) -> int:
    differences = (index for index, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(differences, min(map(len, sequences)))


def _render_placeholders(tokenizer: PreTrainedTokenizerBase, turn_count: int) -> str:
    turns = [("user", USER_TEXT), ("assistant", ASSISTANT_TEXT), ("user", USER_TEXT)][:turn_count]
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        return apply_chat_template(tokenizer, messages, add_generation_prompt=turn_count % 2 == 1)
    except (TemplateError, ValueError):
        return ""


def find_end_of_turn_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the added token with which the chat template ends a completion, if any.

    Of several it is the last, as an earlier one may also close a block of reasoning. A token that ends only the entire
    conversation, as Phi-3's EOS does, counts only if no other one precedes it.
    """
    markers, added_ids = ChatMarkers.from_tokenizer(tokenizer), set(tokenizer.get_added_vocab().values())

    def list_token_ids(text: str) -> list[int]:
        ids = tokenizer(text, add_special_tokens=False)["input_ids"] if text else []
        return [token for token in ids if token != tokenizer.unk_token_id and tokenizer.decode([token]).strip()]

    final_ids, inner_ids = list_token_ids(markers.final_suffix), list_token_ids(markers.inner_suffix)
    if not final_ids:
        # GLM has no such token. Its models end a turn by starting the user's.
        candidates = inner_ids[:1]
    elif added_ids.issuperset(final_ids):
        candidates = [final_ids[measure_common_prefix(final_ids, inner_ids) - 1]]
    else:
        # The template has also written the header of the next turn.
        candidates = final_ids[:1]
    return next((token for token in candidates if token in added_ids), None)
