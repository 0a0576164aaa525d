"""Format tables and quoted text for a terminal."""

import textwrap
from collections.abc import Sequence

LINE_WIDTH = 100
MAX_QUOTE_LENGTH = 280


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Left-align the first column, and right-align the others."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows)


def escape_control_characters(text: str) -> str:
    """Replace each non-printable character, such as ESC or a newline, with its Python escape sequence."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def sanitize_line(text: str) -> str:
    """Collapse whitespace to single spaces, and escape control characters."""
    return escape_control_characters(" ".join(text.split()))


def format_paragraph(text: str, label: str = "") -> str:
    """Sanitize `text` and wrap it, indented under `label`."""
    line = sanitize_line(text) or "[empty]"
    return textwrap.fill(line, LINE_WIDTH, initial_indent=label, subsequent_indent=" " * len(label))


def truncate_text(text: str, max_length: int = MAX_QUOTE_LENGTH) -> str:
    return text if len(text) <= max_length else text[:max_length] + " [...]"


def format_completion(text: str, finished: bool, label: str) -> str:
    return format_paragraph(text if finished else f"{text} [truncated]", label)


def format_count(number: float | None) -> str:
    """None represents a count that is too large to compute."""
    return "too large" if number is None else f"{number:,.0f}" if number < 1e6 else f"{number:.1e}"
