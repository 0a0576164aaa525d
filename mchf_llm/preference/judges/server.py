"""A client for an OpenAI-compatible chat completions server."""

import os
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx2

from mchf_llm.errors import InputError, ServiceUnavailableError
from mchf_llm.preference.judges.replies import DeclinedError
from mchf_llm.utils.http import HTTPClient, RetryPolicy, is_transient_status, parse_base_url

KEY_VARIABLE = "MCHF_JUDGE_API_KEY"
OPENAI_URL = "https://api.openai.com"
BACKOFF_SECONDS = (0.5, 1, 2, 4, 8, 16, 30)
# Azure's API version is the only query that a judge's URL may have.
API_VERSION_QUERY = re.compile(r"\?api-version=([\w.-]+)(?=#|\Z)")
AZURE_DEPLOYMENT = re.compile(r"/deployments/([^/]+)")
JWT_PREFIX = "eyJ"
# Matches the code, type or message of an error.
CONTENT_FILTER = re.compile(
    r"content[ _](filter|policy|management policy)|data_inspection_failed|\b(was|is) flagged\b", re.IGNORECASE
)


class JudgeClient(HTTPClient):
    def __init__(
        self, url: str, api_key_env: str | None, timeout: float, max_connections: int, max_attempts: int
    ) -> None:
        base_url, api_version = normalize_judge_url(url), API_VERSION_QUERY.search(url)
        api_key = _read_api_key(base_url, api_key_env)
        # Azure expects a key in its own header, and a Microsoft Entra token as a bearer token.
        is_azure_key = api_version and not api_key.strip().startswith(JWT_PREFIX)
        super().__init__(
            base_url,
            "the judge",
            api_key=api_key,
            # The value of api_key_env is never printed, in case it is the key itself.
            key_variable="the variable that api_key_env names" if api_key_env else KEY_VARIABLE,
            timeout=timeout,
            max_connections=max_connections,
            retry_policy=RetryPolicy(max_attempts, BACKOFF_SECONDS),
            key_header="api-key" if is_azure_key else None,
            query={"api-version": api_version[1]} if api_version else None,
        )

    def list_models(self, is_required: bool) -> list[str]:
        """Return the served model names, or none if the route is unsupported. Detects a wrong address or no key."""
        response = self.probe_route("models")
        with suppress(ValueError, LookupError, TypeError):
            return [str(model["id"]) for model in response.json()["data"]]
        if response.status_code == httpx2.codes.UNAUTHORIZED and not self.has_api_key:
            raise InputError(f"{self.description} requires an API key; set {self.key_variable}")
        if is_required and is_transient_status(response):
            raise ServiceUnavailableError(f"{self.description} returned {self.describe_status(response)}")
        return []

    def request_chat_completion(self, request: dict[str, Any]) -> Any:
        """Make one attempt, and return the response body. Raise `DeclinedError` if a content filter blocks it."""
        response = self.send_request("chat/completions", request)
        if _is_content_filtered(response):
            raise DeclinedError
        return self.parse_response(response)


def normalize_judge_url(url: str) -> str:
    """Return the API's base URL, without the route, the API version and the `#MODEL` fragment."""
    parts = parse_base_url(API_VERSION_QUERY.sub("", url), "the judge's URL", KEY_VARIABLE)
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"


def parse_model_name(url: str) -> str:
    """Return the URL's fragment, or else the name of its Azure deployment, or else an empty string."""
    parts = urlsplit(url)
    deployment = API_VERSION_QUERY.search(url) and AZURE_DEPLOYMENT.search(parts.path)
    return unquote(parts.fragment or (deployment[1] if deployment else ""))


def _is_content_filtered(response: httpx2.Response) -> bool:
    if response.status_code in (httpx2.codes.BAD_REQUEST, httpx2.codes.FORBIDDEN):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            error = response.json()["error"]
            return any(CONTENT_FILTER.search(str(error.get(field))) for field in ("code", "type", "message"))
    return False


def _read_api_key(url: str, variable: str | None) -> str:
    """`OPENAI_API_KEY` is sent only to OpenAI, or to the host in `OPENAI_BASE_URL`."""
    if variable and not os.environ.get(variable):
        raise InputError("the environment variable that api_key_env names is not set")
    openai_url = urlsplit(os.environ.get("OPENAI_BASE_URL") or OPENAI_URL)
    fallback = os.environ.get("OPENAI_API_KEY", "") if openai_url[:2] == urlsplit(url)[:2] else ""
    return os.environ.get(variable or KEY_VARIABLE) or fallback
