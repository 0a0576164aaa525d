"""The shared HTTP client, through the vLLM client. `test_remote.py` covers it through the judge."""

import random
from pathlib import Path

import pytest

from mchf_llm.errors import InputError, ServiceUnavailableError
from mchf_llm.generation import vllm_server
from mchf_llm.generation.vllm_server import VLLMServer
from mchf_llm.utils.http import RetryPolicy
from tests import loopback

API_KEY = "sk-not-a-real-key"
MODELS = (200, {"data": [{"id": "base", "max_model_len": 64}]})
CHOICES = (200, {"choices": [{"index": 1}, {"index": 0}]})


class ScriptedHandler(loopback.Handler):
    """Sends the server's `responses` in order. None closes the connection."""

    def do_POST(self):
        self.read_body()
        if response := self.server.responses.pop(0):
            self.send_reply(*response)

    do_GET = do_POST


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(vllm_server, "RETRY_POLICY", RetryPolicy(max_attempts=3, backoff_seconds=[0.001]))
    monkeypatch.setenv(vllm_server.KEY_VARIABLE, API_KEY)
    with loopback.start_server(ScriptedHandler, responses=[MODELS]) as server:
        yield server


def test_transient_failures_are_retried_without_changing_the_global_rng(server):
    server.responses += [None, (503, "overloaded"), CHOICES]
    rng_state = random.getstate()
    assert VLLMServer(server.url).create_completions({}) == [{"index": 0}, {"index": 1}]
    assert random.getstate() == rng_state


def test_exhausted_retries_raise_service_unavailable(server):
    server.responses += [None, None, (503, f"overloaded: {API_KEY}")]
    with pytest.raises(ServiceUnavailableError, match=r"failed 3 times .* status 503 .*overloaded: \[key\]"):
        VLLMServer(server.url).create_completions({})


@pytest.mark.parametrize(
    ("response", "message"),
    [((401, f"invalid key {API_KEY}"), r"\[key\].*check VLLM_API_KEY"), ((404, "no such model"), "no such model")],
)
def test_rejected_request_raises_input_error_without_a_retry(server, response, message):
    server.responses += [response, CHOICES]
    with pytest.raises(InputError, match=message) as caught:
        VLLMServer(server.url).create_completions({})
    assert caught.value.exit_status == InputError.exit_status
    assert server.responses == [CHOICES]


def test_adapter_rejected_by_a_running_server_is_not_service_failure(server):
    server.responses += [(500, "rank is too high"), MODELS]
    with pytest.raises(InputError, match=r"rank is too high.*--max-lora-rank") as caught:
        VLLMServer(server.url).load_adapter("adapter", Path("adapter"))
    assert caught.value.exit_status == InputError.exit_status


@pytest.mark.parametrize("response", [None, (503, "starting")])
def test_service_failure_at_startup_is_not_retried(server, response):
    server.responses = [response, MODELS]
    with pytest.raises(ServiceUnavailableError):
        VLLMServer(server.url)
    assert server.responses == [MODELS]


def test_server_that_is_not_vllm_is_rejected(server):
    server.responses = [(200, "<html></html>")]
    with pytest.raises(InputError, match="is not vLLM"):
        VLLMServer(server.url)


@pytest.mark.parametrize("url", ["127.0.0.1", "http://", "http://127.0.0.1:port", "http://[::1"])
def test_malformed_url_raises_input_error(url):
    with pytest.raises(InputError, match="vllm_server_base_url is malformed"):
        VLLMServer(url)
