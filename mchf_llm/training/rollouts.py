"""Collecting a step's pool: sample and judge it in shards, then add the targets."""

from collections.abc import Container, Sequence

from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.runs.pool import POOL_FILE, Pool, ScoredGroup
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.judging import AllPairsJudging
from mchf_llm.training.proposals import Proposal
from mchf_llm.training.sampling import GroupSampler, ReferenceSamples
from mchf_llm.training.shards import Shards, write_pool
from mchf_llm.training.step import Metrics, Step
from mchf_llm.training.targets import Targets
from mchf_llm.utils.distributed import broadcast_object, get_rank_indices, wait_for_everyone
from mchf_llm.utils.progress import create_progress_bar

# Metric names: sampled completions, sampled reference completions, and judged pairs.
COSTS = ("completions", "opponents", "judge_calls")


class RolloutCollector:
    """Collects a complete pool before any update. Each rank writes the shards of its own prompts."""

    def __init__(
        self,
        policy: Policy,
        judge: PreferenceModel,
        targets: Targets,
        prompts: Sequence[EncodedPrompt],
        args: MCHFConfig,
        proposal_class: type[Proposal],
    ) -> None:
        self.policy, self.targets, self.args = policy, targets, args
        self.sampler = GroupSampler(policy, prompts, args)
        self.references = ReferenceSamples(self.sampler)
        self.proposal = proposal_class(self.sampler, self.references)
        self.judging = AllPairsJudging(judge, prompts, args)

    def collect_pool(self, step: Step) -> Pool:
        """Return the step's pool on every rank, reusing what an interrupted run has saved of it."""
        self.references.load_earlier_pools(step.number)
        if broadcast_object(self.args, (step.directory / POOL_FILE).exists()):
            return Pool.read(step.directory)
        shards = Shards(step.directory)
        with self.policy.lockstep.synchronize_ranks():
            self._sample_shards(step.number, shards)
        self.policy.backend.release_memory()
        wait_for_everyone(self.args)
        self._judge_shards(step.number, shards)
        return merge_shards(shards, self.targets.with_beta(step.beta), step.number)

    def count_costs(self, pool: Pool) -> Metrics:
        return count_pool_costs(pool, self.references, self.judging, self.proposal.reused_indices)

    def _sample_shards(self, step: int, shards: Shards) -> None:
        indices = self.sampler.get_step_indices(step)
        for number, missing in self.sampler.iterate_missing_shards(f"Step {step}: sampling", shards, indices):
            groups: Sequence[ScoredGroup] = (
                self.proposal.sample_first_groups(missing) if step == 1 else self.proposal.sample_groups(missing, step)
            )
            # A broken judge should fail on the first shard, not after hours of sampling.
            if step == 1 and number == get_rank_indices(self.args, len(indices)).start:
                self.policy.backend.release_memory()
                groups = self.judging.judge_groups(groups, step)
            shards.write_groups(number, groups)

    def _judge_shards(self, step: int, shards: Shards) -> None:
        args = self.args
        numbers = broadcast_object(args, shards.list_unjudged_numbers())[args.process_index :: args.world_size]
        with (
            self.judging.judge.load_on_device(),
            create_progress_bar(args, f"Step {step}: judging", len(numbers), "shard") as progress_bar,
        ):
            for number in numbers:
                shards.write_groups(number, self.judging.judge_groups(shards.read_groups(number), step))
                progress_bar.update()


def merge_shards(shards: Shards, targets: Targets, step: int) -> Pool:
    """Add the targets to the judged `shards`, write the pool, and return it on every rank.

    Targets come last because a step size can depend on every prompt of the step.
    """
    wait_for_everyone(targets.args)
    if targets.args.process_index == 0:
        seminorm = targets.compute_median_seminorm(shards.read_column("seminorm"))
        judged = map(shards.read_judged_groups, shards.list_numbers())
        write_pool(shards.step_directory, (targets.build_rows(groups, step, seminorm) for groups in judged))
    wait_for_everyone(targets.args)
    return Pool.read(shards.step_directory)


def count_pool_costs(
    pool: Pool, references: ReferenceSamples, judging: AllPairsJudging, reused_indices: Container[int] = ()
) -> Metrics:
    """Return the number of prompts and the `COSTS` of `pool`, excluding what earlier steps paid for."""
    completion_count, judge_call_count = 0, 0
    reference_counts: dict[int, int] = {}  # By prompt, as RLOO repeats prompts to fill its last batch.
    columns = map(pool.column, ("prompt_index", "completions", "reference_completions"))
    for index, completions, reference_completions in zip(*columns, strict=True):
        if index in reused_indices:
            continue
        judge_call_count += judging.count_judge_calls(completions, reference_completions)
        # In a mixture pool, the reference samples follow the policy's.
        count = judging.args.num_generations
        if index not in references:
            reference_counts[index] = len(reference_completions) + len(completions[count:])
        completion_count += len(completions[:count])
    costs = (completion_count, sum(reference_counts.values()), judge_call_count)
    skipped = {"skipped_prompts": count} if (count := pool.count_skipped_prompts()) else {}
    return {"prompts": len(pool), **skipped, **dict(zip(COSTS, costs, strict=True))}
