import signal
import threading
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from mchf_llm.cli.main import main
from tests.commands import build_train_command, read_metrics
from tests.exact import LETTERS, TEXTS, compute_step_distribution, compute_total_variation
from tests.generation.vllm_server import Handler, start_vllm_server
from tests.tiny import build_language_model, build_letter_tokenizer


def run_training(model, server, *flags, **options):
    return main(build_train_command(model, "--use_vllm", f"--vllm_server_base_url={server.url}", *flags, **options))


def test_each_step_is_sampled_from_its_own_adapter_with_nothing_inherited(enumerable_model):
    flags = ["--num_generations=128", "--temperature=0.8", "--num_train_epochs=3"]
    with start_vllm_server(enumerable_model) as server:
        assert run_training(enumerable_model, server, *flags, prompts=["cab"] * 16) == 0
    assert list(server.models) == ["base"]
    assert not Path("run/.work").exists()
    assert sum(route == "load_lora_adapter" for route, _ in server.requests) == 3

    pool = pq.read_table("run/step-2/pool.parquet").to_pylist()
    counts = Counter(text for row in pool for text in row["completions"][:128])
    observed = torch.tensor([counts[text] for text in TEXTS]) / counts.total()
    exact = compute_step_distribution(enumerable_model, Path("run"), 1, "cab", 0.8)
    assert compute_total_variation(observed, exact) < 0.07
    assert read_metrics("run")[0]["kl"] > 0.1
    scores = [float(exact[TEXTS.index(text)].log()) for text in pool[0]["completions"]]
    assert pool[0]["log_policy"] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize(
    ("server_options", "cause"),
    [
        ({"logprobs_mode": "raw_logprobs"}, "--logprobs-mode processed_logprobs"),
        ({"max_model_len": 5}, "max_model_len is 5"),
        ({"allows_lora": False}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        ({"prompt_tokens": 1}, "truncating prompts"),
        ({"forced": {"max_tokens": 2}}, "ended a completion after 2 tokens"),
        ({"forced": {"temperature": 0.7}}, "or it truncates the distribution"),
        ({"max_top_k": 3}, "or it truncates the distribution"),
    ],
)
def test_a_server_with_another_distribution_stops_the_run_at_the_start(enumerable_model, capsys, server_options, cause):
    with start_vllm_server(enumerable_model, **server_options) as server:
        assert run_training(enumerable_model, server) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not any(Path("run").iterdir())


def test_a_server_with_another_model_is_rejected(enumerable_model, tmp_path, capsys):
    build_language_model(vocabulary=4).save_pretrained(tmp_path)
    build_letter_tokenizer(LETTERS).save_pretrained(tmp_path)
    with start_vllm_server(tmp_path) as server:
        assert run_training(enumerable_model, server) == 2
    assert "another model" in capsys.readouterr().err


def test_an_adapter_that_is_ignored_stops_the_run_and_loses_no_step(enumerable_model, capsys):
    with start_vllm_server(enumerable_model, ignores_lora=True) as server:
        assert run_training(enumerable_model, server) == 2
        assert "ignores the adapter" in capsys.readouterr().err
        assert Path("run/step-1").exists()
        server.ignores_lora = False
        assert run_training(enumerable_model, server) == 0
    assert len(read_metrics("run")) == 2


def test_sigterm_does_not_wait_for_a_hung_request(enumerable_model, monkeypatch):
    first_request, release, timed_out, handle_request = threading.Lock(), threading.Event(), [], Handler.do_POST

    def hang_after_validation(handler):
        if len(handler.server.requests) == 0:
            return handle_request(handler)
        if first_request.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        timed_out.append(not release.wait(10))
        return handler.send_reply(400, "released")

    monkeypatch.setattr(Handler, "do_POST", hang_after_validation)
    with start_vllm_server(enumerable_model) as server:
        with pytest.raises(SystemExit) as caught:
            run_training(enumerable_model, server)
        assert timed_out == []
        release.set()
    assert caught.value.code == 128 + signal.SIGTERM
