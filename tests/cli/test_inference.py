import json

import pytest
import torch

from mchf_llm import DiagnoseConfig, InputError, PairwiseJudge, SampleConfig, diagnose, sample
from mchf_llm.cli.main import main
from mchf_llm.report.console.text import format_paragraph
from tests.exact import (
    PROMPTS,
    compute_exact_targets,
    compute_total_variation,
    format_judge_name,
    save_prompts,
    train_on_copies,
)
from tests.judges import divisive, strongly_cyclic, transitive


@pytest.fixture
def cli(enumerable_model, capsys):
    def run_command(command, judge, *flags, status=0):
        inputs = [f"--model_name_or_path={enumerable_model}", f"--preference_model={format_judge_name(judge)}"]
        assert main([command, *inputs, "--max_completion_length=3", *flags]) == status
        output = capsys.readouterr()
        return output.err.splitlines()[-1] if status else output.out

    return run_command


def test_diagnose_matches_the_exact_metrics(enumerable_model):
    result = diagnose(enumerable_model, divisive, ["cab"], DiagnoseConfig(num_generations=400, max_completion_length=3))
    expected = compute_exact_targets(enumerable_model, divisive, "cab")
    for pair, quantiles in result["distances"].items():
        assert quantiles["median"] == pytest.approx(
            compute_total_variation(*(expected[name] for name in pair.split("_"))), abs=0.07
        )
    [forecast] = [row for row in result["betas"] if row["beta"] == 0.5]
    assert forecast["kl"] == pytest.approx(
        float(expected["mchf"] @ (expected["mchf"] / expected["ref"]).log()), abs=0.1
    )
    assert forecast["pools"][0]["pool_bias"] > forecast["pools"][-1]["pool_bias"] > 0
    [cycle] = result["cycles"]
    utility, indices = divisive("cab", cycle["answers"]), list(range(len(cycle["answers"])))
    assert utility[indices, indices[1:] + indices[:1]].tolist() == pytest.approx(cycle["utilities"])
    assert sum(cycle["utilities"]) / len(indices) == pytest.approx(result["seminorm"]["max"])


def test_diagnose_distinguishes_a_cycle_from_a_reward(cli, tmp_path):
    prompts = f"--dataset_name={save_prompts(tmp_path / 'prompts.jsonl', 3)}"
    cyclic, acyclic = cli("diagnose", strongly_cyclic, prompts), cli("diagnose", transitive, prompts)
    assert cyclic.startswith("2 prompts")
    assert cyclic.count("A cycle of mean 1.000") == 2
    assert "Conclusion: a reward is not enough here" in cyclic
    assert "Conclusion: a reward is enough here" in acyclic
    assert "A cycle" not in acyclic
    high_beta = cli("diagnose", transitive, prompts, "--beta=100")
    assert "barely" in high_beta
    assert "barely" not in acyclic
    json.loads(cli("diagnose", transitive, prompts, "--json"), parse_constant=pytest.fail)


def test_diagnose_detects_length_bias(enumerable_model):
    def prefer_longer(prompt, responses):
        lengths = torch.tensor([min(len(response), 2) for response in responses])
        return lengths - lengths[:, None]

    args = DiagnoseConfig(max_completion_length=3)
    length = diagnose(enumerable_model, prefer_longer, PROMPTS, args)["length"]
    assert length["correlation"] == pytest.approx(1)
    assert length["longer_wins"] == 1
    assert length["mchf"] > length["reference"]
    indifferent = diagnose(enumerable_model, lambda _, texts: torch.zeros(len(texts), len(texts)), PROMPTS, args)
    assert indifferent["length"]["correlation"] is None
    assert indifferent["reward_is_enough"]


def test_sample_prints_the_trajectory_and_is_deterministic_for_a_seed(cli):
    text = cli("sample", strongly_cyclic, "--prompt=cab", "--start=my own words", "--num_markov_steps=2")
    assert "start:   my own words" in text
    assert text.count("over the previous completion") == 2
    assert "With 32 candidates" in text
    runs = [cli("sample", strongly_cyclic, "--prompt=cab", f"--seed={seed}") for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


def test_prompt_flag_is_never_read_as_a_path(cli):
    assert json.loads(cli("sample", transitive, "--prompt=a.json", "--json"))["prompt"] == "a.json"


class DecliningJudge(PairwiseJudge):
    """Declines the prompt "cab", as a content filter would."""

    def read(self, questions):
        yield {index: None if question.prompt == "cab" else 0.0 for index, question in enumerate(questions)}


def test_declined_prompts_are_excluded_from_diagnosis_and_chains(enumerable_model):
    diagnose_args, sample_args = DiagnoseConfig(max_completion_length=3), SampleConfig(max_completion_length=3)
    assert diagnose(enumerable_model, DecliningJudge(), ["cab", "ab"], diagnose_args)["prompts"] == 1
    assert [chain.prompt for chain in sample(enumerable_model, DecliningJudge(), ["cab", "ab"], sample_args)] == ["ab"]
    for function, args in [(diagnose, diagnose_args), (sample, sample_args)]:
        with pytest.raises(InputError, match="declined every prompt"):
            function(enumerable_model, DecliningJudge(), ["cab"], args)


def test_sample_loads_a_trained_run(cli, enumerable_model, tmp_path):
    train_on_copies(enumerable_model, tmp_path, transitive, 32, num_markov_steps=1)

    def count_letter_b(*flags):
        lines = cli("sample", transitive, "--prompt=cab", "--num_chains=200", "--json", *flags).splitlines()[-200:]
        return sum(json.loads(line)["start"][1:].count("b") for line in lines)

    assert count_letter_b(f"--model_name_or_path={tmp_path / 'run'}") > 1.5 * count_letter_b()


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("sample", [], "give either --prompt or --dataset_name"),
        ("sample", ["--prompt="], "the prompt is empty"),
        ("sample", ["--prompt=a", "--num_chains=0"], "num_chains is 0"),
        ("sample", ["--prompt=a", "--learning_rate=1"], "unknown option"),
        ("diagnose", ["--prompt=a", "--num_generations=2"], "a cycle needs at least 3"),
        ("diagnose", ["--prompt=a", "--beta=-1"], "beta is -1.0"),
    ],
)
def test_invalid_input_names_its_cause(cli, command, flags, cause):
    assert cause in cli(command, transitive, *flags, status=2)


def test_control_characters_in_completions_are_escaped():
    assert format_paragraph("red\x1b[31m\nnext") == r"red\x1b[31m next"
