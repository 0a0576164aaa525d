"""Tunes, trains and evaluates every method of a comparison, skipping the runs that have finished."""

import gc
import logging
import random
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from mchf_llm.api.judge_setup import digest_columns
from mchf_llm.api.loading import resolve_model
from mchf_llm.api.method_trainers import TRAINERS
from mchf_llm.baselines.config import TrainConfig
from mchf_llm.comparison.config import CompareConfig
from mchf_llm.comparison.directory import (
    TEMPLATE_DATE_KEY,
    ComparisonDirectory,
    ComparisonResumeValidator,
    archive_interrupted_run,
    build_comparison_config,
)
from mchf_llm.comparison.judges import ComparisonJudges
from mchf_llm.data.reading import read_prompts
from mchf_llm.data.records import Prompt
from mchf_llm.data.sources import Source
from mchf_llm.data.splits import split_prompts
from mchf_llm.errors import InputError
from mchf_llm.evaluation.cache import restore_judge_inputs
from mchf_llm.evaluation.candidates import CandidateModel, count_trained_prompts
from mchf_llm.evaluation.completions import CandidateSampler
from mchf_llm.evaluation.config import EvaluateConfig
from mchf_llm.evaluation.win_rates import REFERENCE_NAME, build_result_header, compute_evaluation_results
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.policy.checkpoint import Checkpoint
from mchf_llm.preference.cache import use_temporary_cache
from mchf_llm.preference.registry import JudgeSource, load_preference_model
from mchf_llm.preference.rewards.loading import RewardSources
from mchf_llm.report.html import write_report
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.runs.directory import COMPARISON_FILE, RunDirectory
from mchf_llm.runs.fingerprints import CompatibleDigest, compute_digest, digest_directory
from mchf_llm.runs.resume_config import ResumeConfig
from mchf_llm.training.rollouts import COSTS
from mchf_llm.utils.atomic_io import write_json

logger = logging.getLogger(__name__)

# These would give the methods unequal budgets, select on the test prompts, or publish all to one repository.
UNSUPPORTED_FIELDS = ("stop_kl", "max_steps", "use_vllm", "load_in_4bit", "push_to_hub", "load_best_model_at_end")
CUMULATIVE_METRICS = ("seconds", *COSTS)
CURVE_METRICS = ("win_rate", "kl", *CUMULATIVE_METRICS)
EVALUATION_FIELDS = (
    "bf16", "use_cpu", "disable_tqdm", "temperature", "max_completion_length", "max_prompt_length", "cache_tokens",
    "template_date", "chat_template_kwargs", "chat_template_path",
)  # fmt: skip


def compare(
    model: str | Path,
    preference_model: JudgeSource | None,
    args: TrainConfig,
    train_dataset: Source,
    eval_dataset: Source | None = None,
    eval_preference_model: JudgeSource | None = None,
    grid: CompareConfig | None = None,
    reward_funcs: RewardSources = None,
) -> dict[str, Any]:
    """Train several methods on the same number of sampled completions, and evaluate them against each other.

    Runs that have finished in `args.output_dir` are reused.

    Args:
        model: The reference model, as a directory or a Hub id.
        preference_model: The judge to train against, or None to use only `reward_funcs`.
        args: The training config that all runs share.
        train_dataset: The training prompts.
        eval_dataset: The evaluation prompts. By default they are held out of `train_dataset`.
        eval_preference_model: The judge for the win rates. By default, `preference_model` and `reward_funcs`.
        grid: The methods, seeds, betas and learning rates to compare.
        reward_funcs: Reward functions, as for `MCHFTrainer`, which are added to `preference_model`.

    Returns:
        The content of `comparison.json`.
    """
    _reject_unsupported_fields(args)
    validator = ComparisonResumeValidator(ComparisonDirectory(args.output_dir), args)
    args = validator.restore_stored_defaults()
    args = replace(args, template_date=validator.resolve_template_date(args.template_date))
    with validator.use_stored_input_version():
        judges = ComparisonJudges(preference_model, eval_preference_model, reward_funcs, args)
        eval_prompts = None if eval_dataset is None else read_prompts(eval_dataset, split="test")
        prompts = split_prompts(read_prompts(train_dataset), eval_prompts, args.num_eval_prompts, args.seed)
        prompts = judges.select_columns(*prompts, is_one_dataset=eval_dataset is None)
        checkpoint = resolve_model(model, args, validator.read_previous_record())
        reference = CandidateModel(str(model), checkpoint)
        runner = _ComparisonRunner(reference, judges, args, grid or CompareConfig(), *prompts)
        metadata = {
            "revisions": checkpoint.revisions,
            "model_revision": args.model_revision,
            "template_date": args.template_date,
        }
        with validator.acquire_directory(runner.resume_config, metadata):
            return runner.run_grid()


def _reject_unsupported_fields(args: TrainConfig) -> None:
    for spec in fields(args):
        if spec.name in UNSUPPORTED_FIELDS and (value := getattr(args, spec.name)) and value != spec.default:
            raise InputError(f"{spec.name} is not supported in a comparison; remove {spec.name}={value!r}")
    if args.proposal == "reference":
        raise InputError("proposal is not supported in a comparison as 'reference'; remove proposal='reference'")
    if args.world_size > 1:
        raise InputError(f"a comparison runs in one process, not {args.world_size}; start it without a launcher")


def _digest_checkpoint(checkpoint: Checkpoint) -> CompatibleDigest:
    """Return a digest that does not change when a local model moves."""
    identity = [part.revision or digest_directory(part.name) for part in (checkpoint, checkpoint.base) if part]
    return CompatibleDigest(compute_digest(identity), compute_digest(checkpoint.compute_fingerprint()))


class _ComparisonRunner:
    def __init__(
        self,
        reference_model: CandidateModel,
        judges: ComparisonJudges,
        args: TrainConfig,
        grid: CompareConfig,
        train_prompts: list[Prompt],
        eval_prompts: list[Prompt],
    ) -> None:
        self.reference_model, self.judges = reference_model, judges
        self.args, self.grid, self.directory = args, grid, ComparisonDirectory(args.output_dir)
        self.train_prompts, self.eval_prompts, self.validation_prompts = train_prompts, eval_prompts, list[Prompt]()
        if len(grid.learning_rates) > 1:
            self.train_prompts, self.validation_prompts = split_prompts(
                train_prompts, None, grid.num_validation_prompts, args.seed
            )
        self.method_betas = list(product(grid.methods, grid.betas or [args.beta]))
        # Keyed by (seed, is_tuning).
        self._reference_completions: dict[tuple[int, bool], CompletionSet] = {}
        self._validate_grid()
        self.prompts_per_step = self._count_prompts_per_step()
        self.resume_config = self._build_resume_config(train_prompts)

    def _build_resume_config(self, unsplit_train_prompts: list[Prompt]) -> ResumeConfig:
        values = {
            **self.args.to_record(),
            TEMPLATE_DATE_KEY: self.args.template_date,
            "chat_template": TemplateOptions.from_config(self.args).template_digest,
            "number of validation prompts": len(self.validation_prompts),
            "number of prompts in a step": self.prompts_per_step,
            "training data": compute_digest(unsplit_train_prompts),
            "judge_columns": digest_columns(unsplit_train_prompts, self.eval_prompts),
            "evaluation data": compute_digest(self.eval_prompts),
        }
        method_options = {method: self.grid.get_method_options(method) for method in self.grid.methods}
        # `build_comparison_config` would convert a `CompatibleDigest` to `str`.
        return build_comparison_config(values, method_options) | {
            "version of the model": _digest_checkpoint(self.reference_model.checkpoint),
            "version of the judges": self.judges.compute_digest(),
        }

    def _validate_grid(self) -> None:
        """Validate every run's config before the first run starts."""
        if self.args.target_kl and len(self.grid.betas) > 1:
            raise InputError(f"target_kl={self.args.target_kl} chooses each run's beta; remove betas={self.grid.betas}")
        if self.args.num_eval_generations < 2:
            raise InputError("num_eval_generations is 1; a comparison needs at least 2")
        if not self.eval_prompts or (len(self.grid.learning_rates) > 1 and not self.validation_prompts):
            raise InputError("too few prompts to hold any out; set num_eval_prompts and num_validation_prompts")
        for (method, beta), seed in product(self.method_betas, self.grid.seeds):
            TRAINERS[method].build_targets(self._build_run_config(method, beta=beta, seed=seed))

    def _count_prompts_per_step(self) -> int:
        """Round down to full batches. RLOO pads its last batch, and would sample more completions than the others."""
        prompt_count = min(self.args.prompts_per_step or len(self.train_prompts), len(self.train_prompts))
        rloo_args = self._build_run_config("rloo")
        batch_size = rloo_args.per_device_train_batch_size * rloo_args.gradient_accumulation_steps
        if prompt_count < batch_size:
            raise InputError(
                f"a step has {prompt_count} prompts, too few for a batch of {batch_size}; "
                "lower per_device_train_batch_size or gradient_accumulation_steps"
            )
        if remainder := prompt_count % batch_size:
            logger.info("Using %d prompts per step, a multiple of the batch size.", prompt_count - remainder)
        return prompt_count - remainder

    def _build_run_config(self, method: str, **overrides: Any) -> TrainConfig:
        # Reset the fields that `method` ignores, which would otherwise cause a warning or an error.
        resets: dict[str, Any] = {"dpo_mode": "iterated"}
        if method in ("dpo", "rloo"):
            resets |= {"loss": TrainConfig.loss, "kernel_steps": "auto", "max_fit_rounds": 1}
        if method != "nlhf":
            resets["step_size"] = "auto"
        return replace(self.args, **resets | self.grid.get_method_options(method) | overrides)

    def _train_run(self, run: RunDirectory, method: str, is_tuning: bool, **overrides: Any) -> list[dict[str, Any]]:
        """Train `run` unless it has finished, and return its metrics."""
        reference_key = (overrides.get("seed", self.args.seed), is_tuning)
        if len(run.read_metrics()) < self.args.num_markov_steps:
            logger.info("\n%s", run.path)
            archive_interrupted_run(run)
            group = self.args.run_group or self.args.run_name or self.directory.path.resolve().name
            name = f"tuning-{run.path.name}" if is_tuning else run.path.name
            args = self._build_run_config(method, output_dir=str(run.path), run_name=name, run_group=group, **overrides)
            # All steps use the same prompts. New prompts would cost some methods more reference completions.
            prompts = random.Random(args.seed).sample(self.train_prompts, self.prompts_per_step)
            eval_prompts = self.validation_prompts if is_tuning else self.eval_prompts
            # Judgments cached by an earlier run would shorten this run's measured time.
            with use_temporary_cache():
                trainer = TRAINERS[method](
                    self.reference_model.checkpoint,
                    self.judges.source,
                    args,
                    [{"prompt": prompt} for prompt in prompts],
                    [{"prompt": prompt} for prompt in eval_prompts],
                    eval_preference_model=self.judges.eval_source,
                    reward_funcs=self.judges.rewards.functions,
                )
                trainer.evaluator.reference_completions = self._reference_completions.get(reference_key)
                trainer.train()
            del trainer
            gc.collect()
        self._reference_completions.setdefault(reference_key, CompletionSet.read(run.get_completions_path(0)))
        return run.read_metrics()

    def _tune_learning_rate(self, method: str, beta: float) -> dict[str, Any]:
        """Select the rate with the highest mean win rate over all steps, which also rewards early gains."""
        fixed_rate = self.grid.get_method_options(method).get("learning_rate")
        rates = [fixed_rate] if fixed_rate else self.grid.learning_rates or [self.args.learning_rate]
        scores = {}
        for rate in rates if len(rates) > 1 else []:
            run = self.directory.get_tuning_run(method, beta, rate)
            rows = self._train_run(run, method, is_tuning=True, beta=beta, learning_rate=rate)
            scores[rate] = fmean(row["win_rate"] for row in rows)
        trials = [{"learning_rate": rate, "win_rate": score} for rate, score in scores.items()]
        return {"learning_rate": max(scores, key=scores.__getitem__, default=rates[0]), "tuning": trials}

    def _train_all_runs(self) -> tuple[list[dict[str, CompletionSet]], dict[str, dict[str, Any]]]:
        """Return each seed's completions by model name, and each model's details."""
        details = {
            f"{method}, beta {beta:g}" if len(self.grid.betas) > 1 else method: {
                "method": method,
                "beta": beta,
                **self._tune_learning_rate(method, beta),
            }
            for method, beta in self.method_betas
        }
        histories: dict[str, list[Any]] = {name: [] for name in details}
        replicates = []
        for seed in self.grid.seeds:
            completions = {}
            for name, detail in details.items():
                method, beta, rate = detail["method"], detail["beta"], detail["learning_rate"]
                run = self.directory.get_run(method, beta, rate, seed)
                rows = self._train_run(run, method, is_tuning=False, beta=beta, seed=seed, learning_rate=rate)
                histories[name].append(rows)
                trained_count = count_trained_prompts(run, 1, self.eval_prompts)
                detail["trained_prompts"] = max(trained_count, detail.get("trained_prompts", 0))
                completions[name] = CompletionSet.read(run.get_completions_path(self.args.num_markov_steps))
            completions = {REFERENCE_NAME: self._reference_completions[seed, False], **completions}
            replicates.append(
                {name: restore_judge_inputs(each, self.eval_prompts) for name, each in completions.items()}
            )
        for name, history in histories.items():
            details[name] |= _compute_learning_curve(history, self.grid.target_win_rate)
        return replicates, details

    def run_grid(self) -> dict[str, Any]:
        grid, args = self.grid, self.args
        replicates, details = self._train_all_runs()
        selector, judge = self.judges.load_judges()
        for seed, completions in zip(grid.seeds, replicates, strict=True):
            eval_args = self._build_evaluation_config(seed)
            sampler = CandidateSampler(self.reference_model, self.eval_prompts, self.directory.path, eval_args)
            for size in sorted(set(grid.best_of) - {1}):
                sampler.add_best_of_n_candidate(size, selector, completions, details)
        if self.judges.eval_source is not None:
            del selector, judge
            judge = load_preference_model(self.judges.eval_source, args.device, args.dtype)
        result = {
            **build_result_header(self.reference_model.name, self.judges.eval_name, self.judges.eval_source is None),
            "seeds": grid.seeds,
            "target_win_rate": grid.target_win_rate,
            **compute_evaluation_results(judge, replicates, args, details),
        }
        write_json(self.directory.path / COMPARISON_FILE, result)
        write_report(self.directory.path)
        return result

    def _build_evaluation_config(self, seed: int) -> EvaluateConfig:
        options = {name: getattr(self.args, name) for name in EVALUATION_FIELDS}
        return EvaluateConfig(seed=seed, num_generations=self.args.num_eval_generations, **options)


def _compute_learning_curve(histories: Sequence[Sequence[dict[str, Any]]], target_win_rate: float) -> dict[str, Any]:
    """Average each step's metrics over the seeds, and accumulate the costs."""
    values = np.array([[[row[key] for key in CURVE_METRICS] for row in history] for history in histories]).mean(0)
    cost_columns = slice(-len(CUMULATIVE_METRICS), None)
    values[:, cost_columns] = values[:, cost_columns].cumsum(0)
    curve = [
        {"step": step, **dict(zip(CURVE_METRICS, row, strict=True))} for step, row in enumerate(values.tolist(), 1)
    ]
    target_point = next((point for point in curve if point["win_rate"] >= target_win_rate), {})
    return {"curve": curve, "target": target_point, **{key: curve[-1][key] for key in CUMULATIVE_METRICS}}
