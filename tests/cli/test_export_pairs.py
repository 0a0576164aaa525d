"""`mchf export-pairs`: which pairs it selects, the files that it writes, and the preference model from their votes."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest

from mchf_llm import InputError, MCHFConfig, MCHFTrainer, PreferenceConfig, PreferenceTrainer, export_pairs
from mchf_llm.cli.main import main
from mchf_llm.data.reading import read_comparisons
from mchf_llm.data.records import as_messages
from mchf_llm.runs.pool import PoolRow
from mchf_llm.training.shards import write_pool
from mchf_llm.utils.atomic_io import read_json, write_json
from tests.commands import read_files
from tests.preference.tasks import FILLER, build_game_pairs, save_backbone

STORED_RUN = Path(__file__).parents[1] / "stored/format-1/run"
WORD_REWARDS = {"rock": -1, "paper": 1, "scissors": 2}


def build_row(prompt, completions, rewards=None, weights=None, **fields):
    count = len(completions)
    rewards, zeros = np.array(rewards or [0.0] * count), [0.0] * count
    return PoolRow(
        *(0, as_messages(prompt), [], [[1]] * count, completions, [True] * count, zeros, zeros, zeros, []),
        *(rewards - rewards[:, None], 0.0, zeros, weights or [1 / count] * count, zeros, 1.0),
        **fields,
    )


def save_run(*pools, beta=1.0, link="logit"):
    write_json(Path("run/run.json"), {"format_version": 1, "settings": {"beta": beta, "link": link}})
    for step, rows in enumerate(pools, start=1):
        write_pool(Path(f"run/step-{step}"), [rows])


def read_exported_pairs(directory):
    tasks = read_json(Path(directory, "label-studio-tasks.json"))
    return read_comparisons([task["data"] | {"winner": "tie"} for task in tasks])


def select_completions(count, output_dir="out", **options):
    pairs = read_exported_pairs(export_pairs("run", output_dir, count, **options))
    return sorted("|".join(sorted(pair[1:3])) for pair in pairs)


def fill_in_votes(path, choose_winner):
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"winner": choose_winner(row)} for row in rows)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (build_row("p", ["a", "b", "c"], rewards=[4.0, 0.0, 0.2]), "b|c"),
        (build_row("p", ["a", "b", "c"], weights=[0.1, 0.4, 0.5]), "b|c"),
        (build_row("p", ["It is 4.", "it is 4", "Five"], weights=[0.3, 0.5, 0.2]), "Five|it is 4"),
        (build_row("p", ["a", "b", "c", "c"], weights=[0.27, 0.33, 0.2, 0.2]), "b|c"),
        (build_row("p", ["a", "b", "c"], rewards=[3.0, 0.0, np.nan], weights=[0.3, 0.4, 0.3]), "b|c"),
        (build_row("p", ["<think>x</think>a", "<think>y</think>a", "b"]), "a|b"),
    ],
    ids=["uncertain", "probable", "dissimilar", "duplicates", "unjudged", "without reasoning"],
)
def test_most_informative_pair_is_selected(row, expected):
    save_run([build_row("confident", ["x", "y"], rewards=[0.0, 9.0]), row])
    assert select_completions(1) == [expected]


@pytest.mark.parametrize(("beta", "link", "expected"), [(1, "logit", "a|b"), (9, "logit", "c|d"), (1, "linear", "c|d")])
def test_uncertainty_accounts_for_beta_and_link(beta, link, expected):
    save_run(
        [build_row("p", ["a", "b"], rewards=[0.0, 0.45]), build_row("q", list("cde"), weights=[0.4, 0.4, 0.2])],
        beta=beta,
        link=link,
    )
    assert select_completions(1) == [expected]


def test_pairs_cover_the_prompts_with_their_latest_completions():
    first_pool = [
        build_row("p", list("abcd")),
        build_row("q", ["old", "older"]),
        build_row("r", ["x", "y"], skipped=True),
    ]
    save_run(first_pool, [build_row("q", list("efgh"), rewards=[0.0, 1.0, 9.0, 18.0])])
    assert select_completions(3) == ["a|b", "c|d", "e|f"]


def test_order_and_sides_are_random_but_the_selection_is_not():
    save_run([build_row(str(index), ["worse", "better"], [0.0, index / 50], [0.2, 0.8]) for index in range(100)])
    first, repeated, second = (
        read_exported_pairs(export_pairs("run", name, 80, seed=seed))
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert first == repeated != second
    ranks = [int(pair.prompt) for pair in first]
    assert sorted(ranks) == sorted(int(pair.prompt) for pair in second) == list(range(80))
    assert abs(np.corrcoef(ranks, range(80))[0, 1]) < 0.3
    assert 28 < sum(pair.response_a == "better" for pair in first) < 52


def test_stored_run_is_exported_once_and_a_second_export_has_other_pairs(capsys):
    command = ["export-pairs", str(STORED_RUN), "--num_pairs=5"]
    assert main([*command, "--output_dir=first"]) == 0
    fill_in_votes(Path("first/pairs.csv"), lambda row: "tie")
    assert read_comparisons("first/pairs.csv") == read_exported_pairs("first")
    files = read_files("first")
    assert main([*command, "--output_dir=first"]) == 2
    assert "output_dir first is not empty" in capsys.readouterr().err
    assert read_files("first") == files
    assert main([*command, "--output_dir=second", "--exclude", "first/pairs.csv", "--csv_delimiter=;"]) == 0
    assert Path("second/pairs.csv").read_bytes().startswith(b'\xef\xbb\xbf"prompt";"response_a"')
    pairs = [*read_exported_pairs("first"), *read_exported_pairs("second")]
    assert len({(pair.prompt, frozenset(pair[1:3])) for pair in pairs}) == 10


def test_text_beyond_a_spreadsheet_cell_is_only_in_the_tasks(caplog):
    save_run([build_row("p", ["😀" * 17_000, "b"]), build_row("q", ["c", "d"])])
    assert len(read_exported_pairs(export_pairs("run", "out"))) == 2
    fill_in_votes(Path("out/pairs.csv"), lambda row: "a")
    assert [pair.prompt for pair in read_comparisons("out/pairs.csv")] == ["q"]
    assert "1 of 2 pairs are only in label-studio-tasks.json" in caplog.text


@pytest.mark.parametrize(
    ("pools", "options", "cause"),
    [
        ([], {"run": "run/step-1"}, "has no run.json"),
        ([], {}, "no finished step"),
        ([], {"num_pairs": 0}, "num_pairs is 0"),
        ([], {"csv_delimiter": "|"}, "csv_delimiter is"),
        ([], {"output_dir": "run/run.json"}, "cannot write to output_dir"),
        ([[build_row("p", ["a", "a"])]], {}, "no pair of distinct, judged completions"),
    ],
)
def test_invalid_input_names_its_cause_and_writes_nothing(pools, options, cause):
    save_run(*pools)
    with pytest.raises(InputError, match=cause):
        export_pairs(**{"run": "run", "output_dir": "out", **options})
    assert not Path("out").exists()


def simulate_vote(row):
    reward_a, reward_b = (sum(WORD_REWARDS.get(word, 0) for word in row[f"response_{side}"].split()) for side in "ab")
    return "tie" if reward_a == reward_b else "a" if reward_a > reward_b else "b"


def test_votes_on_exported_pairs_improve_the_preference_model(capsys):
    rows = [{key: row[key] for key in ("prompt", "response_a", "response_b")} for row in build_game_pairs(range(200))]
    votes = [row | {"winner": simulate_vote(row)} for row in rows]
    # The first model never sees the word that the voters value most.
    first_votes = [vote for vote in votes[:300] if "scissors" not in json.dumps(vote)]
    write_json(Path("test.json"), votes[300:])
    args = PreferenceConfig("first", learning_rate=2e-3, num_train_epochs=6)
    first = PreferenceTrainer(save_backbone(Path("bert"), "bert"), args, first_votes, "test.json").train()
    prompts = [" ".join(random.Random(seed).choices(FILLER, k=3)) for seed in range(40)]
    run_args = MCHFConfig("run", num_markov_steps=1, max_completion_length=4, num_eval_prompts=0, max_steps=1)
    MCHFTrainer(save_backbone(Path("llama"), "llama"), "first", run_args, prompts).train()

    assert main(["export-pairs", "run", "--output_dir=votes"]) == 0
    fill_in_votes(Path("votes/pairs.csv"), simulate_vote)
    inputs = ["--model_name_or_path=first", "--dataset_name=votes/pairs.csv", "--eval_dataset_name=test.json"]
    assert main(["train-preference", *inputs, "--output_dir=second", "--learning_rate=2e-3"]) == 0

    second = read_json(Path("second/metrics.json"))
    assert second["initial_eval_log_loss"] == pytest.approx(first["eval_log_loss"], rel=1e-4)
    assert f"on the same pairs: accuracy {first['eval_accuracy']:.3f}" in capsys.readouterr().out
    assert second["eval_accuracy"] > first["eval_accuracy"] + 0.15
    assert second["eval_log_loss"] < first["eval_log_loss"] / 2
