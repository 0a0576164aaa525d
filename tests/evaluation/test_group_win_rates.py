"""The win rate of each member of a panel, in `evaluate`, in training and in the reports."""

from pathlib import Path

import pytest

from mchf_llm import InputError, MachineConfig, MajorityJudge, Panel, load_preference_model
from mchf_llm.cli.main import main
from mchf_llm.evaluation.win_rates import REFERENCE_NAME, compute_evaluation_results
from mchf_llm.report.console.evaluation import format_evaluation
from mchf_llm.runs.completions import CompletionSet, EvaluationCompletion
from tests.commands import build_train_command, read_metrics
from tests.exact import format_judge_name
from tests.judges import bradley_terry, transitive

TEXTS = {REFERENCE_NAME: [["ab", "a"], ["abb", "c"], ["c", "cc"]], "new": [["abb", "ab"], ["a", "cbb"], ["ccc", "c"]]}


def evaluate_texts(judge):
    replicate = {
        name: CompletionSet(
            name, ["a", "b", "c"], [[EvaluationCompletion(t, [0], True, None) for t in g] for g in groups]
        )
        for name, groups in TEXTS.items()
    }
    return compute_evaluation_results(judge, [replicate], MachineConfig(disable_tqdm=True), {})


def test_group_win_rates_equal_those_of_each_member_alone():
    members = {"north": load_preference_model(transitive), "south": load_preference_model(bradley_terry)}
    result = evaluate_texts(Panel(list(members.values()), names=list(members)))
    actual, expected = result["policies"][1], {name: evaluate_texts(m)["policies"][1] for name, m in members.items()}
    for name, row in expected.items():
        for key in ("win_rate", "win_rate_low", "win_rate_high"):
            assert actual[f"{key}/{name}"] == pytest.approx(row[key])
    assert actual["worst_group_win_rate"] == pytest.approx(min(row["win_rate"] for row in expected.values()))
    assert "worst_group_win_rate" not in expected["north"]
    text = " ".join(format_evaluation({**result, "chosen_by_own_judge": False}).split())
    assert f"south {expected['south']['win_rate']:.3f} (" in text
    assert f"worst group {actual['worst_group_win_rate']:.3f}" in text


def test_raters_of_a_majority_count_as_hard_votes():
    def prefer_longer(prompt, completion):
        return len(completion) / 100

    row = evaluate_texts(MajorityJudge([prefer_longer, prefer_longer, lambda _, text: -len(text)]))["policies"][1]
    assert row["win_rate/prefer_longer 1"] == row["win_rate"] == pytest.approx(8 / 12)
    assert row["worst_group_win_rate"] == row["win_rate/judge 3"] == pytest.approx(4 / 12)


def test_panel_rejects_a_wrong_number_of_names():
    with pytest.raises(InputError, match="names has 2 elements, but the panel has 1"):
        Panel([load_preference_model(transitive)], names=["a", "b"])


def test_training_logs_and_reports_each_group(enumerable_model, capsys):
    members = f"['{format_judge_name(transitive)}', {{judge: '{format_judge_name(bradley_terry)}', name: <south>}}]"
    Path("panel.yaml").write_text(f"panel: {members}")
    assert main(build_train_command(enumerable_model, "--preference_model=panel.yaml", "--num_markov_steps=1")) == 0
    [row], output = read_metrics("run"), capsys.readouterr()
    worst_group = min(("transitive", "<south>"), key=lambda name: row[f"win_rate/{name}"])
    assert f"worst group {row[f'win_rate/{worst_group}']:.3f} ({worst_group})" in output.out + output.err
    assert f"<th>&lt;south&gt;</th><td>{row['win_rate/<south>']:.3f} (" in Path("run/report.html").read_text()
