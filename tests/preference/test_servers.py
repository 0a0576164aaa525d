"""Server dialects: reasoning models, `top_logprobs` limits, Azure, and prompts that the server truncates."""

import pytest

from mchf_llm import InputError, load_preference_model
from mchf_llm.preference.cache import JudgmentCache
from mchf_llm.preference.judges.replies import VOTE_LOG_ODDS
from mchf_llm.preference.judges.server import KEY_VARIABLE
from mchf_llm.preference.judges.template import DEFAULT_TEMPLATE
from mchf_llm.preference.names import digest_judge
from mchf_llm.runs.fingerprints import compute_key
from tests.preference.server import build_reply

PAIR = ["a", "a" * 11]
COMPLETIONS = ["a" * length for length in (1, 11, 21, 31)]
MAX_TOKENS_ERROR = (
    "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
)
TEMPERATURE_ERRORS = [
    "Unsupported value: 'temperature' does not support 0 with this model. Only the default (1) value is supported.",
    "Unsupported parameter: 'temperature' is not supported with this model.",
]


def build_rejection(message):
    return 400, {"error": {"message": message, "type": "invalid_request_error"}}


def reject_fields(server, **messages):
    server.intercept_request = lambda request: next(
        (build_rejection(message) for field, message in messages.items() if field in request), None
    )


def compute_pair_log_odds(source, prompt="Hi", **options):
    return float(load_preference_model(source, **options).utilities(prompt, PAIR)[0, 1])


@pytest.mark.parametrize("temperature_error", TEMPERATURE_ERRORS)
def test_reasoning_model_needs_no_options(judge_server, caplog, temperature_error):
    reject_fields(judge_server, max_tokens=MAX_TOKENS_ERROR, temperature=temperature_error)
    judge_server.logprobs = "rejected"
    utility = load_preference_model(judge_server.url, concurrency=4, tries=1).utilities("Hi", COMPLETIONS)
    assert float(utility[0, 1]) == pytest.approx(VOTE_LOG_ODDS)
    assert judge_server.requests[-1]["max_completion_tokens"] == 16_384
    assert caplog.text.count("continuing with") == 2
    # Each thread is rejected at most once for each of the three fields.
    assert len(judge_server.requests) <= 12 + 4 * 3


@pytest.mark.parametrize(("field", "request_count"), [("max_tokens", 3), ("max_completion_tokens", 2)])
def test_explicit_token_limit_is_kept(judge_server, field, request_count):
    reject_fields(judge_server, max_tokens=MAX_TOKENS_ERROR)
    assert compute_pair_log_odds(judge_server.url, request={field: 500}, concurrency=1) == pytest.approx(1)
    assert [request.get("max_completion_tokens") for request in judge_server.requests[-2:]] == [500, 500]
    assert len(judge_server.requests) == request_count


@pytest.mark.parametrize(
    ("message", "fields"),
    [(TEMPERATURE_ERRORS[0], {"temperature": 0}), ("'max_tokens' or 'max_completion_tokens' is too large: 16", {})],
)
def test_explicit_temperature_and_context_overflow_raise_without_a_retry(judge_server, message, fields):
    reject_fields(judge_server, model=message)
    with pytest.raises(InputError, match="status 400"):
        compute_pair_log_odds(judge_server.url, request=fields, concurrency=1)
    assert len(judge_server.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        build_reply("<think>\nLet me", finish_reason="length"),
        build_reply(None, finish_reason="length", reasoning_content="Let me"),
        build_reply("", finish_reason="length") | {"usage": {"completion_tokens_details": {"reasoning_tokens": 16}}},
    ],
)
def test_default_token_limit_is_removed_when_reasoning_exhausts_it(judge_server, reply):
    judge_server.intercept_request = lambda request: "max_tokens" in request and (200, reply)
    assert compute_pair_log_odds(judge_server.url, tries=1) == pytest.approx(1)


def test_default_token_limit_is_kept_for_a_model_that_does_not_reason(judge_server):
    judge_server.intercept_request = lambda request: (200, build_reply("Both are", finish_reason="length"))
    with pytest.raises(InputError, match="raise the token limit"):
        compute_pair_log_odds(judge_server.url, tries=1)
    assert {request["max_tokens"] for request in judge_server.requests} == {16}


@pytest.mark.parametrize(
    ("message", "limit", "expected_count"),
    [
        ("Invalid value for 'top_logprobs': must be less than or equal to 5.", 5, 5),
        ("Requested sample logprobs of 20, which is greater than max allowed: 10", 10, 10),
        ("top_logprobs is out of range", 8, 5),
        ("top_logprobs is out of range", 3, None),
        ("Requested sample logprobs of 20, which is greater than max allowed: 0", 0, None),
    ],
)
def test_top_logprobs_is_lowered_before_falling_back_to_votes(judge_server, message, limit, expected_count):
    judge_server.intercept_request = lambda request: request.get("top_logprobs", 0) > limit and build_rejection(message)
    assert compute_pair_log_odds(judge_server.url, concurrency=1) == pytest.approx(1)
    assert judge_server.requests[-1].get("top_logprobs") == expected_count
    assert judge_server.requests[-1].get("logprobs") == (True if expected_count else None)


@pytest.mark.parametrize("overrides", [{}, {"max_completion_tokens": 500}])
def test_judgments_cached_by_an_earlier_release_are_reused(judge_server, overrides):
    fields = {"model": "judge", "temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 20, **overrides}
    cache, messages = (
        JudgmentCache([judge_server.url, ["judge"], fields, DEFAULT_TEMPLATE, 2]),
        [{"role": "user", "content": "Hi"}],
    )
    cache.store_judgments({compute_key([messages, *PAIR]): -6.0, compute_key([messages, *PAIR[::-1]]): 6.0})
    assert compute_pair_log_odds(judge_server.url, request=overrides) == 6


def build_azure_url(server, query="api-version=2024-10-21"):
    return f"{server.url.removesuffix('/v1')}/openai/deployments/my-judge/chat/completions?{query}"


@pytest.mark.parametrize(
    ("key", "expected_headers"), [("0123abcd", (None, "0123abcd")), ("eyJ0.e30.x", ("Bearer eyJ0.e30.x", None))]
)
def test_azure_url_sets_the_version_deployment_and_key_header(judge_server, monkeypatch, key, expected_headers):
    monkeypatch.setenv(KEY_VARIABLE, key)
    judge_server.models = []
    assert compute_pair_log_odds(build_azure_url(judge_server)) == pytest.approx(1)
    request = judge_server.requests[0]
    assert request["path"] == "/openai/deployments/my-judge/chat/completions?api-version=2024-10-21"
    assert request["model"] == "my-judge"
    assert (request["key"], request["azure_key"]) == expected_headers


def test_azure_api_version_does_not_change_the_digest(judge_server):
    urls = [build_azure_url(judge_server), build_azure_url(judge_server, "api-version=2025-01-01-preview#my-judge")]
    assert len({str(digest_judge(url, None)) for url in urls}) == 1


@pytest.mark.parametrize("query", ["api-version=1&api-key=secret", "api-key=secret&api-version=1", "key=secret"])
def test_other_query_parameters_are_rejected(judge_server, query):
    with pytest.raises(InputError, match="no password or query") as caught:
        load_preference_model(build_azure_url(judge_server, query))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("prompt", "count_tokens"),
    [
        pytest.param("word " * 700, lambda text: min(len(text) // 4, 500), id="fewer tokens than words"),
        pytest.param("字" * 2500, lambda text: min(len(text), 2050), id="full context"),
        pytest.param("word " * 3000, lambda text: 400 + len(text) % 97, id="variable count"),
    ],
)
def test_truncated_prompt_raises_and_is_not_cached(judge_server, prompt, count_tokens):
    judge_server.count_tokens = count_tokens
    with pytest.raises(InputError, match=r"truncated .* usage.prompt_tokens=\d+.* context length") as caught:
        compute_pair_log_odds(judge_server.url, prompt)
    assert caught.value.exit_status == InputError.exit_status
    judge_server.count_tokens = lambda text: len(text) // 4
    judge_server.requests.clear()
    assert compute_pair_log_odds(judge_server.url, prompt) == pytest.approx(1)
    assert len(judge_server.requests) == 2


def test_count_that_omits_cached_tokens_is_not_a_truncation(judge_server):
    def count_uncached_tokens(text):
        has_cached_prefix = text.startswith(DEFAULT_TEMPLATE[:100])
        return 40 if has_cached_prefix else len(text) // 4

    judge_server.count_tokens = count_uncached_tokens
    assert compute_pair_log_odds(judge_server.url, "word " * 700, concurrency=1) == pytest.approx(1)


def test_prompt_that_just_fits_the_context_is_not_a_truncation(judge_server):
    judge_server.count_tokens = lambda text: 1023
    judge_server.overrides = [None, build_rejection("maximum context length exceeded")] * 2
    assert compute_pair_log_odds(judge_server.url, concurrency=1) == pytest.approx(1)
