"""RLOO: online RLHF, whose reward is the judge's mean log-odds against samples of the reference model."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice

import numpy as np
import torch
import trl

from mchf_llm.baselines.trl_adapter import build_trl_config, compute_micro_batch_sizes, patch_for_trl
from mchf_llm.baselines.trl_internals import SequenceLogProbs, TokenizedRLOOTrainer, check_rloo_api
from mchf_llm.optimization.checkpointing import list_checkpoints
from mchf_llm.optimization.history import FitResult
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.runs.completions import attach_tokens
from mchf_llm.runs.pool import Judgment, SampledGroup
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.judging import AllPairsJudging, ReferencePairsJudging, Texts
from mchf_llm.training.rollouts import count_pool_costs, merge_shards
from mchf_llm.training.sampling import GroupSampler, ReferenceSamples
from mchf_llm.training.shards import Shards
from mchf_llm.training.step import Outcome, Step
from mchf_llm.training.targets import Targets
from mchf_llm.utils.atomic_io import remove_path
from mchf_llm.utils.distributed import wait_for_everyone
from mchf_llm.utils.signals import limit_signal_delay

# How long a stop signal waits for the judge. Within it the update finishes and is checkpointed.
JUDGE_SIGNAL_TIMEOUT_SECONDS = 10.0


class OnlineRollouts:
    """Rewards the batches that TRL samples during one step, and saves each as a shard of the step's pool."""

    def __init__(
        self,
        sampler: GroupSampler,
        judging: AllPairsJudging,
        references: Mapping[int, Texts],
        shards: Shards,
        step: int,
    ) -> None:
        self.sampler, self.judging, self.references, self.shards = sampler, judging, references, shards
        self.step = step
        self._unsaved: list[tuple[SampledGroup, Texts, Judgment]] = []

    def compute_rewards(self, indices: Sequence[int], completion_ids: Sequence[Sequence[int]]) -> list[float]:
        """Return rewards that depend on the arguments alone. Each K consecutive completions share a prompt.

        Without reference completions, the mean is over the group itself, which only shifts a reward model's scores.
        """
        count = self.sampler.args.num_generations
        group_ids = [completion_ids[start : start + count] for start in range(0, len(indices), count)]
        groups = self.sampler.build_groups(indices[::count], group_ids)
        references = [self.references.get(group.prompt_index, ()) for group in groups]
        with limit_signal_delay(JUDGE_SIGNAL_TIMEOUT_SECONDS):
            judgments = self.judging.compute_judgments(groups, references, self.step)
        self._unsaved += zip(groups, references, judgments, strict=True)
        utility = torch.from_numpy(np.array([judgment.utility for judgment in judgments]))
        return (utility[:, -count:, :count].mean(1) * self.sampler.args.beta).flatten().tolist()

    def save_batch(self, log_probs: SequenceLogProbs, update: int) -> None:
        judged = []
        for group, references, judgment in self._unsaved:
            policy = log_probs.get_group(group, is_reference=False)
            reference = log_probs.get_group(group, is_reference=True)
            scored = group.with_log_probs(
                proposal=policy, reference=reference, policy=policy, reference_completions=references
            )
            judged.append(scored.with_judgment(judgment))
        args = self.sampler.args
        self.shards.write_groups(update * args.world_size + args.process_index, judged)
        self._unsaved = []


class RLOO:
    """TRL alternates between sampling a batch and updating on it. A step's batches become its pool."""

    def __init__(
        self,
        policy: Policy,
        judge: PreferenceModel,
        targets: Targets,
        prompts: Sequence[EncodedPrompt],
        args: MCHFConfig,
    ) -> None:
        check_rloo_api()
        self.policy, self.judge, self.targets, self.prompts, self.args = policy, judge, targets, prompts, args
        self.sampler = GroupSampler(policy, prompts, args)
        self.references = ReferenceSamples(self.sampler)
        # A reward model's mean log-odds against any completions is its score plus a constant.
        self.needs_references = not (judge.is_reward and args.link == "logit")
        self.judging = (ReferencePairsJudging if self.needs_references else AllPairsJudging)(judge, prompts, args)

    def run_step(self, step: Step) -> Outcome:
        indices, shards = self.sampler.get_step_indices(step.number), Shards(step.directory)
        if self.args.process_index == 0 and not list_checkpoints(step.checkpoint_directory):
            # Without a checkpoint, the policy that sampled these shards is lost.
            remove_path(shards.directory)
        wait_for_everyone(self.args)
        references = self._collect_references(step, indices) if self.needs_references else {}
        rollouts = OnlineRollouts(self.sampler, self.judging, references, shards, step.number)
        fit = self._train_online(step, indices, rollouts)
        targets = self.targets.with_beta(step.beta)
        pool = merge_shards(shards, targets, step.number)
        return Outcome(
            fit, lambda: targets.compute_metrics(pool) | count_pool_costs(pool, self.references, self.judging)
        )

    def _collect_references(self, step: Step, indices: list[int]) -> dict[int, Texts]:
        """Return the reference completions of all `indices` on every rank, as TRL assigns prompts to ranks itself."""
        self.references.load_earlier_pools(step.number)
        shards = Shards(step.directory, "opponents")
        description = f"Step {step.number}: sampling the reference model"
        for number, missing in self.sampler.iterate_missing_shards(description, shards, indices):
            if groups := self.references.sample_new_groups(missing):
                shards.write_groups(number, groups)
        wait_for_everyone(self.args)
        # Format 1 also allows a shard to hold copies of earlier pools' rows.
        columns = map(
            shards.read_column, ("prompt_index", "reference_completions", "completions", "completion_ids", "finished")
        )
        saved = {
            index: copied or list(map(attach_tokens, *sampled))
            for index, copied, *sampled in zip(*columns, strict=True)
        }
        return {index: saved.get(index) or self.references.read_completions(index) for index in indices}

    def _train_online(self, step: Step, indices: list[int], rollouts: OnlineRollouts) -> FitResult:
        args, count = self.args, self.args.num_generations
        # TRL drops an incomplete last batch, so the first prompts are repeated to fill it.
        batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        padded_indices = list(islice(cycle(indices), len(indices) + -len(indices) % batch_size))
        max_length = max(len(self.prompts[index].ids) for index in indices) + args.max_completion_length
        config = build_trl_config(
            trl.RLOOConfig,
            args,
            step,
            num_generations=count,
            max_completion_length=args.max_completion_length,
            temperature=args.temperature,
            **compute_micro_batch_sizes(self.policy, args, count, count * max_length),
            num_iterations=int(args.num_train_epochs),
            num_train_epochs=1,
        )
        with patch_for_trl(self.policy, args), self.judge.load_on_device():
            trainer = TokenizedRLOOTrainer(
                self.policy.model,
                [prompt.ids for prompt in self.prompts],
                padded_indices,
                rollouts,
                args=config,
                processing_class=self.policy.tokenizer,
                callbacks=list(step.callbacks),
            )
            return trainer.fit_step(step, "RLOO", args.checkpoint_seconds, multiple=config.num_iterations)
