"""Warnings that a judge or a run is not better than a trivial baseline."""

import json
import shutil
from pathlib import Path

import pytest

from mchf_llm import MCHFConfig
from mchf_llm.cli.main import main
from mchf_llm.report.result_warnings import build_evaluation_warnings, build_win_rate_warnings
from mchf_llm.report.step_warnings import build_step_warnings
from tests.commands import build_preference_command, build_train_command
from tests.exact import TEXTS
from tests.preference.tasks import build_game_pairs
from tests.report.test_html import Page

LENGTH_WARNING = 'The judge is worse than "longer wins"'


def test_weak_judge_truncation_and_inconclusive_win_rate_reach_the_terminal_and_the_report(
    enumerable_model, capsys, monkeypatch
):
    monkeypatch.setattr("mchf_llm.report.html.PLOTTED_METRICS", {})
    command = build_preference_command("--max_steps=1", "--learning_rate=1e-9", "--validation_fraction=0.5")
    pairs = [
        row | {"p_a": float(len(row["response_a"]) > len(row["response_b"]))} for row in build_game_pairs(range(31))
    ]
    Path("pairs.json").write_text(json.dumps(pairs))
    assert main(command) == 0
    assert LENGTH_WARNING in capsys.readouterr().err
    assert main(["evaluate", "--preference_model=judge", "--dataset_name=pairs.json"]) == 0
    assert LENGTH_WARNING in capsys.readouterr().out

    flags = ["--preference_model=judge", "--max_completion_length=1", "--num_markov_steps=1", "--num_eval_prompts=1"]
    assert main(build_train_command(enumerable_model, *flags, "--num_eval_generations=32", prompts=TEXTS[1:4])) == 0
    terminal_output = capsys.readouterr().err
    shutil.rmtree("judge")
    assert main(["report", "run"]) == 0
    for expected in (LENGTH_WARNING, "are truncated", "Raise max_completion_length=1", "includes 0.5"):
        assert expected in terminal_output
        assert expected in Page(Path("run/report.html")).text


@pytest.mark.parametrize(
    ("low", "high", "expected"), [(0.51, 0.6, []), (0.49, 0.6, ["includes 0.5"]), (0.3, 0.49, ["is below 0.5"])]
)
def test_win_rate_warning_depends_on_the_interval(low, high, expected):
    row = {"step": 1, "name": "run", "cut_off": 0, "win_rate": 0.5, "win_rate_low": low, "win_rate_high": high}
    warnings = build_win_rate_warnings(row)
    assert [text for text in ("includes 0.5", "is below 0.5") if text in "".join(warnings)] == expected
    assert len(build_evaluation_warnings([row, row])) == (low < 0.5 < high)


@pytest.mark.parametrize(("reference_fraction", "suggests_penalty"), [(0.1, True), (0.8, False)])
def test_truncation_warning_suggests_a_penalty_if_training_caused_it(reference_fraction, suggests_penalty):
    row, config = {"step": 1, "reference_cut_off": reference_fraction}, MCHFConfig("run").to_record()
    assert build_step_warnings(row | {"cut_off": 0.5}, config) == []
    [warning] = build_step_warnings(row | {"cut_off": 0.8}, config)
    assert ("missing_eos_penalty" in warning) is suggests_penalty
