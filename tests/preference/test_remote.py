"""The remote judge: retries, signals, API keys and caching."""

import json
import math
import os
import signal
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from mchf_llm import InputError, load_preference_model
from mchf_llm.cli.main import main
from mchf_llm.errors import ServiceUnavailableError
from mchf_llm.preference.judges import server as client
from mchf_llm.utils.signals import handle_sigterm
from tests.exact import save_prompts
from tests.preference.server import POSITION_BIAS, start_judge_server

PAIR = ["a", "a" * 11]
COMPLETIONS = ["a" * length for length in range(6)]
KEY = "sk-not-a-real-key"
TRANSIENT_FAILURES = {
    "429": (429, {"error": "slow down"}),
    "500": (500, "Internal Server Error"),
    "ReadTimeout": "timeout",
    "RemoteProtocolError": "disconnect",
    "not JSON": (200, "<html>Bad gateway</html>"),
    "not a chat completion .*out of credit": (200, {"error": "out of credit"}),
}


@pytest.mark.parametrize("message", TRANSIENT_FAILURES)
def test_transient_failure_is_retried_and_never_counts_as_a_tie(judge_server, message):
    judge = load_preference_model(judge_server.url, concurrency=1, tries=2, timeout=0.5)
    judge_server.overrides = [TRANSIENT_FAILURES[message]] * 3
    with pytest.raises(ServiceUnavailableError, match=f"failed 2 times on 'Hi', last with .*{message}"):
        judge.utilities("Hi", PAIR)
    assert len(judge_server.requests) == 2
    assert float(judge.utilities("Hi", PAIR)[0, 1]) == pytest.approx(1)
    assert not judge_server.overrides


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_delays_every_thread(judge_server, as_date):
    judge, retry_time = load_preference_model(judge_server.url, concurrency=2), math.ceil(time.time()) + 1
    judge_server.overrides = [
        (429, "", {"Retry-After": formatdate(retry_time, usegmt=True) if as_date else retry_time - time.time()})
    ]
    judge_server.delay = 0.05
    judge.utilities("Hi", COMPLETIONS[:4])
    assert len(judge_server.requests) == 13
    assert sum(request["time"] < retry_time for request in judge_server.requests) <= 4


def test_concurrency_is_used_and_bounded(judge_server):
    judge_server.delay = 0.05
    load_preference_model(judge_server.url, concurrency=3).utilities("Hi", COMPLETIONS)
    assert judge_server.max_in_flight == 3


def test_rerun_after_a_failure_requests_only_uncached_judgments(judge_server):
    judge_server.overrides = [None] * 10 + [(400, "too long")]
    with pytest.raises(InputError, match=r"status 400 .*too long") as caught:
        load_preference_model(judge_server.url, concurrency=3).utilities("Hi", COMPLETIONS)
    assert not isinstance(caught.value, ServiceUnavailableError)
    assert len(judge_server.requests) < 30
    for texts in (COMPLETIONS, COMPLETIONS[::-1]):
        load_preference_model(judge_server.url).utilities([{"role": "user", "content": "Hi"}], texts)
        assert len(judge_server.requests) == 31
    for options in ({"model": "other"}, {"request": {"seed": 1}}, {"cache": False}):
        judge_server.requests.clear()
        load_preference_model(judge_server.url, **options).utilities("Hi", COMPLETIONS[:2])
        assert len(judge_server.requests) == 2


def test_broken_cache_warns_once_and_does_not_raise(judge_server, monkeypatch, caplog):
    monkeypatch.setenv("MCHF_CACHE", __file__)
    assert float(load_preference_model(judge_server.url).utilities("Hi", PAIR)[0, 1]) == pytest.approx(1)
    assert caplog.text.count("not being cached") == 1


def test_api_key_is_never_printed_or_written(judge_server, enumerable_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(client.KEY_VARIABLE, KEY + "\n")
    flags = ["train", f"--model_name_or_path={enumerable_model}", f"--preference_model={judge_server.url}"]
    flags += [f"--dataset_name={save_prompts(tmp_path / 'prompts.jsonl', 1)}", "--max_completion_length=3"]
    judge_server.overrides = [(401, {"error": f"Incorrect API key: {KEY}"})]
    assert main([*flags, f"--output_dir={tmp_path}/failed"]) == 2
    assert main([*flags, f"--output_dir={tmp_path}/run", "--num_markov_steps=1"]) == 0
    assert {request["key"] for request in judge_server.requests} == {f"Bearer {KEY}"}
    output = "".join(capsys.readouterr())
    files = [path for directory in (tmp_path, Path(os.environ["MCHF_CACHE"])) for path in directory.rglob("*.*")]
    assert "status 401" in output
    assert KEY not in output
    assert not any(KEY.encode() in f.read_bytes() for f in files)


def test_openai_key_is_not_sent_to_other_servers(judge_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    load_preference_model(judge_server.url, cache=False).utilities("Hi", PAIR)
    monkeypatch.setenv("OPENAI_BASE_URL", judge_server.url)
    load_preference_model(judge_server.url, cache=False).utilities("Hi", PAIR)
    assert [request["key"] for request in judge_server.requests] == [None] * 2 + [f"Bearer {KEY}"] * 2


def test_url_selects_the_model_and_is_validated(judge_server):
    judge_server.models = ["small", "org/large"]
    load_preference_model(f"{judge_server.url}/chat/completions#org/large", request={"temperature": None}).utilities(
        "", PAIR
    )
    assert judge_server.requests[0]["model"] == "org/large"
    assert "temperature" not in judge_server.requests[0]
    with pytest.raises(InputError, match="lists small, org/large"):
        load_preference_model(judge_server.url)
    with pytest.raises(InputError, match="no password") as caught:
        load_preference_model(judge_server.url.replace("//", f"//me:{KEY}@"))
    assert KEY not in str(caught.value)
    with start_judge_server() as closed:
        pass
    with pytest.raises(ServiceUnavailableError, match="cannot reach the judge"):
        load_preference_model(closed.url)


def test_evaluate_shows_position_bias_and_calibration(judge_server, tmp_path, capsys):
    pairs = [("a" * 20, "a", 1), ("a", "a" * 9, 0), ("aa", "a", 0), ("b", "a", 0.5)]
    rows = [{"question": "Hi", "response_a": a, "response_b": b, "p_a": label} for a, b, label in pairs]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    flags = [
        f"--preference_model={judge_server.url}",
        f"--dataset_name={tmp_path}/pairs.json",
        f"--output_dir={tmp_path}/out",
    ]
    assert main(["evaluate", *flags, "--dataset_columns", "prompt=question"]) == 0
    assert "accuracy 0.667" in capsys.readouterr().out
    result = json.loads((tmp_path / "out/metrics.json").read_text())
    assert result["position_bias"] == pytest.approx({"first_wins": 0.75, "log_odds": POSITION_BIAS, "flips": 0.5})
    assert [(row["actual"], row["pairs"]) for row in result["calibration"]] == [(0.25, 2), (1, 1), (1, 1)]
    assert (tmp_path / "out/calibration.png").read_bytes().startswith(b"\x89PNG")
    assert len(judge_server.requests) == 8


def test_service_failure_while_listing_models_is_not_reported_as_a_missing_model_name(judge_server):
    judge_server.models = None
    with pytest.raises(ServiceUnavailableError, match="status 503"):
        load_preference_model(judge_server.url)
    assert load_preference_model(judge_server.url, model="judge").utilities("Hi", PAIR).any()


def test_service_failure_inside_a_function_judge_keeps_its_error_class(judge_server):
    judge_server.overrides = [(503, "overloaded")] * 2
    with pytest.raises(ServiceUnavailableError):
        load_preference_model(load_preference_model(judge_server.url, tries=1).utilities).utilities("Hi", PAIR)


def test_long_retry_after_is_logged_once(judge_server, caplog):
    judge_server.overrides, judge_server.delay = [(429, "", {"Retry-After": 600})] * 2, 0.05
    with pytest.raises(ServiceUnavailableError):
        load_preference_model(judge_server.url, tries=1).utilities("Hi", PAIR)
    assert caplog.text.count("Waiting 600 s to retry the judge") == 1


def test_sigterm_does_not_wait_for_a_hung_request(judge_server, monkeypatch):
    judge, request_threads = load_preference_model(judge_server.url, concurrency=1), []
    judge_server.overrides = ["timeout"]
    judge_server.on_request = lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
    send_request = judge.client.send_request

    def record_thread(*args):
        request_threads.append(threading.current_thread())
        return send_request(*args)

    monkeypatch.setattr(judge.client, "send_request", record_thread)
    with pytest.raises(SystemExit), handle_sigterm(Path()):
        judge.utilities("Hi", PAIR)
    assert judge_server.in_flight == 1
    # The interpreter joins other threads at exit.
    assert [thread.daemon for thread in request_threads] == [True]
