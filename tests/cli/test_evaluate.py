"""`mchf evaluate` on runs, steps, adapters and full models."""

import json

import pytest

from mchf_llm import MCHFConfig, MCHFTrainer
from mchf_llm.cli.main import main
from mchf_llm.generation.sampler import Sampler
from tests.exact import TEXTS, format_judge_name, save_adapter
from tests.judges import bradley_terry, divisive
from tests.tiny import build_language_model, build_letter_tokenizer


@pytest.fixture(scope="module")
def run(enumerable_model, tmp_path_factory):
    args = MCHFConfig(
        str(tmp_path_factory.mktemp("evaluated") / "run"),
        num_markov_steps=2,
        prompts_per_step=4,
        max_completion_length=3,
        temperature=0.8,
        learning_rate=1e-2,
    )
    MCHFTrainer(enumerable_model, bradley_terry, args, TEXTS[1:9]).train()
    return args.output_dir


@pytest.fixture
def evaluate(tmp_path, capsys):
    (tmp_path / "prompts.json").write_text(json.dumps(TEXTS[1:21]))

    def run_command(*flags, judge=bradley_terry, status=0):
        inputs = [f"--preference_model={format_judge_name(judge)}", f"--dataset_name={tmp_path / 'prompts.json'}"]
        capsys.readouterr()
        assert main(["evaluate", *inputs, *map(str, flags)]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in flags else output.out

    return run_command


def test_run_supplies_its_sampling_config_and_reports_trained_prompts(run, evaluate):
    result = evaluate("--model_name_or_path", run, "--all_steps", "--json")
    assert (result["temperature"], result["max_completion_length"], result["prompts"]) == (0.8, 3, 20)
    rows = [(row["name"], row["trained_prompts"]) for row in result["policies"][1:]]
    assert rows == [(f"{run}/step-1", 4), (f"{run}/step-2", 8)]
    text = " ".join(evaluate("--model_name_or_path", run).split())
    assert "was trained on 8 of these prompts" in text
    assert f"{result['policies'][2]['win_rate']:.3f} (" in text


def test_selection_model_selects_the_best_of_n(run, evaluate):
    flags = ["--model_name_or_path", run, "--best_of=4", "--json"]
    same_judge, other = evaluate(*flags), evaluate(*flags, f"--selection_model={format_judge_name(divisive)}")
    assert same_judge["chosen_by_own_judge"]
    assert not other["chosen_by_own_judge"]
    assert other["policies"][2]["win_rate"] < same_judge["policies"][2]["win_rate"]


@pytest.mark.parametrize("has_output_dir", [True, False])
def test_completions_are_cached_across_judges(run, evaluate, tmp_path, monkeypatch, has_output_dir):
    flags = [
        "--model_name_or_path",
        run,
        "--best_of=2",
        "--json",
        *[f"--output_dir={tmp_path / 'out'}"] * has_output_dir,
    ]
    first = evaluate(*flags)
    monkeypatch.setattr(Sampler, "generate", lambda *args: pytest.fail("sampled again"))
    assert evaluate(*flags) == first
    other = evaluate(*flags, judge=divisive)["policies"][1]
    assert other["kl"] == first["policies"][1]["kl"]
    assert other["win_rate"] != first["policies"][1]["win_rate"]
    with pytest.raises(pytest.fail.Exception, match="sampled again"):
        evaluate(*flags, "--temperature=0.5")
    if has_output_dir:
        (tmp_path / "prompts.json").write_text('["a"]')
        assert "on other prompts" in evaluate(*flags, status=2)


def test_new_weights_at_the_same_path_invalidate_the_cache(enumerable_model, evaluate, tmp_path):
    flags = ["--model_name_or_path", tmp_path / "adapter", "--max_completion_length=3", "--json"]
    kls = []
    for seed in (0, 1):
        save_adapter(enumerable_model, tmp_path / "adapter", seed)
        kls.append(evaluate(*flags)["policies"][1]["kl"])
    assert kls[0] != kls[1]


def test_model_with_another_vocabulary_has_no_kl_and_is_exported(run, evaluate, tmp_path):
    build_language_model().save_pretrained(tmp_path / "other")
    build_letter_tokenizer().save_pretrained(tmp_path / "other")
    flags = ["--model_name_or_path", run, tmp_path / "other", "--alpaca_eval", f"--output_dir={tmp_path / 'out'}"]
    result = evaluate(*flags, "--json")
    assert [row["kl"] is None for row in result["policies"]] == [False, False, True]
    assert json.loads((tmp_path / "out/evaluation.json").read_text()) == result
    assert (tmp_path / "out/report.html").read_text().count("<img") == 2
    exported = json.loads(sorted((tmp_path / "out/alpaca_eval").iterdir())[2].read_text())
    first = {"instruction": "a", "output": result["examples"][0]["answers"][2]["text"], "generator": str(flags[2])}
    assert len(exported) == 20
    assert exported[0] == first


def test_invalid_input_is_rejected_before_sampling(run, evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr(Sampler, "generate", lambda *args: pytest.fail("sampled"))
    assert "cannot load the model" in evaluate("--model_name_or_path", run, tmp_path / "missing", status=2)
    assert "is not empty" in evaluate("--model_name_or_path", run, f"--output_dir={run}", status=2)
    assert "nothing to evaluate" in evaluate("--best_of=4", status=2)
    assert "needs an output_dir" in evaluate("--model_name_or_path", run, "--alpaca_eval", status=2)
