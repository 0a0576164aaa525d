"""The HTTP client for judge servers and vLLM: authentication, retries, and errors that never contain the API key."""

import logging
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from email.utils import parsedate_to_datetime
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, NamedTuple, TypeVar
from urllib.parse import SplitResult, urlsplit

import httpx2
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from mchf_llm.errors import InputError, ServiceUnavailableError

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

TRANSIENT_CLIENT_STATUSES = frozenset({408, 409, 425, 429})
MAX_RETRY_AFTER_SECONDS = 3600.0
MIN_LOGGED_DELAY_SECONDS = 10.0
MAX_QUOTE_LENGTH = 300


class TransientError(Exception):
    """One attempt failed, and a retry may succeed."""


class RequestRejectedError(InputError):
    """The server would reject the same request again."""


class RetryPolicy(NamedTuple):
    """`backoff_seconds[n]` is the delay after attempt n + 1, before jitter. The last entry repeats."""

    max_attempts: int
    backoff_seconds: Sequence[float]

    def compute_delay(self, state: RetryCallState) -> float:
        delay = self.backoff_seconds[min(state.attempt_number, len(self.backoff_seconds)) - 1]
        # SystemRandom leaves the seeded global generator untouched.
        return delay * random.SystemRandom().uniform(1, 1.5)


def parse_base_url(url: str, parameter: str, key_variable: str) -> SplitResult:
    """Validate the value of `parameter`. Errors omit the value, which may contain a credential."""
    try:
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query:
            raise InputError(f"{parameter} is recorded, so it may contain no password or query; set {key_variable}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and httpx2.URL(url).host:
            return parts
    except InputError:
        raise
    except (ValueError, httpx2.InvalidURL):
        pass
    raise InputError(f"{parameter} is malformed; expected http://HOST[:PORT][/PATH] or https://HOST[:PORT][/PATH]")


class HTTPClient:
    """A thread-safe client for one JSON API.

    `service_name` and `key_variable` appear in error messages. The key is sent in the header `key_header`, or as a
    bearer token if that is None. `query` is added to every URL.
    """

    def __init__(
        self,
        base_url: str,
        service_name: str,
        *,
        api_key: str,
        key_variable: str,
        timeout: float | httpx2.Timeout,
        max_connections: int,
        retry_policy: RetryPolicy,
        key_header: str | None = None,
        query: dict[str, str] | None = None,
    ) -> None:
        self.base_url, self.description = base_url, f"{service_name} at {base_url}"
        self.key_variable, self.retry_policy = key_variable, retry_policy
        self._api_key = api_key.strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError(f"the API key for {self.description} is not printable ASCII; check {key_variable}")
        headers = {key_header: self._api_key} if key_header else {"Authorization": f"Bearer {self._api_key}"}
        self._client = httpx2.Client(
            headers=headers if self._api_key else {},
            params=query,
            timeout=timeout,
            limits=httpx2.Limits(max_connections=max_connections, max_keepalive_connections=max_connections),
        )
        self._paused_until = self._logged_until = 0.0

    @property
    def has_api_key(self) -> bool:
        return bool(self._api_key)

    def probe_route(self, route: str) -> httpx2.Response:
        """Send one GET request without retries, so that a wrong address fails before any model loads."""
        try:
            return self.send_request(route)
        except TransientError as error:
            raise ServiceUnavailableError(
                f"cannot reach {self.description}: {error}; check the URL and that the server is running"
            ) from None

    def send_request(self, route: str, body: dict[str, Any] | None = None, **options: Any) -> httpx2.Response:
        """Make one attempt: a POST of `body`, or a GET without one. Raise `TransientError` if no response arrives."""
        method = "GET" if body is None else "POST"
        try:
            return self._client.request(method, f"{self.base_url}/{route}", json=body, **options)
        except httpx2.HTTPError as error:
            raise TransientError(f"{type(error).__name__} ({self.quote_text(error)})") from None

    def parse_response(self, response: httpx2.Response, hint: str = "") -> Any:
        """Return the JSON body of a successful response. `hint` is appended to the message of a rejection."""
        if response.is_success:
            with suppress(ValueError):
                return response.json()
            raise TransientError(f"a response that is not JSON ({self.quote_text(response.text)})")
        if not is_transient_status(response):
            raise self.build_rejection(response, hint)
        # A rate limit applies to every thread's requests.
        delay = _parse_retry_after(response.headers.get("Retry-After", ""))
        self._paused_until = max(self._paused_until, time.monotonic() + delay)
        self._log_delay(delay, f"status {response.status_code} with Retry-After")
        raise TransientError(self.describe_status(response))

    def build_rejection(self, response: httpx2.Response, hint: str = "") -> RequestRejectedError:
        if response.status_code == httpx2.codes.UNAUTHORIZED:
            hint = f"check {self.key_variable}"
        message = f"{self.description} returned {self.describe_status(response)}"
        return RequestRejectedError(f"{message}; {hint}" if hint else message)

    def call_with_retries(self, attempt: Callable[[], Result], subject: str, cancel: Event | None = None) -> Result:
        """Call `attempt` until it raises no `TransientError`. `subject` identifies the request in the error.

        Raises:
            ServiceUnavailableError: Every attempt failed. Its cause is the last `TransientError`.
            CancelledError: `cancel` was set.
        """
        cancelled = cancel or Event()

        def wait_for_rate_limit(_: RetryCallState) -> None:
            while (remaining := self._paused_until - time.monotonic()) > 0 and not cancelled.wait(remaining):
                pass
            if cancelled.is_set():
                raise CancelledError

        def log_backoff(state: RetryCallState) -> None:
            self._log_delay(state.upcoming_sleep, state.outcome and state.outcome.exception())

        def sleep_until_cancelled(seconds: float) -> None:
            cancelled.wait(seconds)

        retrying = Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=stop_after_attempt(self.retry_policy.max_attempts),
            wait=self.retry_policy.compute_delay,
            before=wait_for_rate_limit,
            before_sleep=log_backoff,
            sleep=sleep_until_cancelled,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except TransientError as error:
            raise ServiceUnavailableError(
                f"{self.description} failed {self.retry_policy.max_attempts} times on {subject}, last with {error}"
            ) from error

    def quote_text(self, text: object) -> str:
        """Return `text` on one line with the API key redacted, since servers echo an invalid key in their errors."""
        redacted = str(text).replace(self._api_key, "[key]") if self._api_key else str(text)
        return repr(" ".join(redacted.split())[:MAX_QUOTE_LENGTH])

    def describe_status(self, response: httpx2.Response) -> str:
        return f"status {response.status_code} ({self.quote_text(response.text)})"

    def _log_delay(self, seconds: float, cause: object) -> None:
        """Log a long delay, unless another thread has logged one that covers it."""
        now = time.monotonic()
        if now + seconds - max(now, self._logged_until) >= MIN_LOGGED_DELAY_SECONDS:
            self._logged_until = now + seconds
            logger.warning("Waiting %.0f s to retry %s, which failed with %s.", seconds, self.description, cause)


def is_transient_status(response: httpx2.Response) -> bool:
    return response.status_code in TRANSIENT_CLIENT_STATUSES or response.is_server_error


def map_concurrently(
    function: Callable[[Item, Event], Result], items: Sequence[Item], max_workers: int
) -> Iterator[tuple[int, Result]]:
    """Yield `(index, function(item, cancel))` in order of completion.

    An error sets `cancel`, and is raised after the calls in progress have been yielded. A signal does not wait for
    them: unlike `ThreadPoolExecutor`'s, these are daemon threads that are never joined.
    """
    cancel, pending, errors = Event(), deque(enumerate(items)), list[BaseException]()
    results: SimpleQueue[tuple[int, Result] | None] = SimpleQueue()

    def run_worker() -> None:
        try:
            while not cancel.is_set():
                try:
                    index, item = pending.popleft()
                except IndexError:
                    return
                results.put((index, function(item, cancel)))
        except BaseException as error:
            errors.append(error)
            cancel.set()
        finally:
            results.put(None)

    worker_count = min(max_workers, len(items))
    try:
        for _ in range(worker_count):
            Thread(target=run_worker, daemon=True).start()
        for _ in range(worker_count):
            yield from iter(results.get, None)
    finally:
        cancel.set()
    if errors:
        raise errors[0]


def _parse_retry_after(header: str) -> float:
    """Return the delay in seconds. The header contains seconds or an HTTP date."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0.0
