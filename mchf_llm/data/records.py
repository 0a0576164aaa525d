"""The record types that every dataset layout is converted to."""

import json
import re
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple
from unicodedata import normalize

from mchf_llm.data.reasoning import remove_reasoning, split_reasoning
from mchf_llm.data.row_columns import attach_rows, get_rows
from mchf_llm.errors import InputError

# Every message has the strings `role` and `content`. A key of `OPTIONAL_MESSAGE_KEYS` is present only with a value.
Message = dict[str, Any]
Prompt = str | list[Message]

# `tools` holds the tool definitions of the entire conversation, on its first message.
OPTIONAL_MESSAGE_KEYS = ("reasoning_content", "tool_calls", "tool_call_id", "name", "tools")
CALL_PATTERN = re.compile(r"\n?<tool_call>\n(.*)\n</tool_call>")


class StructuredCompletion(str):
    """An assistant `message` with tool calls or reasoning. As a string it is `format_message(message)`."""

    message: Message

    def __new__(cls, message: Message) -> "StructuredCompletion":
        completion = super().__new__(cls, format_message(message))
        completion.message = message
        return completion

    def __getnewargs__(self) -> tuple[Any]:
        return (self.message,)


class Comparison(NamedTuple):
    """A labelled pair. `p_a` is the fraction of votes for `response_a`: 1 is a win, 0 a loss and 0.5 a tie."""

    prompt: Prompt
    response_a: str
    response_b: str
    p_a: float


class VoterComparison(Comparison):
    """A labelled pair with its `voter`, a group's name or an annotator's id. As a tuple it is the pair alone."""

    voter: str

    @classmethod
    def from_pair(cls, pair: Comparison, voter: str) -> "VoterComparison":
        comparison = cls(*pair)
        comparison.voter = voter
        return comparison

    def _replace(self, **fields: Any) -> "VoterComparison":
        return self.from_pair(super()._replace(**fields), self.voter)


def get_voter(pair: Comparison) -> str:
    return pair.voter if isinstance(pair, VoterComparison) else ""


class Vote(NamedTuple):
    """One vote between two models. `p_a` is 1 if `model_a` won, 0 if it lost and 0.5 for a tie."""

    model_a: str
    model_b: str
    p_a: float
    question: str | None


def as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def append_completion(prompt: Prompt, completion: str) -> list[Message]:
    message = completion.message if isinstance(completion, StructuredCompletion) else None
    return [*as_messages(prompt), message or {"role": "assistant", "content": completion}]


def attach_tools(prompt: Prompt, tools: list[dict[str, Any]]) -> list[Message]:
    first, *others = as_messages(prompt)
    return [{**first, "tools": tools}, *others]


def split_tools(prompt: Prompt) -> tuple[list[Message], list[dict[str, Any]]]:
    """Return the messages without tool definitions, and the definitions, as `apply_chat_template` takes them."""
    messages = as_messages(prompt)
    if not (tools := [tool for message in messages for tool in message.get("tools", ())]):
        return messages, []
    return [{key: value for key, value in message.items() if key != "tools"} for message in messages], tools


def format_message(message: Message, has_reasoning: bool = True) -> str:
    """Return the content with the tool definitions, reasoning and tool calls, in the tags of the Hermes format."""
    blocks = []
    if tools := message.get("tools"):
        blocks.append("\n".join(["<tools>", *(json.dumps(tool, ensure_ascii=False) for tool in tools), "</tools>\n"]))
    if has_reasoning and (reasoning := message.get("reasoning_content")):
        blocks.append(f"<think>\n{reasoning}\n</think>\n")
    if message["content"]:
        blocks.append(message["content"])
    for call in message.get("tool_calls") or ():
        blocks.append(f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>")
    return "\n".join(blocks)


def restore_structure(text: str) -> str:
    """Return the `StructuredCompletion` that equals `text`, or else `text`. Pools store only the text."""
    if isinstance(text, StructuredCompletion) or not ("<tool_call>" in text or text.startswith("<think>")):
        return text
    reasoning, answer = split_reasoning(text)
    try:
        functions = [json.loads(call) for call in CALL_PATTERN.findall(answer or "")]
    except (ValueError, RecursionError):
        return text
    if not all(
        isinstance(each, dict) and isinstance(each.get("name"), str) and "arguments" in each for each in functions
    ):
        return text
    calls = [{"type": "function", "function": function} for function in functions]
    fields = {key: value for key, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value}
    completion = StructuredCompletion({"role": "assistant", "content": CALL_PATTERN.sub("", answer or ""), **fields})
    return completion if completion == text else text


def extract_answer(completion: str) -> str:
    """Return the content and the tool calls of `completion`, without its reasoning."""
    if not isinstance(completion, StructuredCompletion):
        return restore_structure(remove_reasoning(completion))
    message = {key: value for key, value in completion.message.items() if key != "reasoning_content"}
    message["content"] = remove_reasoning(message["content"])
    return StructuredCompletion(message) if "tool_calls" in message else message["content"]


def is_structured(prompt: Prompt) -> bool:
    """Return whether a message has one of the `OPTIONAL_MESSAGE_KEYS`."""
    return not isinstance(prompt, str) and any(len(message) > 2 for message in prompt)


def flatten_prompt(prompt: Prompt) -> Prompt:
    """Return `prompt` with only roles and contents: tools and calls become text, and earlier reasoning is omitted."""
    if not is_structured(prompt):
        return prompt
    return [
        {"role": turn["role"], "content": format_message(turn, has_reasoning=False)} for turn in as_messages(prompt)
    ]


def as_text(prompt: Prompt) -> str:
    """Format `prompt` for a model without a chat template. A single user turn becomes its content."""
    messages = as_messages(flatten_prompt(prompt))
    if [message["role"] for message in messages] == ["user"]:
        return messages[0]["content"]
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)


def get_prompt_key(prompt: Prompt) -> Hashable:
    """Return a hashable key, which is the same for a string and for a single user turn with that content."""
    return tuple(
        (message["role"], message["content"]) if len(message) == 2 else json.dumps(message, sort_keys=True)
        for message in as_messages(prompt)
    )


def deduplicate_prompts(prompts: Iterable[Prompt]) -> list[Prompt]:
    """Each result keeps the rows of all its duplicates, since a judge may read a column in which they differ."""
    duplicates: dict[Hashable, list[Prompt]] = {}
    for prompt in prompts:
        duplicates.setdefault(get_prompt_key(prompt), []).append(prompt)
    return [attach_rows(group[-1], [row for each in group for row in get_rows(each)]) for group in duplicates.values()]


def reject_name_variants(names: Iterable[str]) -> None:
    """Raise if two item names differ only in case, spacing or Unicode form: they may be one item or two."""
    spellings: dict[str, str] = {}
    for name in names:
        first = spellings.setdefault("".join(normalize("NFKC", name).casefold().split()), name)
        if first != name:
            raise InputError(
                f"the item names {first!r} and {name!r} differ only in case or spacing; use one spelling if they are "
                "the same item, or rename one"
            )
