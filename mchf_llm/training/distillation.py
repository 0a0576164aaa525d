"""The Markov step of every rule: collect a pool, then distil its target into the adapter."""

from collections.abc import Sequence

from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.runs.pool import Pool
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.fitting import TargetFitter
from mchf_llm.training.proposals import PROPOSALS
from mchf_llm.training.rollouts import RolloutCollector
from mchf_llm.training.step import Metrics, Outcome, Step
from mchf_llm.training.targets import Targets


class Distillation:
    def __init__(
        self,
        policy: Policy,
        judge: PreferenceModel,
        targets: Targets,
        prompts: Sequence[EncodedPrompt],
        args: MCHFConfig,
    ) -> None:
        self.targets, self.args = targets, args
        self.collector = RolloutCollector(policy, judge, targets, prompts, args, PROPOSALS[args.proposal])
        self.fitter = TargetFitter(policy, len(prompts), targets.pool_size, args)

    def run_step(self, step: Step) -> Outcome:
        pool, targets = self.collector.collect_pool(step), self.targets.with_beta(step.beta)
        targets.warn_if_collapsed(pool, step.number)
        fit, fit_metrics = self.fitter.fit_target(pool, targets, step)
        return Outcome(fit, lambda: self._compute_metrics(pool, targets) | fit_metrics)

    def _compute_metrics(self, pool: Pool, targets: Targets) -> Metrics:
        return targets.compute_metrics(pool) | targets.estimate_errors(pool) | self.collector.count_costs(pool)
