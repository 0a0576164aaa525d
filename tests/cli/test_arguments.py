"""Paths and YAML values in flags and recipes."""

import shutil
from pathlib import Path

import pytest

from mchf_llm import EvaluateConfig, TrainConfig
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.evaluate import EvaluateInputs
from mchf_llm.cli.main import main
from mchf_llm.cli.train import TrainInputs

REQUIRED_FLAGS = ["--model_name_or_path=model", "--dataset_name=prompts.json", "--output_dir=run"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_tilde_is_expanded_in_the_paths_of_a_recipe(home):
    (home / "recipe.yaml").write_text(
        "model_name_or_path: [~/a, b]\nstarting_model: ~/c\ndataset_name: ~/d.json\noutput_dir: ~/e\n"
    )
    flags = ["--config=~/recipe.yaml", "--preference_model=judge"]
    inputs, args = parse_arguments("evaluate", [EvaluateInputs, EvaluateConfig], flags)
    assert inputs.model_name_or_path == [f"{home}/a", "b"]
    assert (inputs.starting_model, inputs.dataset_name, args.output_dir) == (f"{home}/c", f"{home}/d.json", f"{home}/e")


@pytest.mark.usefixtures("home")
def test_tilde_is_not_expanded_in_other_options():
    _, args = parse_arguments("train", [TrainInputs, TrainConfig], [*REQUIRED_FLAGS, "--run_name=~/name"])
    assert args.run_name == "~/name"


def test_tilde_is_expanded_by_the_commands_without_a_recipe(home, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", home, dirs_exist_ok=True)
    monkeypatch.chdir(home)  # The stored adapter names its base model by a relative path.
    Path("game.csv").write_text("0,1\n-1,0\n")
    assert main(["data", "~/pairs.json", "--output=~/out.jsonl", "--model_name_or_path=~/model"]) == 0
    assert main(["report", "~/run"]) == 0
    assert main(["export", "~/run/step-2", "--output_dir=~/merged"]) == 0
    assert main(["solve", "~/game.csv"]) == 0
    assert Path("out.jsonl").exists()
    assert Path("merged/config.json").exists()
    assert not Path("~").exists()


@pytest.mark.parametrize(
    "line", ["run_name: {a: [1]}", "run_name: [a, b]", "report_to: [[wandb]]", "dataset_columns: {prompt: [a]}"]
)
def test_recipe_value_of_the_wrong_structure_is_rejected(capsys, line):
    Path("recipe.yaml").write_text(line)
    assert main(["train", "--config=recipe.yaml", *REQUIRED_FLAGS]) == 2
    assert f"recipe.yaml: {line.partition(':')[0]} must be" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["2027-02-30", "007", "1.10", "no", "12:30", "1e3"])
def test_text_option_of_a_recipe_is_read_as_written(text):
    Path("recipe.yaml").write_text(
        f"run_name: {text}\nlora_target_modules: [{text}]\ndataset_columns:\n  prompt: {text}"
    )
    inputs, args = parse_arguments("train", [TrainInputs, TrainConfig], ["--config=recipe.yaml", *REQUIRED_FLAGS])
    assert (args.run_name, args.lora_target_modules, inputs.dataset_columns) == (text, [text], [f"prompt={text}"])


def test_recipe_keeps_numbers_booleans_nulls_aliases_and_merges():
    Path("recipe.yaml").write_text("<<: {beta: 2}\nbeta: 3\nseed: &a 010\nrun_name: *a\nbf16: off\nrun_group: null")
    _, args = parse_arguments("train", [TrainInputs, TrainConfig], ["--config=recipe.yaml", *REQUIRED_FLAGS])
    assert (args.beta, args.seed, args.run_name, args.bf16, args.run_group) == (3, 10, "010", False, None)


ALIAS_EXPANSION = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(6))


@pytest.mark.parametrize("flag", ["--config", "--preference_model"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("beta: 1\nbeta: 2", "line 2: the key 'beta' is a duplicate of the one on line 1"),
        ("lr_scheduler_kwargs: {a: 1, a: 2}", "'a' is a duplicate"),
        (ALIAS_EXPANSION, "expands to over 100,000 elements"),
        ("lr_scheduler_kwargs: &a {a: *a}", "includes itself"),
        ("run_name: " + "[" * 2000 + "]" * 2000, "nested too deeply"),
        ("beta: !!bool maybe", "cannot parse a value"),
    ],
    ids=["duplicate key", "nested duplicate key", "alias expansion", "recursive alias", "deep nesting", "wrong tag"],
)
def test_malformed_yaml_gives_a_one_line_error(capsys, flag, content, cause):
    Path("file.yaml").write_text(content)
    Path("prompts.json").write_text('["a"]')
    assert main(["train", f"{flag}=file.yaml", *REQUIRED_FLAGS]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "file.yaml is not valid YAML" in line
    assert cause in line


def test_date_in_a_recipe_mapping_is_a_string():
    Path("recipe.yaml").write_text("lr_scheduler_kwargs: {day: 2027-02-03}")
    _, args = parse_arguments("train", [TrainInputs, TrainConfig], ["--config=recipe.yaml", *REQUIRED_FLAGS])
    assert args.lr_scheduler_kwargs == {"day": "2027-02-03"}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("{mchf: {loss: 2027-02-30}}", "invalid choice: '2027-02-30'"),
        ("{mchf: {loss: [a, b]}}", "must be a single value"),
        ("[" * 5000, "nested too deeply"),
        ("{mchf: {}, mchf: {}}", "'mchf' is a duplicate"),
    ],
    ids=["invalid date", "list", "deep nesting", "duplicate key"],
)
def test_invalid_method_settings_give_a_one_line_error(capsys, value, cause):
    assert main(["compare", *REQUIRED_FLAGS, "--preference_model=judge", f"--method_settings={value}"]) == 2
    assert cause in capsys.readouterr().err
