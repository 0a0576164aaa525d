"""`mchf compare` on the enumerable model."""

import json
import shutil

import pytest
import yaml

from mchf_llm.cli.main import main
from tests import judges
from tests.exact import TEXTS, format_judge_name
from tests.judges import bradley_terry

METHODS = ["mchf", "dpo", "rloo"]


@pytest.fixture(scope="module")
def comparison(enumerable_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("comparison")
    (directory / "prompts.json").write_text(json.dumps(TEXTS[1:]))
    recipe = {
        "model_name_or_path": str(enumerable_model),
        "preference_model": f"{shutil.copy(judges.__file__, directory)}:bradley_terry",
        "dataset_name": str(directory / "prompts.json"),
        "output_dir": str(directory / "out"),
        "methods": METHODS,
        "seeds": [1, 2],
        "learning_rates": [1e-7, 2e-3],
        "num_eval_prompts": 12,
        "num_validation_prompts": 10,
        "target_win_rate": 0.52,
        "num_markov_steps": 2,
        "prompts_per_step": 18,
        "max_completion_length": 3,
        "method_settings": {"rloo": {"learning_rate": "1e-3"}, "mchf": {"loss": "regression"}},
    }
    (directory / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert main(["compare", "--config", str(directory / "recipe.yaml")]) == 0
    return directory


def rerun_comparison(comparison, directory, *flags):
    return main(["compare", "--config", str(comparison / "recipe.yaml"), f"--output_dir={directory}", *flags])


def read_rows(directory):
    return {row["name"]: row for row in json.loads((directory / "comparison.json").read_text())["policies"]}


def read_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("*/*/**/*") if path.is_file()}


def assert_results_match_runs(directory):
    rows = read_rows(directory)
    assert list(rows) == ["starting model", *METHODS, "best-of-4"]
    assert [rows[name]["completions"] for name in METHODS] == [2 * 16 * 8] * 3
    assert [rows[name]["opponents"] for name in METHODS] == [16 * 8, 0, 16 * 8]
    assert [rows[name]["learning_rate"] for name in METHODS] == [2e-3, 2e-3, 1e-3]
    for name in METHODS:
        row, runs = rows[name], sorted(directory.glob(f"runs/{name}-*"))
        steps = [json.loads(line) for run in runs for line in (run / "metrics.jsonl").read_text().splitlines()]
        assert row["win_rate_by_seed"] == pytest.approx([steps[1]["win_rate"], steps[3]["win_rate"]])
        assert row["seconds"] == pytest.approx(sum(step["seconds"] for step in steps) / 2)
        assert row["judge_calls"] > 0
        assert row["trained_prompts"] == 0
        assert row["target"] == next(point for point in row["curve"] if point["win_rate"] >= 0.52)
    assert (
        json.loads((directory / "runs/mchf-beta-0.5-rate-0.002-seed-1/run.json").read_text())["settings"]["loss"]
        == "regression"
    )
    assert f"| mchf | {rows['mchf']['win_rate']:.3f} (" in (directory / "table.md").read_text()
    for name in ("win_rate_by_kl", "win_rate_by_time", "head_to_head"):
        assert (directory / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert (directory / "report.html").read_text().count("<img") == 3


def assert_test_and_validation_prompts_are_disjoint(directory):
    def read_eval_prompts(run):
        return set(json.loads((run / "reference-answers.json").read_text())["prompts"])

    test, validation = (
        read_eval_prompts(directory / "runs/dpo-beta-0.5-rate-0.002-seed-2"),
        read_eval_prompts(directory / "tuning/dpo-beta-0.5-rate-0.002"),
    )
    assert (len(test), len(validation), test & validation) == (12, 10, set())


def test_comparison_uses_equal_budgets_and_resumes(comparison, enumerable_model, tmp_path, capsys, monkeypatch):
    """One test, so that only one xdist worker runs the comparison."""
    assert_results_match_runs(comparison / "out")
    assert_test_and_validation_prompts_are_disjoint(comparison / "out")

    # The plots are checked above, and the reruns would only repeat them.
    monkeypatch.setattr("mchf_llm.report.plots.plot_results", lambda result: {})
    directory = shutil.copytree(comparison / "out", tmp_path / "out")
    interrupted = directory / "runs/dpo-beta-0.5-rate-0.002-seed-2"
    (interrupted / "metrics.jsonl").write_text((interrupted / "metrics.jsonl").read_text().splitlines()[0] + "\n")
    mtimes = {path: mtime for path, mtime in read_mtimes(directory).items() if interrupted not in path.parents}
    assert rerun_comparison(comparison, directory) == 0
    assert mtimes.items() <= read_mtimes(directory).items()
    assert (directory / "runs/dpo-beta-0.5-rate-0.002-seed-2.interrupted-1/step-2").is_dir()
    assert read_rows(directory)["dpo"]["win_rate"] == read_rows(comparison / "out")["dpo"]["win_rate"]

    mtimes = read_mtimes(directory)
    assert rerun_comparison(comparison, directory, "--temperature=0.5") == 2
    assert "temperature is 1.0, not 0.5" in capsys.readouterr().err
    assert read_mtimes(directory) == mtimes

    assert rerun_comparison(comparison, directory, "--methods", "rloo", "--seeds", "1", "--betas", "0.5", "2") == 0
    assert list(read_rows(directory)) == ["starting model", "rloo, beta 0.5", "rloo, beta 2", "best-of-4"]
    assert mtimes.items() <= read_mtimes(directory).items()

    moved_model = shutil.copytree(enumerable_model, tmp_path / "moved")
    flags = [f"--model_name_or_path={moved_model}", f"--preference_model={comparison}/./judges.py:bradley_terry"]
    assert rerun_comparison(comparison, directory, *flags, "--methods", "rloo", "--seeds", "1", "--best_of", "1") == 0
    assert rerun_comparison(comparison, directory, "--template_date=2020-01-01") == 2
    assert "date of the chat template" in capsys.readouterr().err

    (comparison / "judges.py").write_text("bradley_terry = print")
    assert rerun_comparison(comparison, directory) == 2
    assert "version of the judges" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods", "mchf", "ppo"], "'ppo' is no method"),
        (["--seeds", "1", "1"], "seeds lists a value twice"),
        (["--betas", "0"], "betas is [0.0]"),
        (["--proposal=reference"], "proposal is not supported"),
        (["--method_settings={dpo: {num_generations: 64}}"], "num_generations must be the same"),
        (["--method_settings={rloo: {num_train_epochs: 0.5}}"], "num_train_epochs is 0.5"),
        (["--method_settings=[1"], "method_settings"),
        (["--num_eval_prompts=0"], "too few prompts"),
    ],
)
def test_invalid_comparison_is_rejected_before_any_run(enumerable_model, tmp_path, capsys, flags, message):
    (tmp_path / "prompts.json").write_text(json.dumps(TEXTS[1:]))
    inputs = [f"--model_name_or_path={enumerable_model}", f"--preference_model={format_judge_name(bradley_terry)}"]
    inputs += [f"--dataset_name={tmp_path / 'prompts.json'}", f"--output_dir={tmp_path / 'out'}"]
    assert main(["compare", *inputs, *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
