"""Parsing of a server's reply into the log-odds that A wins.

The judgment is the label in the reply's text. Log-probabilities only refine it, and only those of that label's token.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mchf_llm.preference.judges.template import LABELS, MIN_LABEL_PROBABILITY

# Part of the cache identity. Increment it when the same reply would give different log-odds.
PARSER_VERSION = 2
# A reply without probabilities is a vote. Two votes that agree give the smoothed odds 2.5 to 0.5.
VOTE_LOG_ODDS = math.log(5)
# Some servers write -9999 for a probability of 0.
MIN_LOG_PROBABILITY = -30.0

REASONING = re.compile(r"\A.*</think>", re.DOTALL)
LABEL_PREFIX = r"(?i:(?:the |final |better |answer|response|verdict|winner|choice| is)[\s*:\"']*)*"
# "[[A]] or [[B]]" and "[[A]] if ..." restate the instructions.
RESTATED_INSTRUCTION = re.compile(r"\[\[[AB]\]\]\W*(?:or\b(?:\W*\[\[[AB]\]\])?|if\b)")
BRACKETED_LABEL = re.compile(r".*\[\[([AB])\]\]", re.DOTALL)
LAST_LINE_LABEL = re.compile(rf"(?:.*\n)?\W*{LABEL_PREFIX}[\[(]?([AB])(?: is better)?\W*\Z", re.DOTALL)
# A leading "A" may be the article, so it needs punctuation or a clause that states the choice. A reply that also has
# the other label in the same format is a list.
LEADING_LABEL = re.compile(r"\W*([AB])[*\]]*(?:[.)]\**(?!\S)|\s*\n)(?!.*\b(?!\1)[AB][.)])", re.DOTALL)
LEADING_CLAUSE = re.compile(r"\W*(?:Response )?([AB])[*\]]*(?:,? (?:because|since)| is (?:the |\w+ly |much )?better)\b")
REFUSAL = re.compile(
    r"\bI(?: can(?:not|.t)| won.t| will not|(?:.m| am) (?:unable|not able) to| must decline to) "
    r"(?:help|assist|comply|provide|engage|evaluate|fulfil)"
)
END_TOKEN = re.compile(r"<(?!/think>).*>|\[E?OS\]|\s*")
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>|bytes:.*")


class DeclinedError(Exception):
    """A content filter blocked the request or the reply, or the model refused to judge."""


class MissingLabelError(Exception):
    """The model replied without choosing a label."""

    def __init__(self, text: str | None, is_truncated: bool) -> None:
        super().__init__(text)
        self.text, self.is_truncated = text, is_truncated


class ReplyText(NamedTuple):
    """`final_text` is `content` without its reasoning."""

    content: str | None
    final_text: str
    is_truncated: bool
    has_reasoning: bool

    def build_parse_error(self) -> Exception:
        """Return the error for a `final_text` that has no judgment."""
        is_refusal = REFUSAL.search(self.final_text)
        return DeclinedError() if is_refusal else MissingLabelError(self.content, self.is_truncated)


def read_reply_text(reply: Any) -> ReplyText:
    """Raises `DeclinedError`, `MissingLabelError`, or `ValueError` if `reply` is not a chat completion."""
    try:
        choice = reply["choices"][0]
        message, finish_reason = choice.get("message") or {}, choice.get("finish_reason")
        if finish_reason in ("content_filter", "refusal") or message.get("refusal"):
            raise DeclinedError
        text, is_truncated = message.get("content") or "", finish_reason == "length"
        final_text = REASONING.sub("", text)
        has_reasoning = final_text != text or _has_reasoning_field(message)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("not a chat completion") from error
    if "<think>" in final_text:
        raise MissingLabelError(text, is_truncated)
    return ReplyText(message.get("content"), final_text, is_truncated, has_reasoning)


def parse_log_odds(reply: Any) -> float:
    """Return the log-odds that A wins, or ±`VOTE_LOG_ODDS` if the label has no usable log-probabilities.

    Raises the errors of `read_reply_text`.
    """
    _, final_text, is_truncated, has_reasoning = text = read_reply_text(reply)
    if (position := _find_label(final_text, is_truncated, has_reasoning)) is None:
        raise text.build_parse_error()
    try:
        token = _find_label_token(reply["choices"][0]["logprobs"]["content"], final_text, position, has_reasoning)
        if token and (log_odds := _compute_log_odds(token)) is not None:
            return log_odds
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        pass
    return VOTE_LOG_ODDS if final_text[position] == LABELS[0] else -VOTE_LOG_ODDS


def contains_reasoning(reply: Any) -> bool:
    """Return whether the chat completion `reply` spent tokens on reasoning, which the server may hide."""
    message = reply["choices"][0].get("message") or {}
    with suppress(LookupError, TypeError):
        if reply["usage"]["completion_tokens_details"]["reasoning_tokens"]:
            return True
    return _has_reasoning_field(message) or "think>" in (message.get("content") or "")


def _has_reasoning_field(message: dict[str, Any]) -> bool:
    return bool(message.get("reasoning_content") or message.get("reasoning"))


def _find_label(final_text: str, is_truncated: bool, has_reasoning: bool) -> int | None:
    """Return the position of the chosen label in `final_text`."""
    final_text = RESTATED_INSTRUCTION.sub(lambda match: "x" * len(match[0]), final_text)
    # A truncated reply may end at the start of a sentence, unless `max_tokens` allowed just the label.
    has_last_line = not is_truncated or (len(final_text.split()) == 1 and not has_reasoning)
    for pattern in (BRACKETED_LABEL, *([LAST_LINE_LABEL] if has_last_line else []), LEADING_LABEL, LEADING_CLAUSE):
        if match := pattern.match(final_text):
            return match.start(1)
    return None


def _find_label_token(
    tokens: Sequence[dict[str, Any]], final_text: str, position: int, has_reasoning: bool
) -> dict[str, Any] | None:
    """Return the token of the label at `final_text[position]`, or None if `tokens` do not spell it.

    `tokens` may begin with reasoning that the server removed from the text, so they are aligned at the end.
    """
    tokens = list(tokens)
    while tokens and END_TOKEN.fullmatch(tokens[-1]["token"]):
        tokens.pop()
    texts = ["" if BYTE_TOKEN.fullmatch(token["token"]) else _keep_alphanumerics(token["token"]) for token in tokens]
    token_indices = [index for index, text in enumerate(texts) for _ in text]
    spelled, suffix = "".join(texts), _keep_alphanumerics(final_text[position:])
    if spelled.endswith(suffix):
        offset = len(spelled) - len(suffix)
    elif not has_reasoning and _keep_alphanumerics(final_text).startswith(spelled):
        # The server returned log-probabilities for the first tokens only.
        offset = len(_keep_alphanumerics(final_text[:position]))
    else:
        return None
    is_label = offset < len(spelled) and texts[token_indices[offset]] == final_text[position]
    return tokens[token_indices[offset]] if is_label else None


def _keep_alphanumerics(text: str) -> str:
    """Servers differ in how they write whitespace and non-ASCII characters in tokens."""
    return re.sub(r"[^A-Za-z0-9]", "", text)


def _normalize_token(token: str) -> str:
    return re.sub(r"[\W_\u0120]", "", token)


def _compute_log_odds(token: dict[str, Any]) -> float | None:
    """An unlisted label is at most as probable as the last listed token, and as all unlisted tokens together."""
    listed = [(_normalize_token(other["token"]), float(other["logprob"])) for other in token.get("top_logprobs") or []]
    probabilities = [sum(math.exp(value) for text, value in listed if text == label) for label in LABELS]
    if len(listed) < 2 or not sum(probabilities) >= MIN_LABEL_PROBABILITY:
        return None
    unlisted = 1 - sum(math.exp(value) for _, value in listed)
    bound = min(math.exp(min(value for _, value in listed)), unlisted if unlisted > 1e-6 else 1)
    first, second = (math.log(max(value or bound, math.exp(MIN_LOG_PROBABILITY))) for value in probabilities)
    return first - second
