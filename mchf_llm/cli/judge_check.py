"""The part of a training dry run that loads the judges without weights, calls them once, and states their cost."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from mchf_llm.api.judge_setup import RewardSetup, get_column_request, select_judge_columns
from mchf_llm.cli.judge_cost import (
    Workload,
    estimate_cost,
    iterate_members,
    plan_evaluation_workloads,
    plan_training_workloads,
)
from mchf_llm.data.records import Prompt
from mchf_llm.errors import InputError
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.cache import use_temporary_cache
from mchf_llm.preference.judges.listwise import ListwiseJudge
from mchf_llm.preference.judges.remote import RemoteJudge
from mchf_llm.preference.unloaded import UnloadedJudge, load_judge_without_weights
from mchf_llm.report.console.text import format_table
from mchf_llm.runs.completions import attach_tokens
from mchf_llm.training.config import MCHFConfig

TEST_COMPLETIONS = ("I do not know.", "Here is a short answer to the question.")
MAX_COUNTED_PROMPTS = 200


def check_judges(
    inputs: dict[str, Any],
    args: MCHFConfig,
    train_prompts: Sequence[Prompt],
    eval_prompts: Sequence[Prompt],
    tokenizer: PreTrainedTokenizerBase,
    is_offline: bool,
) -> str:
    """Raise what a run would raise for an invalid judge. `is_offline` means that the steps judge nothing."""

    def count_tokens(texts: list[str]) -> list[int]:
        return list(map(len, tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]))

    # With the user's cache, a repeated dry run would not reach the server.
    with use_temporary_cache():
        sources = (inputs["preference_model"], inputs["eval_preference_model"])
        loaded = [None if source is None else load_judge_without_weights(source) for source in sources]
        judge, eval_judge = RewardSetup(inputs["reward_funcs"], args).build_judges(*loaded)
        if judge is None and not is_offline:
            raise InputError(f"{inputs['method']} needs a preference_model or reward_funcs, but has neither")
        judge = judge if not is_offline or args.target_kl else None
        train_prompts, eval_prompts = select_judge_columns(
            get_column_request(judge),
            get_column_request(eval_judge),
            train_prompts,
            eval_prompts,
            inputs["eval_dataset_name"] is None,
        )
        rows = []
        if judge:
            method = "offline" if is_offline else inputs["method"]
            workloads = plan_training_workloads(method, args, len(train_prompts), judge.is_reward)
            _call_judge(judge, train_prompts[0], tokenizer)
            rows += _format_costs("training", judge, workloads, train_prompts, args, count_tokens)
        if eval_judge and eval_prompts:
            workloads = plan_evaluation_workloads(args, len(eval_prompts))
            _call_judge(eval_judge, eval_prompts[0], tokenizer)
            rows += _format_costs("win rate", eval_judge, workloads, eval_prompts, args, count_tokens)
    if not (judge or (eval_judge and eval_prompts)):
        return "The run calls no judge."
    result = (
        "The judge passed its check: servers and Python code on two test completions, local models without weights."
    )
    if not rows:
        return result
    return (
        f"{result}\nIts cost for the whole run, if all completions differ and have max_completion_length="
        f"{args.max_completion_length} tokens:\n"
        + format_table([["  Judge", "Requests", "Input tokens", "Output tokens"], *rows])
    )


def _call_judge(judge: PreferenceModel, prompt: Prompt, tokenizer: PreTrainedTokenizerBase) -> None:
    completions = [attach_tokens(text, tokenizer.encode(text), True) for text in TEST_COMPLETIONS]
    judge.batch_utilities([prompt], [completions])


def _format_costs(
    purpose: str,
    judge: PreferenceModel,
    workloads: Sequence[Workload],
    prompts: Sequence[Prompt],
    args: MCHFConfig,
    count_tokens: Callable[[list[str]], list[int]],
) -> list[list[str]]:
    """A Python function has no row, since only its author knows what a call costs."""
    rows, sample = [], prompts[:: -(-len(prompts) // MAX_COUNTED_PROMPTS)]
    for member in iterate_members(judge):
        if name := _describe_member(member):
            cost = estimate_cost(member, workloads, sample, args.max_completion_length, count_tokens)
            rows.append([f"  {purpose}: {name}", *("-" if value is None else f"{value:,}" for value in cost)])
    return rows


def _describe_member(judge: PreferenceModel) -> str | None:
    if isinstance(judge, RemoteJudge | ListwiseJudge):
        return f"{judge.client.base_url}#{judge.model.fields.configured.get('model', '')}"
    if isinstance(judge, UnloadedJudge):
        return judge.name
    return type(judge).__name__ if judge.has_pairwise_cost or judge.networks else None
