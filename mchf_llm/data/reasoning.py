"""The reasoning that precedes a completion's final answer, in the tags of each model family."""

import re

# The opening tag, and a pattern for the closing one.
REASONING_TAGS = {
    "<think>": r"</think>",
    "[THINK]": r"\[/THINK\]",
    "<|channel>thought": r"<channel\|>",
    "<|channel|>analysis<|message|>": r"<\|end\|>(?:<\|start\|>assistant)?",
    "to=self<|message|>": r"<\|eom\|>(?:<\|start\|>assistant)?",
    "<|content_thinking|>": r"<\|end_message\|>(?:<\|message_model\|>)?",
}
OPENING_PATTERN = re.compile(rf"\s*({'|'.join(map(re.escape, REASONING_TAGS))})")
# The last three families start the final answer with a header, with or without reasoning.
FINAL_HEADER_PATTERN = re.compile(r"\A(?:(?:<\|channel\|>final| ?to=user)<\|message\|>|<\|content_text\|>)")


def split_reasoning(text: str) -> tuple[str, str | None]:
    """Return the reasoning and the final answer, which is None if the reasoning is unfinished.

    Only leading blocks are reasoning, so an answer may mention a tag.
    """
    blocks, position = [], 0
    while opening := OPENING_PATTERN.match(text, position):
        closing = re.compile(rf"{REASONING_TAGS[opening[1]]}(?:\s*\n| )?").search(text, opening.end())
        blocks.append(text[opening.end() : closing.start() if closing else None].strip())
        if closing is None:
            return "\n".join(blocks), None
        position = closing.end()
    return "\n".join(blocks), FINAL_HEADER_PATTERN.sub("", text[position:])


def remove_reasoning(text: str) -> str:
    """Return the final answer, which is empty after unfinished reasoning. A text without reasoning is not copied."""
    answer = split_reasoning(text)[1] or ""
    return text if answer == text else answer


def has_unfinished_reasoning(text: str) -> bool:
    return split_reasoning(text)[1] is None


def find_open_tag(rendered_prompt: str) -> str:
    """Return the opening tag that ends `rendered_prompt`, with its whitespace, or an empty string."""
    stripped = rendered_prompt.rstrip()
    return next((rendered_prompt[len(stripped) - len(tag) :] for tag in REASONING_TAGS if stripped.endswith(tag)), "")


def format_reasoning_hint(max_completion_length: int) -> str:
    return (
        f"Raise max_completion_length={max_completion_length}, or turn reasoning off, as with "
        """--chat_template_kwargs '{"enable_thinking": false}'."""
    )
