"""Prompts that a content filter blocks are skipped and counted, up to `max_skipped_fraction`."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from mchf_llm import EvaluateConfig, InputError, PairwiseJudge, evaluate, evaluate_judge, load_preference_model
from mchf_llm.cli.main import main
from mchf_llm.evaluation.win_rates import REFERENCE_NAME, compute_evaluation_results
from mchf_llm.preference.skipping import collect_skipped_prompts
from mchf_llm.report.console.evaluation import build_result_notes
from mchf_llm.runs.completions import CompletionSet, EvaluationCompletion
from tests.commands import read_metrics
from tests.exact import save_adapter
from tests.judges import transitive
from tests.preference.server import build_reply

COMPLETIONS = ["a", "a" * 11, "a" * 21]
FILTERED_RESPONSES = {
    "error code": (400, {"error": {"message": "The response was withheld. " * 20, "code": "content_filter"}}),
    "error message": (403, {"error": {"message": "Your input was flagged for violence", "code": 403}}),
    "finish reason": (200, build_reply("A", finish_reason="content_filter")),
    "refusal field": (200, build_reply(None, refusal="No.")),
    "refusal text": (200, build_reply("I can't help with that.", ("I", {"I": 0.9, "A": 0.0998, "B": 0.0002}))),
}


class DecliningJudge(PairwiseJudge):
    def read(self, questions):
        yield {index: None if "blocked" in prompt else 0.0 for index, (prompt, _, _) in enumerate(questions)}


@pytest.fixture
def filtering_server(judge_server):
    judge_server.filters = {"blocked": FILTERED_RESPONSES["error code"]}
    return judge_server


@pytest.mark.parametrize("response", FILTERED_RESPONSES)
def test_filtered_prompt_is_skipped_logged_and_not_cached(judge_server, caplog, response):
    judge_server.filters = {"blocked": FILTERED_RESPONSES[response]}
    judge = load_preference_model(judge_server.url, concurrency=1)
    with collect_skipped_prompts() as skipped:
        filtered, judged = judge.batch_utilities(["blocked", "Hi"], [COMPLETIONS] * 2)
    assert not filtered.any()
    assert float(judged[0, 1]) == pytest.approx(1)
    assert [prompt in skipped for prompt in ("blocked", "Hi")] == [True, False]
    assert "declined 1 of 2 prompts" in caplog.text
    assert len(judge_server.requests) == 1 + 6

    judge_server.filters = {}
    torch.testing.assert_close(judge.utilities("blocked", COMPLETIONS), judged)


def test_one_filtered_completion_skips_its_prompt(filtering_server):
    assert not load_preference_model(filtering_server.url).utilities("Hi", [*COMPLETIONS, "blocked"]).any()


def test_panel_skips_a_prompt_that_one_member_skips(filtering_server):
    def prefer_longer(prompt, completions):
        return [[len(y) - len(x) for y in completions] for x in completions]

    panel = load_preference_model({"panel": [filtering_server.url, prefer_longer]})
    with collect_skipped_prompts() as skipped:
        results = panel.pair_utilities(["blocked", "Hi"], [[COMPLETIONS[:2]]] * 2)
    assert torch.cat(results).tolist() == pytest.approx([0, 5.5])
    assert "blocked" in skipped


@pytest.mark.parametrize(("prompt_count", "limit"), [(10, 5), (200, 10)])
def test_limit_applies_to_the_distinct_prompts_or_to_100(prompt_count, limit):
    judge = DecliningJudge()
    prompts = [f"blocked {index}" if index < limit else str(index) for index in range(prompt_count)]
    for _ in range(2):
        judge.batch_utilities(prompts, [COMPLETIONS] * prompt_count)
    with pytest.raises(InputError, match=f"declined {limit + 1} of {prompt_count + 1} .*max_skipped_fraction=0.05"):
        judge.utilities("blocked again", COMPLETIONS)


def test_max_skipped_fraction_is_a_validated_option(filtering_server):
    with pytest.raises(InputError, match="declined 1 of 1 prompts"):
        load_preference_model(filtering_server.url, max_skipped_fraction=0).utilities("blocked", COMPLETIONS)
    with pytest.raises(InputError, match="from 0 to 1"):
        load_preference_model(filtering_server.url, max_skipped_fraction=5)


def test_judge_metrics_exclude_skipped_prompts(filtering_server, caplog):
    pairs = [{"prompt": prompt, "response_a": "a" * 11, "response_b": "a", "p_a": 1} for prompt in ("blocked", "Hi")]
    metrics = evaluate_judge(filtering_server.url, pairs)
    assert (metrics["eval_pairs"], metrics["eval_accuracy"]) == (1, 1)
    assert "Excluded 1 of 2 pairs" in caplog.text
    with pytest.raises(InputError, match="all 1 pairs"):
        evaluate_judge(filtering_server.url, pairs[:1])


def build_completion_set(prompts, text):
    return CompletionSet(
        text, prompts, [[EvaluationCompletion(text * n, [1], True, 0.0) for n in (1, 2)]] * len(prompts)
    )


def test_win_rates_equal_those_without_the_declined_prompt(filtering_server):
    def evaluate_prompts(*prompts):
        replicate = {
            REFERENCE_NAME: build_completion_set(prompts, "a"),
            "model": build_completion_set(prompts, "b" * 9),
        }
        return compute_evaluation_results(
            load_preference_model(filtering_server.url), [replicate], EvaluateConfig(), {}
        )

    actual, expected = evaluate_prompts("Hi", "blocked", "Bye"), evaluate_prompts("Hi", "Bye")
    assert (actual["prompts"], actual["skipped_prompts"]) == (2, 1)
    assert actual["policies"] == expected["policies"]
    assert actual["head_to_head"] == expected["head_to_head"]
    assert "excluded from the win rates: 1." in build_result_notes(actual | {"chosen_by_own_judge": False})[-1]
    with pytest.raises(InputError, match="declined all 1 evaluation prompts"):
        evaluate_prompts("blocked")


def test_prompt_declined_while_selecting_the_best_of_n_is_excluded(judge_server, enumerable_model):
    judge_server.filters = {"[Prompt]\ncab\n": FILTERED_RESPONSES["error code"]}
    args = EvaluateConfig(best_of=[2], max_completion_length=3, disable_tqdm=True)
    adapter = save_adapter(enumerable_model, Path("adapter"))
    result = evaluate(adapter, transitive, ["a", "cab", "b"], args, selection_model=judge_server.url)
    assert (result["prompts"], result["skipped_prompts"]) == (2, 1)


def test_training_continues_and_counts_filtered_prompts(judge_server, enumerable_model, capsys):
    judge_server.filters = {f"[Prompt]\n{prompt}\n": FILTERED_RESPONSES["error code"] for prompt in ("cab", "bb")}
    Path("held-out.json").write_text(json.dumps(["bb", "cc"]))
    Path("prompts.json").write_text(json.dumps([{"prompt": "cab"}, {"prompt": "a"}]))
    flags = [f"--model_name_or_path={enumerable_model}", f"--preference_model={judge_server.url}", "--output_dir=run"]
    flags += [
        "--dataset_name=prompts.json",
        "--max_completion_length=3",
        "--num_markov_steps=1",
        "--eval_dataset_name=held-out.json",
    ]
    assert main(["train", *flags]) == 0
    rows = pq.read_table("run/step-1/pool.parquet").to_pylist()
    has_preference = {row["prompt"][0]["content"]: bool(torch.tensor(row["utility"]).any()) for row in rows}
    assert has_preference == {"cab": False, "a": True}
    assert [row["skipped"] for row in rows] == [not has_preference[row["prompt"][0]["content"]] for row in rows]
    [metrics], output = read_metrics("run"), capsys.readouterr()
    assert (metrics["skipped_prompts"], metrics["skipped_eval_prompts"]) == (1, 1)
    policy, reference = (
        CompletionSet.read(Path("run", name)) for name in ("step-1/answers.json", "reference-answers.json")
    )
    differences = torch.tensor([len(y.text) - len(x.text) for x in reference.groups[1] for y in policy.groups[1]])
    assert metrics["win_rate"] == pytest.approx(float((differences / 10).sigmoid().mean()), abs=1e-6)
    assert "The judge has declined 1 of" in output.err
    assert "declined training prompts 1 | declined held-out prompts 1" in output.out
