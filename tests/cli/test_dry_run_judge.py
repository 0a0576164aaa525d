"""A training dry run's check of the judge, and the cost that it states."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from mchf_llm.cli.main import main
from tests import tiny
from tests.commands import build_train_command
from tests.preference.server import start_judge_server

STORED_JUDGE = Path(__file__).parents[1] / "stored/format-1/preference"
WORDS = [f"w{index}" for index in range(4000)]


@pytest.fixture(scope="module")
def model_with_distinct_completions(tmp_path_factory):
    """Its completions almost never repeat or stop early, so a run costs what the dry run states."""
    directory = tmp_path_factory.mktemp("model")
    tiny.build_language_model(vocabulary=len(WORDS) + 1, initializer_range=0.02).save_pretrained(directory)
    tiny.build_tokenizer(WORDS).save_pretrained(directory)
    return directory


@pytest.fixture
def server():
    with start_judge_server() as server:
        yield server


def build_command(model, judge, *flags):
    flags = (f"--preference_model={judge}", "--num_generations=2", "--num_eval_generations=1", *flags)
    return build_train_command(model, "--num_eval_prompts=1", "--prompts_per_step=2", *flags, prompts=WORDS[:4])


def read_costs(output):
    """Return the requests, input tokens and output tokens of each row."""
    rows = re.findall(r"^  (?:training|win rate): \S+ +(\S+) +(\S+) +(\S+)$", output, re.MULTILINE)
    return [[None if cell == "-" else int(cell.replace(",", "")) for cell in row] for row in rows]


@pytest.mark.parametrize(
    ("prefix", "flags"),
    [
        ("", []),
        ("listwise:", ["--num_generations=4", "--num_eval_generations=3"]),
        *(
            pytest.param("", flags, marks=pytest.mark.extended)
            for flags in (
                ["--comparisons_per_prompt=5", "--prompts_per_step=1"],
                ["--proposal=policy"],
                ["--proposal=reference"],
                ["--method=dpo"],
                ["--method=rloo", "--per_device_train_batch_size=2"],
            )
        ),
    ],
)
def test_stated_cost_is_that_of_the_run(model_with_distinct_completions, server, capsys, prefix, flags):
    command = build_command(model_with_distinct_completions, prefix + server.url, *flags)
    assert main([*command, "--dry_run"]) == 0
    request_counts, token_counts, _ = zip(*read_costs(capsys.readouterr().out), strict=True)
    assert len(server.requests) == 4
    assert not os.listdir(os.environ["MCHF_CACHE"])  # noqa: PTH208

    server.requests.clear()
    assert main(command) == 0
    texts = [request["messages"][0]["content"] for request in server.requests]
    assert sum(request_counts) == len(texts)
    assert sum(token_counts) == sum(map(len, tiny.build_tokenizer(WORDS)(texts)["input_ids"]))


def test_output_tokens_are_extrapolated_from_the_test_request(enumerable_model, server, capsys):
    reply = {"choices": [{"message": {"content": "A"}}], "usage": {"completion_tokens": 700}}
    server.intercept_request = lambda request: (200, reply)
    assert main(build_command(enumerable_model, server.url, "--dry_run")) == 0
    assert [[requests, output] for requests, _, output in read_costs(capsys.readouterr().out)] == [
        [46, 32_200],
        [4, 2_800],
    ]


def test_local_panel_members_are_counted_without_their_weights(enumerable_model, capsys):
    for source, name in ((STORED_JUDGE, "learned"), (enumerable_model, "language")):
        shutil.copytree(source, name, ignore=shutil.ignore_patterns("model.safetensors"))
    Path("panel.yaml").write_text(json.dumps({"panel": ["learned", {"judge": "llm:language", "cache": False}]}))
    assert main(build_command(enumerable_model, "panel.yaml", "--dry_run", "--comparisons_per_prompt=5")) == 0
    assert [requests for requests, _, _ in read_costs(capsys.readouterr().out)] == [4 * 4, 4 * 5, 2 * 2, 2 * 2]


@pytest.mark.parametrize(
    ("judge", "flags", "message"),
    [
        ("./missing", [], "cannot load the preference model"),
        ("code.py:symmetric", [], "not antisymmetric"),
        ("code.py:needs_gold", [], "reads the column 'gold'"),
        ("template.yaml", [], "lacks the required field {response_a}"),
        ("{server}", [], "status 404"),
        (str(STORED_JUDGE), ["--eval_preference_model=code.py:symmetric"], "not antisymmetric"),
        (str(STORED_JUDGE), ["--reward_funcs=code.py:failing_reward"], "ZeroDivisionError"),
    ],
)
def test_invalid_judge_fails_after_the_rest_of_the_report(enumerable_model, server, capsys, judge, flags, message):
    Path("code.py").write_text(
        "symmetric = lambda prompt, completions: [[0, 1], [1, 0]]\n"
        "needs_gold = lambda prompt, completions, gold: [[0, 0], [0, 0]]\n"
        "failing_reward = lambda completions, **kwargs: 1 / 0\n"
    )
    Path("template.yaml").write_text(json.dumps({"judge": f"llm:{enumerable_model}", "template": "{prompt}"}))
    server.intercept_request = lambda request: (404, {"error": "no such model"})
    assert main(build_command(enumerable_model, judge.format(server=server.url), "--dry_run", *flags)) == 2
    output = capsys.readouterr()
    assert "Estimated memory" in output.out
    assert message in output.err
