"""The requests and tokens that a training run costs each of its judges, if no two completions are equal."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from math import perm
from statistics import fmean
from typing import Any, NamedTuple

from mchf_llm.data.records import Prompt, as_text
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.judges.listwise import ListwiseJudge
from mchf_llm.preference.judges.panel import Panel
from mchf_llm.preference.judges.remote import RemoteJudge
from mchf_llm.preference.rewards.judge import split_rewards
from mchf_llm.preference.unloaded import UnloadedJudge
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.kl_control import PILOT_COMPLETION_COUNT, PILOT_PROMPT_COUNT


class Workload(NamedTuple):
    """`group_count` groups of `group_size` completions. Each needs `comparison_count` ordered pairs.

    `repeated_count` of those were judged in an earlier step, and are free with a cache.
    """

    group_count: int
    group_size: int
    comparison_count: int
    repeated_count: int = 0


class Cost(NamedTuple):
    """`output_tokens` is None unless the judge is a server that reports its usage."""

    requests: int
    input_tokens: int
    output_tokens: int | None


def plan_training_workloads(method: str, args: MCHFConfig, prompt_count: int, is_reward: bool) -> list[Workload]:
    """`method` is "offline" if the steps judge nothing. `is_reward` is the judge's property."""
    count, limit = args.num_generations, args.comparisons_per_prompt

    def build_workload(group_count: int, size: int, repeated_size: int = 0, needed_count: int = 0) -> Workload:
        needed_count = needed_count or perm(size, 2)
        if limit and limit < needed_count:
            return Workload(group_count, size, limit)
        return Workload(group_count, size, needed_count, perm(repeated_size, 2))

    per_step = min(args.prompts_per_step or prompt_count, prompt_count)
    total = per_step * args.num_markov_steps
    distinct = min(total, prompt_count)
    if method == "offline":
        workloads = []
    elif method == "rloo":
        batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        total = (per_step + -per_step % batch_size) * args.num_markov_steps
        needs_references = not (is_reward and args.link == "logit")
        workloads = [
            build_workload(total, 2 * count, 0, 2 * count**2) if needs_references else build_workload(total, count)
        ]
    elif args.proposal == "reference":
        workloads = [build_workload(distinct, count)]
    elif method == "dpo":
        workloads = [build_workload(total, count)]
    else:
        workloads = [
            build_workload(per_step, 2 * count if args.proposal == "mixture" else count),
            build_workload(distinct - per_step, 2 * count),
            build_workload(total - distinct, 2 * count, count),
        ]
    pilot = Workload(PILOT_PROMPT_COUNT, PILOT_COMPLETION_COUNT, perm(PILOT_COMPLETION_COUNT, 2))
    return [*workloads, pilot] if args.target_kl else workloads


def plan_evaluation_workloads(args: MCHFConfig, prompt_count: int) -> list[Workload]:
    count = args.num_eval_generations
    return [Workload(prompt_count * args.num_markov_steps, 2 * count, 2 * count**2)]


def iterate_members(judge: PreferenceModel) -> Iterator[PreferenceModel]:
    """Yield the judges that are neither a panel nor a sum with reward functions."""
    judge = split_rewards(judge)[0]
    if isinstance(judge, Panel):
        for member in judge.judges:
            yield from iterate_members(member)
    else:
        yield judge


def estimate_cost(
    judge: PreferenceModel,
    workloads: Sequence[Workload],
    prompts: Sequence[Prompt],
    completion_length: int,
    count_tokens: Callable[[list[str]], list[int]],
) -> Cost:
    """A server must have answered a request with two completions. `prompts` are a sample of the run's."""
    counts_by_size = Counter[int]()
    for workload in workloads:
        for size, count in _count_requests(judge, workload).items():
            counts_by_size[size] += workload.group_count * count
    input_tokens = sum(
        count
        * (fmean(count_tokens([_fill_request(judge, prompt, size) for prompt in prompts])) + size * completion_length)
        for size, count in counts_by_size.items()
    )
    usage: Any = judge.model.last_usage if isinstance(judge, RemoteJudge | ListwiseJudge) else None
    reply_length = usage.get("completion_tokens") if isinstance(usage, dict) else None
    listed_count = sum(size * count for size, count in counts_by_size.items())
    output_tokens = reply_length * listed_count // 2 if isinstance(reply_length, int) else None
    return Cost(counts_by_size.total(), round(input_tokens), output_tokens)


def _count_requests(judge: PreferenceModel, workload: Workload) -> dict[int, int]:
    """Return the number of one group's requests, by the number of completions in them."""
    if isinstance(judge, ListwiseJudge):
        return Counter(map(len, judge.build_lists(workload.group_size)))
    if not judge.has_pairwise_cost:
        return {1: workload.group_size}
    is_cached = judge.is_cached if isinstance(judge, UnloadedJudge) else getattr(judge, "cache", None) is not None
    return {2: workload.comparison_count - is_cached * workload.repeated_count}


def _fill_request(judge: PreferenceModel, prompt: Prompt, size: int) -> str:
    """Return the text of a request whose completions are empty."""
    if isinstance(judge, ListwiseJudge):
        return judge.template.fill_list(prompt, [""] * size)
    if isinstance(judge, RemoteJudge | UnloadedJudge) and judge.template:
        return judge.template.fill_fields(prompt, "", "")
    return as_text(prompt)
