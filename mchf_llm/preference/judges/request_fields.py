"""The fields of a judge's requests, adapted to what the server and its model accept."""

import logging
import re
from collections.abc import Mapping
from threading import Lock
from typing import Any

logger = logging.getLogger(__name__)

Fields = Mapping[str, Any]

NO_LOGPROBS = {"logprobs": None, "top_logprobs": None}
# `max_completion_tokens` also counts reasoning tokens.
DEFAULT_MAX_COMPLETION_TOKENS = 16_384
FALLBACK_TOP_LOGPROBS = 5

UNSUPPORTED_MAX_TOKENS = re.compile(r"max_tokens.{,60}\buse\W+max_completion_tokens|unsupported parameter\W+max_tokens")
UNSUPPORTED_TEMPERATURE = re.compile(r"\btemperature\W.{,30}(?:support|deprecated|only)|support.{,20}\btemperature\b")
TOP_LOGPROBS_LIMIT = re.compile(r"logprobs.{,80}?(?:or equal to|max allowed:|at most|<=|between 0 and|\[0,) *(\d+)")


class RequestFields:
    """Thread-safe. `overrides` is the judge's `request` option, in which None removes a field.

    Attributes:
        configured: The fields before any adaptation. They are part of the cache identity.
        current: The fields of the next request. Each adaptation replaces this mapping.
    """

    def __init__(self, model: str, defaults: Fields, overrides: Fields) -> None:
        self._overrides, self._lock = overrides, Lock()
        configured = _apply_changes({"model": model, **defaults}, overrides)
        self.configured = self.current = (
            configured if configured.get("logprobs") else _apply_changes(configured, NO_LOGPROBS)
        )
        if "max_completion_tokens" in configured and "max_tokens" not in overrides:
            self.current = _apply_changes(self.current, {"max_tokens": None})

    def adapt_to_rejection(self, sent: Fields, message: str) -> bool:
        """Change the field that the server's error `message` names. Return whether to send the request again."""
        message, changes = message.lower(), dict[str, Any]()
        if "max_tokens" in sent and UNSUPPORTED_MAX_TOKENS.search(message):
            default_limit = self._overrides.get("max_tokens", DEFAULT_MAX_COMPLETION_TOKENS)
            changes = {"max_tokens": None, "max_completion_tokens": sent.get("max_completion_tokens", default_limit)}
        elif self._uses_default(sent, "temperature") and UNSUPPORTED_TEMPERATURE.search(message):
            changes = {"temperature": None}
        elif "logprobs" in sent and "logprob" in message:
            changes = _lower_top_logprobs(sent.get("top_logprobs"), message)
        return self._update_fields(sent, changes, "The judge's server rejected a request field")

    def adapt_to_reasoning(self, sent: Fields) -> bool:
        """Remove the default token limit, which reasoning has exhausted. Return whether to send the request again."""
        changes = {"max_tokens": None} if self._uses_default(sent, "max_tokens") else {}
        return self._update_fields(sent, changes, "The judge's model reasons before it replies")

    def _uses_default(self, sent: Fields, name: str) -> bool:
        return name in sent and name not in self._overrides

    def _update_fields(self, sent: Fields, changes: Fields, cause: str) -> bool:
        with self._lock:
            # Otherwise another thread has already adapted the fields.
            if changes and sent is self.current:
                self.current = _apply_changes(sent, changes)
                # The judge logs its own warning about votes.
                if changes != NO_LOGPROBS:
                    listed = ", ".join(f"{key}: {'null' if value is None else value}" for key, value in changes.items())
                    logger.warning("%s; continuing with `request: {%s}`.", cause, listed)
        return bool(changes)


def _apply_changes(fields: Fields, changes: Fields) -> Fields:
    return {name: value for name, value in {**fields, **changes}.items() if value is not None}


def _lower_top_logprobs(count: object, message: str) -> dict[str, Any]:
    """Use the limit in `message`, or else a common one. Disable log-probabilities if no lower count is usable."""
    if match := TOP_LOGPROBS_LIMIT.search(message):
        limit = int(match[1])
    else:
        limit = FALLBACK_TOP_LOGPROBS if "top_logprobs" in message else 0
    return {"top_logprobs": limit} if isinstance(count, int) and 2 <= limit < count else dict(NO_LOGPROBS)
