"""Evaluation after each Markov step: new completions of the policy against those of the reference model."""

from functools import partial
from itertools import compress
from statistics import fmean

from mchf_llm.data.reasoning import has_unfinished_reasoning
from mchf_llm.evaluation.cache import load_or_sample, restore_judge_inputs
from mchf_llm.evaluation.group_win_rates import estimate_group_win_rates
from mchf_llm.evaluation.judging import find_judged_prompts, judge_pairs
from mchf_llm.evaluation.metrics import compute_completion_metrics, estimate_clustered_win_rate
from mchf_llm.evaluation.rewards import compute_mean_rewards
from mchf_llm.evaluation.sampling import EvaluationSampler
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.runs.directory import RunDirectory
from mchf_llm.utils.seeding import Stream


class Evaluator:
    """Saves its completions in the run directory. Without a judge it reports every metric except the win rate."""

    def __init__(self, sampler: EvaluationSampler, judge: PreferenceModel | None, run: RunDirectory) -> None:
        self.sampler, self.judge, self.run = sampler, judge, run
        self.prompts = sampler.prompts
        # A caller may set this to share the completions between runs.
        self.reference_completions: CompletionSet | None = None

    def evaluate_step(self, step: int) -> dict[str, float | None]:
        """Return the metrics of the policy, which must hold the weights of `step`."""
        sampler, description = self.sampler, f"Step {step}: evaluating"

        def sample_policy() -> CompletionSet:
            completions = sampler.sample_completions(description, Stream.EVALUATION, step)
            with sampler.policy.as_reference():
                return sampler.subtract_reference_log_probs(description, completions)

        def sample_reference() -> CompletionSet:
            if self.reference_completions:
                return self.reference_completions
            with sampler.policy.as_reference():
                return sampler.sample_completions(description, Stream.EVALUATION, 0, is_reference=True)

        completions = load_or_sample(self.run.get_completions_path(step), sample_policy, sampler.args)
        self.reference_completions = reference = load_or_sample(
            self.run.get_completions_path(0), sample_reference, sampler.args
        )
        sampler.policy.backend.release_memory()
        metrics = compute_completion_metrics(completions) | {
            f"reference_{name}": value for name, value in compute_completion_metrics(reference).items() if name != "kl"
        }
        texts = [completion.text for group in completions.groups for completion in group]
        if unfinished_fraction := fmean(map(has_unfinished_reasoning, texts)):
            metrics["unfinished_reasoning"] = unfinished_fraction
        if self.judge is not None:
            metrics |= self._compute_judged_metrics(self.judge, reference, completions)
        return metrics

    def _compute_judged_metrics(
        self, judge: PreferenceModel, reference: CompletionSet, completions: CompletionSet
    ) -> dict[str, float | None]:
        args, prompts = self.sampler.args, [prompt.source for prompt in self.prompts]
        reference, completions = restore_judge_inputs(reference, prompts), restore_judge_inputs(completions, prompts)
        with judge.load_on_device():
            [(wins, group_wins, log_odds)] = judge_pairs(judge, [(reference, completions)], args)
        is_judged = find_judged_prompts([wins])
        estimate = partial(estimate_clustered_win_rate, prompts=list(compress(prompts, is_judged)))
        skipped_count = int((~is_judged).sum())
        return {
            **estimate(wins[is_judged].mean(1)),
            "judge_score": float(log_odds[is_judged].mean()),
            **estimate_group_win_rates(judge, group_wins[is_judged].mean(1), estimate),
            **compute_mean_rewards(judge, [completions], args),
            **compute_mean_rewards(judge, [reference], args, "reference_"),
            **({"skipped_eval_prompts": skipped_count} if skipped_count else {}),
        }
