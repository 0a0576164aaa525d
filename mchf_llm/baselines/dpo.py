"""DPO: iterated on the policy's samples, or offline on labelled pairs."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import trl

from mchf_llm.baselines.trl_adapter import build_trl_config, compute_micro_batch_sizes, patch_for_trl
from mchf_llm.baselines.trl_internals import TokenizedDPOTrainer, check_dpo_api
from mchf_llm.data.completions import CompletionEncoder
from mchf_llm.data.records import Comparison, as_messages, get_prompt_key
from mchf_llm.optimization.history import FitResult
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.runs.pool import JudgedGroup, SampledGroup, ScoredGroup
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.proposals import PolicyOnlyProposal, ReferenceProposal
from mchf_llm.training.rollouts import COSTS, RolloutCollector
from mchf_llm.training.sampling import select_prompt_indices
from mchf_llm.training.shards import write_pool
from mchf_llm.training.step import Outcome, Step
from mchf_llm.training.targets import Targets

logger = logging.getLogger(__name__)


class Pair(NamedTuple):
    """The indices of two completions of `group`, and the probability that the first wins."""

    group: SampledGroup
    first: int
    second: int
    win_probability: float


@dataclass(frozen=True)
class LabelledGroup(SampledGroup):
    """The two completions of a labelled pair. `weights` are their fractions of the votes."""

    weights: Sequence[float]


def build_example(pair: Pair, has_hard_labels: bool, reuses_log_probs: bool) -> dict[str, Any]:
    group, first, second, probability = pair
    chosen, rejected = (first, second) if probability >= 0.5 else (second, first)
    example = {
        "prompt_ids": group.prompt_ids,
        "chosen_ids": group.completion_ids[chosen],
        "rejected_ids": group.completion_ids[rejected],
        "label_smoothing": 0.0 if has_hard_labels and probability != 0.5 else min(probability, 1 - probability),
    }
    if reuses_log_probs and isinstance(group, ScoredGroup):
        example["ref_chosen_logps"] = group.log_reference[chosen]
        example["ref_rejected_logps"] = group.log_reference[rejected]
    return example


def train_dpo(policy: Policy, pairs: Sequence[Pair], pairs_per_prompt: int, args: MCHFConfig, step: Step) -> FitResult:
    has_hard_labels = getattr(args, "dpo_labels", "soft") == "hard"
    # In half precision both sides of a ratio must come from one scorer, so TRL scores the reference model too.
    reuses_log_probs = not policy.network.is_half_precision
    examples = [build_example(pair, has_hard_labels, reuses_log_probs) for pair in pairs]
    max_length = max(len(group.prompt_ids) + max(map(len, group.completion_ids)) for group, *_ in pairs)
    batch_sizes = compute_micro_batch_sizes(policy, args, pairs_per_prompt, 2 * pairs_per_prompt * max_length)
    config = build_trl_config(trl.DPOConfig, args, step, loss_type="robust", **batch_sizes)
    with patch_for_trl(policy, args):
        trainer = TokenizedDPOTrainer(
            policy.model,
            examples,
            args.temperature,
            args=config,
            processing_class=policy.tokenizer,
            callbacks=list(step.callbacks),
        )
        return trainer.fit_step(step, "DPO", args.checkpoint_seconds)


class IteratedDPO:
    """Ranks each prompt's K completions, and pairs the i-th best with the i-th worst."""

    def __init__(
        self,
        policy: Policy,
        judge: PreferenceModel,
        targets: Targets,
        prompts: Sequence[EncodedPrompt],
        args: MCHFConfig,
    ) -> None:
        check_dpo_api()
        self.policy, self.targets, self.args = policy, targets, args
        proposal_class = ReferenceProposal if args.proposal == "reference" else PolicyOnlyProposal
        self.collector = RolloutCollector(policy, judge, targets, prompts, args, proposal_class)

    def run_step(self, step: Step) -> Outcome:
        pool = self.collector.collect_pool(step)
        pairs = [pair for index in range(len(pool)) for pair in self._build_pairs(pool[index])]
        fit = train_dpo(self.policy, pairs, self.args.num_generations // 2, self.args, step)
        targets = self.targets.with_beta(step.beta)
        return Outcome(fit, lambda: targets.compute_metrics(pool) | self.collector.count_costs(pool))

    def _build_pairs(self, group: JudgedGroup) -> Iterator[Pair]:
        log_odds = torch.tensor(group.utility, dtype=torch.float32) * self.args.beta
        ranking = log_odds.mean(0).argsort(stable=True, descending=True).tolist()
        for better, worse in zip(ranking[: len(ranking) // 2], reversed(ranking), strict=False):
            yield Pair(group, better, worse, float(log_odds[worse, better].sigmoid()))


class OfflineDPO:
    """Trains on those of `comparisons` whose prompt is in the step. Each is one row of the step's pool."""

    def __init__(
        self, policy: Policy, comparisons: Sequence[Comparison], prompts: Sequence[EncodedPrompt], args: MCHFConfig
    ) -> None:
        check_dpo_api()
        self.policy, self.prompts, self.args = policy, prompts, args
        indices = {get_prompt_key(prompt.source): index for index, prompt in enumerate(prompts)}
        self.indexed_comparisons = [
            (indices[key], comparison)
            for comparison in comparisons
            if (key := get_prompt_key(comparison.prompt)) in indices
        ]
        self.encoder = CompletionEncoder(policy.tokenizer, policy.stop_ids, args.max_completion_length)

    def run_step(self, step: Step) -> Outcome:
        indices = set(select_prompt_indices(step.number, len(self.prompts), self.args))
        groups = [self._build_group(index, pair) for index, pair in self.indexed_comparisons if index in indices]
        if truncated_count := sum(not finished for group in groups for finished in group.finished):
            logger.warning(
                "Truncated %d of %d completions at max_completion_length=%d.",
                *(truncated_count, 2 * len(groups), self.args.max_completion_length),
            )
        if self.args.process_index == 0:
            write_pool(step.directory, [groups])
        fit = train_dpo(self.policy, [Pair(group, 0, 1, group.weights[0]) for group in groups], 1, self.args, step)
        metrics = {"ess": None, "seminorm": None, **dict.fromkeys(COSTS, 0)}
        return Outcome(fit, lambda: {**metrics, "prompts": len(indices), "pairs": len(groups)})

    def _build_group(self, index: int, comparison: Comparison) -> LabelledGroup:
        texts = [comparison.response_a, comparison.response_b]
        encoded = self.encoder.encode_completions(comparison.prompt, self.prompts[index].ids, texts)
        return LabelledGroup(
            prompt_index=index,
            prompt=as_messages(comparison.prompt),
            prompt_ids=encoded.prompt_ids,
            completion_ids=encoded.completion_ids,
            completions=texts,
            finished=encoded.finished,
            weights=[comparison.p_a, 1 - comparison.p_a],
        )
