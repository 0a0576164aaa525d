"""The contract that every judge type satisfies."""

import json
import os
import shutil
from contextlib import ExitStack
from itertools import combinations

import pytest
import torch

from mchf_llm import load_preference_model
from mchf_llm.cli.main import main
from mchf_llm.preference.names import digest_judge
from tests.exact import PROMPTS, save_prompts
from tests.preference.judge_factories import JUDGE_FACTORIES
from tests.preference.tasks import build_game_pairs

PROMPT = "your turn now go"
CHAT = [{"role": role, "content": text} for role, text in [("user", "go"), ("assistant", "rock"), ("user", "now")]]
COMPLETIONS = ["rock now", "we play paper", "i throw scissors then go", ""]


@pytest.fixture(scope="module", params=JUDGE_FACTORIES)
def judge_case(request, tmp_path_factory):
    with ExitStack() as stack:
        yield JUDGE_FACTORIES[request.param](tmp_path_factory.mktemp("judge"), stack)


def clear_cache():
    shutil.rmtree(os.environ["MCHF_CACHE"], ignore_errors=True)


def build_judge_flag(source, directory):
    if not isinstance(source, dict):
        return f"--preference_model={source}"
    (directory / "judge.yaml").write_text(json.dumps(source, default=str))
    return f"--preference_model={directory}/judge.yaml"


def test_utilities_are_antisymmetric_correct_and_batch_invariant(judge_case):
    judge, compute_expected = load_preference_model(judge_case[0]), judge_case[1]
    utility = judge.utilities(PROMPT, COMPLETIONS)
    assert torch.equal(utility, -utility.T)
    assert utility.abs().max() > 1e-2

    if compute_expected is None:
        assert min(utility[0, 1], utility[1, 2], utility[2, 0]) > 0
    else:
        for prompt, actual in [(PROMPT, utility), (CHAT, judge.utilities(CHAT, COMPLETIONS))]:
            for (x, first), (y, second) in combinations(enumerate(COMPLETIONS), 2):
                with torch.no_grad():
                    expected = float(compute_expected(prompt, first, second))
                assert float(actual[x, y]) == pytest.approx(expected, abs=1e-4)

    clear_cache()
    order = [3, 1, 1, 0, 2]
    groups = [["go " * 30, "we"], [*(COMPLETIONS[index] for index in order), "please " * 9], ["alone"]]
    _, batched, single = judge.batch_utilities(["then " * 20, PROMPT, CHAT], groups)
    torch.testing.assert_close(batched[:5, :5], utility[order][:, order], atol=1e-4, rtol=0)
    assert single.tolist() == [[0]]

    clear_cache()
    [selected] = judge.pair_utilities(
        [PROMPT], [[(COMPLETIONS[x], COMPLETIONS[y]) for x, y in [(2, 0), (1, 1), (1, 3)]]]
    )
    torch.testing.assert_close(selected, utility[[2, 1, 1], [0, 1, 3]], atol=1e-4, rtol=0)


def test_judge_supports_every_call_of_the_policy_commands(judge_case):
    """These calls are all that `train`, `sample` and `diagnose` do with a judge, on inputs like theirs."""
    source = judge_case[0]
    judge = load_preference_model(source)
    digest = str(digest_judge(source, judge))
    judge.offload_to_cpu(torch.device("cpu"))
    with judge.load_on_device():
        matrices = judge.batch_utilities(PROMPTS[:2], [["a", "", "a"], ["", ""]])
        [log_odds] = judge.pair_utilities(PROMPTS[:1], [[("a", ""), ("", "a"), ("", "")]])
    assert [len(matrix) for matrix in matrices] == [3, 2]
    assert not log_odds.requires_grad
    win, loss, tie = judge.win_probability(log_odds.double()).tolist()
    assert 0 <= win <= 1
    assert (win + loss, tie) == pytest.approx((1, 0.5))
    assert str(digest_judge(source, judge)) == digest


def test_evaluate_accepts_the_judge(judge_case, tmp_path, capsys):
    (tmp_path / "pairs.json").write_text(json.dumps(build_game_pairs(range(2))))
    flags = [build_judge_flag(judge_case[0], tmp_path), f"--dataset_name={tmp_path}/pairs.json", "--disable_tqdm"]
    assert main(["evaluate", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_pairs"] == 6


# The commands branch only on `has_pairwise_cost`. The panel has it, and holds a function, a server and a local model.
@pytest.mark.parametrize("name", ["reward encoder", "panel by majority"])
def test_policy_commands_accept_the_judge(name, enumerable_model, tmp_path):
    with ExitStack() as stack:
        (directory := tmp_path / "judge").mkdir()
        flags = [
            build_judge_flag(JUDGE_FACTORIES[name](directory, stack)[0], tmp_path),
            f"--model_name_or_path={enumerable_model}",
            f"--dataset_name={save_prompts(tmp_path / 'prompts.jsonl', 1)}",
            *("--max_completion_length=3", "--num_generations=3", "--disable_tqdm"),
        ]
        assert main(["sample", *flags]) == 0
        assert main(["diagnose", *flags]) == 0
        flags += [f"--output_dir={tmp_path}/run", "--num_markov_steps=2", "--num_eval_prompts=1"]
        assert main(["train", *flags]) == 0
    assert 0 <= json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[1])["win_rate"] <= 1
