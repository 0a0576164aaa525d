"""The HTML report and the model card say which prompts were trained on, and whether the judge changed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from mchf_llm import write_report
from mchf_llm.cli.main import main
from mchf_llm.integrations.model_card import render_adapter_card
from mchf_llm.report.provenance import describe_judges_by_step
from mchf_llm.runs.pool import read_column
from tests.commands import build_train_command, read_metrics
from tests.exact import format_judge_name
from tests.judges import bradley_terry


@pytest.fixture
def record():
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/run", "run")
    return json.loads(Path("run/run.json").read_text())


@pytest.mark.parametrize(
    ("changed_options", "eval_judge", "is_eval_judge_changed"),
    [
        ([], "preference", False),
        (["learning_rate"], "preference", False),
        (["preference_model"], "preference", True),
        (["preference_model"], "other", False),
        (["eval_preference_model"], "other", True),
    ],
)
def test_earlier_steps_are_not_credited_to_a_later_judge(record, changed_options, eval_judge, is_eval_judge_changed):
    record |= {"eval_preference_model": eval_judge, "changed_from": [{name: "earlier"} for name in changed_options]}
    Path("run/run.json").write_text(json.dumps(record))
    for text in (
        write_report("run").read_text(),
        render_adapter_card("a/b", record, read_metrics("run"), False, False),
    ):
        assert ("judged by" in text) != is_eval_judge_changed
        assert ("evaluation judge was changed" in text) == is_eval_judge_changed
        assert ("training judge was changed" in text) == ("preference_model" in changed_options)
        assert ("resumed with a different" in text) == bool(changed_options)


@pytest.mark.usefixtures("record")
def test_report_does_not_call_trained_prompts_held_out():
    assert "held-out prompts" in write_report("run").read_text()
    mark_one_eval_prompt_as_trained(Path("run"))
    text = write_report("run").read_text()
    assert "held-out prompts" not in text
    assert "1 of the 2 evaluation prompts" in text


def mark_one_eval_prompt_as_trained(run):
    """Reproduce a run whose evaluation dataset overlapped its training dataset."""
    path = run / "reference-answers.json"
    completions = json.loads(path.read_text())
    completions["prompts"][0] = read_column(run / "step-1", "prompt")[0]
    path.write_text(json.dumps(completions))


def test_report_and_card_name_the_judge_of_each_step(enumerable_model):
    assert main(build_train_command(enumerable_model, "--num_generations=2")) == 0
    flags = [f"--preference_model={format_judge_name(bradley_terry)}", "--allow_changes=preference_model"]
    assert main(build_train_command(enumerable_model, "--num_generations=2", "--num_markov_steps=3", *flags)) == 0
    card = render_adapter_card("a/b", json.loads(Path("run/run.json").read_text()), read_metrics("run"), False, False)
    for text in (Path("run/report.html").read_text(), card):
        assert len(re.findall(r"steps 1 to 2, \S*strongly_cyclic[^;]*; step 3, \S*bradley_terry", text)) == 2
    assert str(Path(__file__).parents[1]) not in card


def test_interrupted_step_is_credited_to_both_judges():
    replaced = {"option": "preference_model", "name": "old", "last_step": 2, "is_partial": True}
    record = {"preference_model": "new", "replaced_judges": [replaced], "changed_from": [{"preference_model": "0"}]}
    text = describe_judges_by_step(record, "preference_model", 3, lambda judge: judge["name"])
    assert text == " By step: steps 1 to 2, old; steps 2 to 3, new."
