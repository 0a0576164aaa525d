"""A job from before the input fixes, whose record has no `input_version`, resumes with its original inputs."""

import json
from pathlib import Path

import pytest

from mchf_llm import DataSet, MCHFTrainer, PreferenceConfig, PreferenceTrainer, quickstart
from mchf_llm.cli.main import main
from mchf_llm.data.reading import read_comparisons, read_prompts
from mchf_llm.preference.names import digest_judge
from mchf_llm.runs.pool import read_column
from mchf_llm.utils.input_version import use_input_version
from tests.api.test_inputs import END_OF_TURN_ID, build_config, save_chat_model
from tests.commands import build_train_command
from tests.judges import transitive


def remove_input_version(path):
    record = json.loads(Path(path).read_text())
    assert record.pop("input_version") == 1
    Path(path).write_text(json.dumps(record))


def test_version_1_reads_datasets_as_earlier_releases_did():
    Path("pairs.csv").write_text('prompt,chosen,rejected,score_chosen,score_rejected\np,"    a",b,1,1\nq,a,b,2,1')
    source = DataSet("pairs.csv", "train[:1]")
    assert read_comparisons(source) == [("p", "    a", "b", 0.5)]
    with use_input_version(1):
        assert read_comparisons(source) == [("p", "a", "b", 1), ("q", "a", "b", 1)]
        assert read_prompts(["pairs.csv"]) == ["pairs.csv"]


def test_run_keeps_its_stop_tokens_texts_and_evaluation_prompts(tmp_path, caplog):
    def build_trainer(step_count):
        args = build_config(num_markov_steps=step_count)
        return MCHFTrainer(tmp_path, transitive, args, ["a", "b"], ["b", "c"])

    save_chat_model(tmp_path)
    with use_input_version(1):
        build_trainer(1).train()
    remove_input_version("run/run.json")
    build_trainer(2).train()
    assert "has input_version=1" in caplog.text
    groups = read_column(Path("run/step-2"), "completion_ids")
    assert any(END_OF_TURN_ID in ids[:-1] for group in groups for ids in group)
    assert not any("<" in text for group in read_column(Path("run/step-2"), "completions") for text in group)
    assert len(build_trainer(3).evaluator.prompts) == 2


def test_preference_model_with_overlapping_datasets_resumes(enumerable_model):
    pairs = [{"prompt": prompt, "chosen": "b", "rejected": "c"} for prompt in "abc"]
    arguments = (enumerable_model, PreferenceConfig("judge", disable_tqdm=True), pairs, pairs)
    with use_input_version(1):
        metrics = PreferenceTrainer(*arguments).train()
    remove_input_version("judge/training.json")
    assert PreferenceTrainer(*arguments).train() == metrics


@pytest.mark.parametrize(("version", "prompt_count"), [(1, 2), (2, 1)])
def test_comparison_adds_runs_with_its_own_version(enumerable_model, version, prompt_count):
    Path("held-out.json").write_text('["a", "cc"]')
    flags = ["--eval_dataset_name=held-out.json", "--methods=mchf", "--learning_rates=2e-3", "--num_markov_steps=1"]
    command = ["compare", *build_train_command(enumerable_model, *flags, prompts=["a", "b", "c", "ab"])[1:]]
    with use_input_version(version):
        assert main([*command, "--seeds", "1"]) == 0
    if version == 1:
        remove_input_version("run/plan.json")
    assert main([*command, "--seeds", "1", "2"]) == 0
    assert json.loads(Path("run/comparison.json").read_text())["prompts"] == prompt_count
    assert [json.loads(path.read_text())["input_version"] for path in Path("run").glob("*/*/run.json")] == [version] * 2


def test_reworded_raters_match_the_digest_that_earlier_releases_stored():
    """If this fails after a change that does not affect the raters' scores, update `LEGACY_SOURCES`."""
    Path("raters.py").write_bytes((quickstart.DIRECTORY / "raters.py").read_bytes())
    assert digest_judge("raters.py:MAJORITY", None) == "e9be4cf4fd050356"
    Path("raters.py").write_text(Path("raters.py").read_text().replace("STEM_LENGTH = 4", "STEM_LENGTH = 5"))
    assert digest_judge("raters.py:MAJORITY", None) != "e9be4cf4fd050356"
