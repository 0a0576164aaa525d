import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, logit, softmax

from mchf_llm import solve, solve_file
from mchf_llm.cli.main import main
from tests.chain.problems import solve_seminorm_program

# b beats a, c beats b, and a beats c.
RATES = np.array([[0.5, 0.4, 0.8], [0.6, 0.5, 0.3], [0.2, 0.7, 0.5]])
TABLES = {
    "unlabelled": "0.5,0.4,0.8\n0.6,0.5,0.3\n0.2,0.7,0.5\n",
    "both names": "\ufeffmodel,a,b,c\r\na, 0.5, 0.4, 0.8\r\nb,0.6,0.5,0.3\r\nc,0.2,0.7,0.5\r\n\r\n",
    "header only": "a,b,c\n0.5,0.4,0.8\n0.6,0.5,0.3\n0.2,0.7,0.5",
    "first column only": "a,0.5,0.4,0.8\nb,0.6,0.5,0.3\nc,0.2,0.7,0.5",
    "no corner": "a,b,c\na,0.5,0.4,0.8\nb,0.6,0.5,0.3\nc,0.2,0.7,0.5",
    "other column order": ",c,a,b\na,0.8,0.5,0.4\nb,0.3,0.6,0.5\nc,0.5,0.2,0.7",
    "pandas": ",0,1,2\n0,0.5,0.4,0.8\n1,0.6,0.5,0.3\n2,0.2,0.7,0.5",
    "pandas, no index": "0,1,2\n0.5,0.4,0.8\n0.6,0.5,0.3\n0.2,0.7,0.5",
    "blank diagonal": ",0.4,0.8\n0.6,,0.3\n0.2,0.7,",
    "percent signs": ",a,b,c\na,-,40%,80%\nb,60%,-,30%\nc,20%,70%,-",
    "percentages": "0,40,80\n60,0,30\n20,70,0",
    "semicolons and decimal commas": "sep=;\n0,5;0,4;0,8\n0,6;0,5;0,3\n0,2;0,7;0,5",
    "semicolons without a sep line": "0,5;0,4;0,8\n0,6;0,5;0,3\n0,2;0,7;0,5",
    "trailing delimiter": "0.5,0.4,0.8,\n0.6,0.5,0.3,\n0.2,0.7,0.5,",
    "trailing delimiter with names": ",a,b,c,\na,,0.4,0.8,\nb,0.6,,0.3,\nc,0.2,0.7,,",
    "title rows": "Win rates,,,\nMarch, 2027,,\n,a,b,c\na,,0.4,0.8\nb,0.6,,0.3\nc,0.2,0.7,",
    "metadata rows": "Votes,120\nExported,5,March\n,a,b,c\na,,0.4,0.8\nb,0.6,,0.3\nc,0.2,0.7,",
    "title without a header": "Preference\n0.5,0.4,0.8\n0.6,0.5,0.3\n0.2,0.7,0.5",
    "percentages with ties": "0,35,70\n55,0,20\n10,60,0",
    "ties excluded": "0,0.3,0.7\n0.5,0,0.2\n0.1,0.6,0",
}


@pytest.fixture
def solve_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_solve(content, *flags, name="input.csv", status=0):
        Path(name).write_text(content, encoding="utf-8", newline="")
        assert main(["solve", name, *flags]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in flags else output.out

    return run_solve


@pytest.mark.parametrize("table", TABLES)
def test_win_rate_matrix_formats_give_the_same_result(solve_cli, table):
    result = solve_cli(TABLES[table], "--json")
    kernel = np.exp(logit(RATES.T))
    kernel /= kernel.sum(1, keepdims=True)
    assert result["mchf"] == pytest.approx(np.linalg.matrix_power(kernel, 200)[0].tolist())
    assert result["cycle"] == [0, 1, 2]
    assert result["seminorm"] == pytest.approx(logit([0.6, 0.7, 0.8]).mean())
    assert result["names"] == list("abc" if "a," in TABLES[table] else "012")


def test_utility_and_triangular_matrices_work_with_the_linear_link(solve_cli):
    expected = solve(logit(RATES.T), beta=0.5, link="linear").nlhf.tolist()
    utilities = "\n".join(",".join(map(str, row)) for row in logit(RATES.T))
    triangles = [",0.4,0.8\n,,0.3\n-,-,-", "a,,,\nb,0.6,,\nc,0.2,0.7,"]
    for content, flags in [(utilities, []), *((triangle, ["--input=win_rates"]) for triangle in triangles)]:
        assert solve_cli(content, *flags, "--json", "--beta=0.5", "--link=linear")["nlhf"] == pytest.approx(expected)
    assert solve_cli("0.5,1\n0,0.5", "--link=linear", "--json")["rlhf"][0] == pytest.approx(expit(0.5))


def test_input_utility_accepts_a_matrix_that_is_not_antisymmetric(solve_cli, caplog):
    utility = np.array([[0.5, 2, 0], [0, 1, 3], [1, -1, 0]])
    result = solve_cli("0.5,2,0\n0,1,3\n1,-1,0", "--input=utility", "--beta=2", "--steps=1", "--json")
    kernel = softmax(utility / 2, axis=1)
    assert result["mchf"] == pytest.approx(np.linalg.matrix_power(kernel, 200)[0].tolist())
    assert result["iterates"]["mchf"][1] == pytest.approx(kernel.mean(0).tolist())
    assert result["rlhf"] == pytest.approx(softmax(utility.mean(0) / 2).tolist())
    assert result["seminorm"] == pytest.approx(solve_seminorm_program(utility / 2))
    assert result["nlhf"] is None
    assert result.keys() == solve_cli("0,1\n-1,0", "--steps=1", "--json").keys()
    assert caplog.text.count("is not antisymmetric") == 1


def test_leaderboard_of_a_general_utility_omits_nlhf(solve_cli):
    text = solve_cli("0.5,2,0\n0,1,3\n1,-1,0", "--input=utility", "--steps=1")
    assert text.splitlines()[2].split()[:4] == ["item", "MCHF", "RLHF", "reference"]
    assert "Seminorm 1.1667" in text
    assert text.count("NLHF") == 1


def test_zero_is_a_win_rate_when_other_pairs_have_ties(solve_cli):
    with_ties, without_ties = "0,0.3,0.6\n0.5,0,0.2\n0,0.6,0", "0,0.4,0.8\n0.6,0,0.3\n0.2,0.7,0"
    assert solve_cli(with_ties, "--json")["mchf"] == pytest.approx(solve_cli(without_ties, "--json")["mchf"])


@pytest.mark.parametrize("content", [None, "2\n1\n1\n", "name,weight\nc,1\nb,1\na,2\n", "a,b,c\n0.5,0.25,0.25"])
def test_reference_formats_give_the_same_distribution(solve_cli, content):
    Path("reference.csv").write_text(content or "")
    result = solve_cli(TABLES["both names"], "--json", "--reference", "reference.csv" if content else "2,1,1")
    assert result["reference"] == [0.5, 0.25, 0.25]
    assert result["mchf"] == pytest.approx(solve(logit(RATES.T), [2, 1, 1]).mchf.tolist())


def test_leaderboard_is_sorted_and_json_is_strict(solve_cli):
    text = solve_cli(TABLES["both names"], "--steps=2", "--reference=1,100,10")
    assert [line.split()[0] for line in text.splitlines()[2:6]] == ["item", "b", "c", "a"]
    assert "a -> b (+0.405) -> c (+0.847) -> a (+1.386)" in text
    assert "MCHF to its limit" in text
    result = solve_cli("0,1,-1,-9\n-1,0,1,-9\n1,-1,0,-9\n9,9,9,0", "--beta=0.001", "--reference=1,2,3,4", "--json")
    assert result["steps_needed"] is None
    assert result["hitting_times"][3] is None
    json.dumps(result, allow_nan=False)


@pytest.mark.parametrize(
    ("content", "flag", "cause"),
    [
        ("", "", "has no rows"),
        ("0,3\n-3,0\n2,2", "", "line 1: 2 numbers, but the matrix has 3 rows"),
        ("0,1,2\n-1,0,x\n-2,1,0", "", "line 2: 'x' is not a number"),
        ("0,1\n-2,0", "", "items 0 and 1 are 1 and -2; as log-odds they sum to 0; pass --input utility"),
        ("0,inf\n-inf,0", "", "finite"),
        ("0.5,0.9\n0.9,0.5", "", "sum to at most 1"),
        ("0,7\n12,0", "", "counts of wins are not rates"),
        ("0,30,70\n50,0,20\n10,60,0", "", "the rest are ties, pass --input win_rates"),
        ("0,1\n-1,0", "--input=utility --dataset_split=test", "apply only to votes"),
        ("0.5,1\n0,0.5", "", "--link linear"),
        ("0,0.3\n,0", "", "type is ambiguous"),
        ("0,0.62,0.35\n0,0,0.71\n0,0,0", "--link=linear", "are 0.62 and 0; the 0 may be a missing value"),
        ("50,0,0\n38,50,0\n65,29,50", "--input=win_rates", "are 0 and 38; the 0 may be a missing value"),
        ("0,0.6,0.3\n0.4,0,0.7\n0,0.3,0", "--link=linear", "are 0.3 and 0; the 0 may be a missing value"),
        ("model_a,model_b,winner\nAlpha,beta,a\nalpha,beta,b", "", "'Alpha' and 'alpha' differ only in case"),
        ("model_a,model_b,winner\ngpt 4,x,a\ngpt  4,x,b", "", "differ only in case or spacing"),
        ("Alpha,0,1\nalpha,-1,0", "", "'Alpha' and 'alpha' differ only in case"),
        ("1,2\n,0", "--input=utility", "not antisymmetric needs a number in every cell"),
        ("0,\n,0", "--input=utility", "blank and blank"),
        (",a,b\na,0,1\nc,-1,0", "", "do not match"),
        ("a,0,1\na,-1,0", "", "two items named 'a'"),
        ("0,1\n-1,0", "--beta=0", "beta is 0.0"),
        ("0,1\n-1,0", "--tolerance=2", "tolerance is 2.0"),
        ("0,1\n-1,0", "--reference=1,2,3", "there are 2 items"),
        ("0,1\n-1,0", "--reference=1,0", "above 0"),
        ("0,1\n-1,0", "--link=probit", "invalid choice"),
        ("model_a,model_b,winner\na,b,c", "", "line 2: 'winner' is 'c'"),
        ("model_a,model_b,winner\na,b,a\nc,d,tie", "", "no path of votes connects a with c"),
    ],
)
def test_invalid_input_gives_a_one_line_error(solve_cli, content, flag, cause):
    [line] = solve_cli(content, *flag.split(), status=2).splitlines()
    assert line.startswith("mchf solve: error: ")
    assert cause in line


def test_report_counts_ties_unanimous_pairs_and_uncompared_pairs(solve_cli):
    votes = ["B,A,model_a"] * 3 + ["B,C,B", "C,B,C", "B,C,tie (bothbad)", "C,C,tie"]
    content = "\n".join(["model_a,model_b,winner", *votes])
    result = solve_cli(content, "--json")
    report = result["votes"]
    assert (report["count"], report["ties"], report["self_votes"]) == (6, 1, 1)
    assert report["never_compared"] == [[0, 2]]
    assert report["unanimous"] == [[1, 0]]
    assert 0 < result["mchf"][0] < result["mchf"][2]
    assert result["cyclic_triples"] == 0
    assert not report["exceeds_noise"]
    text = solve_cli(content)
    assert "never compared: 1 (A and C)" in text
    assert "Unanimous pairs: 1 (B over A)" in text


def test_dataset_options_apply_to_votes(solve_cli):
    flags = ["--dataset_columns", "model_a=home", "model_b=away", "winner=result", "--dataset_winners", "a=H", "b=A"]
    result = solve_cli("home,away,result\nx,y,A\nx,y,A\nx,y,H\nx,z,H", *flags, "--dataset_split=train[:3]", "--json")
    assert result == solve_cli("model_a,model_b,winner\nx,y,b\nx,y,b\nx,y,a", "--json")


def test_declared_percentages_may_be_mostly_ties(solve_cli):
    expected = solve_cli("0,0.475\n0.525,0", "--json")["mchf"]
    assert solve_cli("0,7\n12,0", "--input=win_rates", "--json")["mchf"] == pytest.approx(expected)


def save_votes(path, log_odds, seed, repeats=1):
    """Write votes on every pair for 60 questions. A third are ties, and each vote occurs `repeats` times."""
    generator, rows = np.random.default_rng(seed), []
    for question, (a, b) in itertools.product(range(60), itertools.combinations(range(len(log_odds)), 2)):
        probability = expit(log_odds[a, b])
        winner = generator.choice(["model_b", "model_a", "tie"], p=[probability - 1 / 6, 5 / 6 - probability, 1 / 3])
        row = {"model_a": a, "model_b": b, "winner": winner} | ({"question_id": question} if repeats > 1 else {})
        rows += [row] * repeats
    path.write_text(json.dumps(rows))
    return path


REWARDS = np.array([0, 0.3, 0.6, 1.0])


@pytest.mark.parametrize("repeats", [1, 4])
def test_intervals_and_p_values_are_calibrated_under_bradley_terry(tmp_path, repeats):
    log_odds = REWARDS - REWARDS[:, None]
    expected, covered, p_values = solve(log_odds).mchf.tolist(), [], []
    for seed in range(80):
        report = solve_file(save_votes(tmp_path / "v.json", log_odds, seed, repeats), resamples=200)["votes"]
        covered += [
            low <= value <= high for value, (low, high) in zip(expected, report["intervals"]["mchf"], strict=True)
        ]
        p_values.append(report["p_value"])
    print(f"coverage {np.mean(covered):.3f}, false positives {np.mean(np.less(p_values, 0.05)):.3f}")
    assert 0.9 <= np.mean(covered) <= 0.99
    assert np.mean(np.less(p_values, 0.05)) <= 0.1
    assert 0.4 < np.mean(p_values) < 0.6


def test_preference_cycle_is_significant(tmp_path):
    result = solve_file(save_votes(tmp_path / "votes.json", logit(RATES.T), seed=0))
    assert result["votes"]["exceeds_noise"]
    assert result["cycle"] == [0, 1, 2]
    assert result["seminorm"] > result["votes"]["noise_seminorm"][1]
