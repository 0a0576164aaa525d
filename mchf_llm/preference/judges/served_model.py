"""A language model behind an OpenAI-compatible URL: the requests that the pairwise and the listwise judge share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any, Generic, TypeVar

from mchf_llm.data.records import Prompt, as_messages, as_text, get_prompt_key
from mchf_llm.errors import InputError, ServiceUnavailableError
from mchf_llm.preference.judges.context_check import detect_truncation
from mchf_llm.preference.judges.replies import DeclinedError, MissingLabelError, contains_reasoning
from mchf_llm.preference.judges.request_fields import Fields, RequestFields
from mchf_llm.preference.judges.server import JudgeClient, parse_model_name
from mchf_llm.preference.skipping import SkippedPrompts
from mchf_llm.utils.http import RequestRejectedError, TransientError, map_concurrently

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Request(Generic[Result]):
    """`text` is the filled-in template. `parse_reply` raises the errors of `read_reply_text`."""

    prompt: Prompt
    text: str
    parse_reply: Callable[[Any], Result]


class _UnusableReplyError(TransientError):
    """The server responded, but the reply has no judgment."""


class ServedModel:
    """`overrides` change `default_fields`. `unusable_reply` describes a reply without a judgment, for errors."""

    def __init__(
        self, client: JudgeClient, url: str, model: str, default_fields: Fields, overrides: Fields, unusable_reply: str
    ) -> None:
        model = model or parse_model_name(url)
        served = client.list_models(is_required=not model)
        model = model or (served[0] if len(served) == 1 else "")
        if not model:
            available = f"; the server lists {', '.join(served[:5])}" if served else ""
            raise InputError(f"the judge's model is not set; write {client.base_url}#MODEL{available}")
        self.client, self.unusable_reply = client, unusable_reply
        self.fields = RequestFields(model, default_fields, overrides)
        # A single-model server accepts any model name, so the name that it lists is part of the identity.
        self.identity = [client.base_url, served if len(served) == 1 else None, self.fields.configured]
        # The `usage` field of the latest reply, if it had one.
        self.last_usage: Any = None

    def send_requests(
        self, items: Sequence[Item], build_request: Callable[[Item], Request[Result]], concurrency: int
    ) -> Iterator[tuple[int, Result | None]]:
        """Yield each item's index and judgment as it arrives, or None if the server has declined its prompt.

        After an error no new request starts, but the responses in flight are still yielded.
        """
        declined = SkippedPrompts()

        def judge_unless_declined(item: Item, cancel: Event) -> Result | None:
            request = build_request(item)
            try:
                return None if request.prompt in declined else self._request_with_retries(request, cancel)
            except DeclinedError:
                declined.keys.add(get_prompt_key(request.prompt))
                return None

        return map_concurrently(judge_unless_declined, items, concurrency)

    def _request_with_retries(self, request: Request[Result], cancel: Event) -> Result:
        subject = repr(as_text(request.prompt)[:60])
        try:
            return self.client.call_with_retries(partial(self._request_judgment, request), subject, cancel)
        except ServiceUnavailableError as error:
            if not isinstance(error.__cause__, _UnusableReplyError):
                raise
            # The server is available, so a later retry with the same model and request would fail too.
            raise InputError(str(error)) from None

    def _request_reply(self, fields: Fields, text: str) -> Any:
        return self.client.request_chat_completion({**fields, "messages": as_messages(text)})

    def _request_judgment(self, request: Request[Result]) -> Result:
        fields, text = self.fields.current, request.text
        try:
            reply = self._request_reply(fields, text)
        except RequestRejectedError as error:
            if not self.fields.adapt_to_rejection(fields, str(error)):
                raise
            return self._request_judgment(request)
        if token_count := detect_truncation(text, reply, partial(self._request_reply, fields)):
            raise InputError(
                f"{self.client.description} truncated a request of {len(text)} characters to usage.prompt_tokens="
                f"{token_count}, on the prompt {as_text(request.prompt)[:60]!r}; raise the server's context length "
                "(OLLAMA_CONTEXT_LENGTH for Ollama), or lower max_completion_length"
            )
        try:
            judgment = request.parse_reply(reply)
        except MissingLabelError as error:
            if error.is_truncated and contains_reasoning(reply) and self.fields.adapt_to_reasoning(fields):
                return self._request_judgment(request)
            limit_field = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
            fix = (
                f"it was truncated, so raise the token limit with `request: {{{limit_field}: N}}`"
                if error.is_truncated
                else "check the judge's model and template"
            )
            raise _UnusableReplyError(f"{self.unusable_reply} ({self.client.quote_text(error.text)}); {fix}") from None
        except ValueError:
            raise TransientError(
                f"a response that is not a chat completion ({self.client.quote_text(reply)})"
            ) from None
        self.last_usage = reply.get("usage")
        return judgment
