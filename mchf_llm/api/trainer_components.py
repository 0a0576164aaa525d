"""Constructors of the parts of a trainer that do not depend on its method."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mchf_llm.api.preference_trainer import METRICS_FILE
from mchf_llm.api.run_context import RunContext
from mchf_llm.errors import InputError
from mchf_llm.evaluation.evaluator import Evaluator
from mchf_llm.evaluation.sampling import EvaluationSampler
from mchf_llm.modeling.transformers_internals import find_optional_file
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.learned.model import LearnedModel
from mchf_llm.preference.registry import JudgeSource, load_preference_model
from mchf_llm.runs.directory import RunDirectory
from mchf_llm.runs.run_resume import RunResumeValidator
from mchf_llm.training.config import MCHFConfig
from mchf_llm.utils.atomic_io import read_json

# Without held-out prompts, KL and length are measured on this many training prompts.
MONITORED_PROMPT_COUNT = 32
# Parameters × completion tokens of a run, from which compiling saves more time than it takes.
MIN_COMPILED_RUN_SIZE = 3e16


def create_run_context(directory: RunDirectory, args: MCHFConfig) -> tuple[RunContext, MCHFConfig]:
    """Return the context and the config to train with. Raise unless `directory` is unused or can be resumed."""
    validator = RunResumeValidator(directory, args)
    args = validator.restore_stored_defaults()
    run_context = RunContext(args, validator, ("num_markov_steps", "stop_kl"))
    _validate_stored_steps(directory, args.num_markov_steps)
    return run_context, args


def _validate_stored_steps(directory: RunDirectory, num_markov_steps: int) -> None:
    evaluated_count, path = len(directory.read_metrics()), str(directory.path)
    step_count = max([evaluated_count, *directory.list_finished_steps()])
    if step_count > num_markov_steps:
        raise InputError(
            f"num_markov_steps is {num_markov_steps}, but output_dir={path!r} already holds {step_count} steps; "
            "raise num_markov_steps, or choose a new output_dir"
        )
    if evaluated_count and not (last_step := directory.get_step_path(evaluated_count)).exists():
        raise InputError(f"cannot resume from output_dir={path!r}: step directory {last_step.name!r} is missing")


def load_judge(source: JudgeSource | None, args: MCHFConfig) -> PreferenceModel | None:
    if source is None:
        return None
    judge = load_preference_model(source, args.device, args.dtype)
    # A judge that the caller loaded may be in use elsewhere, so it stays on its device.
    if args.offload_judge and isinstance(source, str | Path | Mapping):
        judge.offload_to_cpu(args.device)
    return judge


def read_judge_metrics(source: JudgeSource | None, judge: PreferenceModel | None) -> dict[str, Any] | None:
    """Return the metrics that `train-preference` saved with the judge that was loaded from `source`, if any."""
    if not isinstance(judge, LearnedModel) or source is judge:
        return None
    path = find_optional_file(judge.network.backbone.name_or_path, METRICS_FILE, None)
    return read_json(Path(path)) if path else None


def should_compile_layers(policy: Policy, prompt_count: int, args: MCHFConfig) -> bool:
    if args.compile_layers is not None:
        return args.compile_layers
    prompts_per_process = min(prompt_count, args.prompts_per_step or prompt_count) / args.world_size
    token_count = args.num_markov_steps * prompts_per_process * args.num_generations * args.max_completion_length
    return not args.sharding and token_count * policy.model.num_parameters() >= MIN_COMPILED_RUN_SIZE


def create_evaluator(
    policy: Policy,
    judge: PreferenceModel | None,
    train_prompts: Sequence[EncodedPrompt],
    eval_prompts: Sequence[EncodedPrompt],
    args: MCHFConfig,
    run: RunDirectory,
) -> Evaluator:
    """A win rate is measured on held-out prompts only. The completions are saved in `run`."""
    stride = max(1, len(train_prompts) // MONITORED_PROMPT_COUNT)
    prompts = eval_prompts or train_prompts[::stride][:MONITORED_PROMPT_COUNT]
    sampler = EvaluationSampler(policy, prompts, args.num_eval_generations, args)
    return Evaluator(sampler, judge if eval_prompts else None, run)
