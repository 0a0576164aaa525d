"""Evaluates models against a reference model, and judges against labelled pairs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mchf_llm.api.judge_setup import format_judge_name
from mchf_llm.data.column_selection import ColumnRequest
from mchf_llm.data.reading import read_comparisons, read_prompts
from mchf_llm.data.sources import Source
from mchf_llm.errors import InputError
from mchf_llm.evaluation.candidates import (
    CandidateModel,
    get_shared_template_kwargs,
    get_trained_options,
    resolve_candidates,
)
from mchf_llm.evaluation.completions import CACHE_DIRECTORY, CandidateSampler, has_cached_completions
from mchf_llm.evaluation.config import EvaluateConfig, MachineConfig
from mchf_llm.evaluation.win_rates import REFERENCE_NAME, build_result_header, compute_evaluation_results
from mchf_llm.integrations.alpaca_eval import export_for_alpaca_eval
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.policy.checkpoint import reject_unused_options
from mchf_llm.preference.metrics import (
    compute_calibration_bins,
    compute_pair_metrics,
    compute_position_bias,
    get_label_probabilities,
)
from mchf_llm.preference.registry import JudgeSource, load_preference_model
from mchf_llm.preference.rewards.judge import add_rewards
from mchf_llm.preference.rewards.loading import RewardSources, load_reward_functions
from mchf_llm.preference.rewards.scoring import RewardScorer
from mchf_llm.preference.scoring import predict_pairs
from mchf_llm.report.html import write_report
from mchf_llm.runs.directory import (
    COMPARISON_CONFIG_FILE,
    EVALUATION_FILE,
    read_versioned_json,
    require_empty_directory,
)
from mchf_llm.runs.fingerprints import compute_digest
from mchf_llm.utils.atomic_io import write_json


def evaluate(
    models: str | Path | Sequence[str | Path],
    preference_model: JudgeSource | None,
    prompts: Source,
    args: EvaluateConfig | None = None,
    starting_model: str | Path | None = None,
    selection_model: JudgeSource | None = None,
    reward_funcs: RewardSources = None,
) -> dict[str, Any]:
    """Compute the win rates of models against a reference model and against each other.

    Args:
        models: Runs, steps, adapters or full models, as directories or Hub ids.
        preference_model: The judge, or None to use only `reward_funcs`.
        prompts: A list of prompts, a dataset, or a dataset's path or Hub id.
        args: The evaluation config. With `output_dir` set, the results and a report are written there.
        starting_model: The reference model. By default the first adapter's base model, or else the first model.
        selection_model: The judge that selects the best of N completions. By default that of the win rates.
        reward_funcs: Reward functions, as for `MCHFTrainer`, which are added to `preference_model`.

    Returns:
        The object that `mchf evaluate --json` prints.
    """
    args = args or EvaluateConfig()
    scorer = RewardScorer(load_reward_functions(reward_funcs), args.reward_weights)
    output_directory = Path(args.output_dir) if args.output_dir else None
    if output_directory:
        _validate_output_directory(output_directory)
    sources = [models] if isinstance(models, str | Path) else models
    candidates = resolve_candidates(sources, args.all_steps, args.model_revision, args.base_model)
    if not candidates and not (starting_model and args.best_of):
        raise InputError("nothing to evaluate; set model_name_or_path, or both starting_model and best_of")
    reference = _resolve_reference_model(candidates, starting_model, args)
    checkpoints = [candidate.checkpoint for candidate in candidates]
    reject_unused_options(checkpoints or [reference.checkpoint], args.model_revision, None)
    reject_unused_options([*checkpoints, reference.checkpoint], None, args.base_model)
    has_run = any(checkpoint.provenance for checkpoint in checkpoints)
    options = get_trained_options(candidates if has_run else [reference], args)
    if args.chat_template_kwargs or args.chat_template_path:
        tokenizers = [checkpoint.load_tokenizer() for checkpoint in (reference.checkpoint, *checkpoints)]
        TemplateOptions.from_config(args).validate_for(tokenizers)
    # A model that was not trained, such as `starting_model`, is prompted as the trained ones are.
    if template_kwargs := (get_shared_template_kwargs(candidates) or {}) | (args.chat_template_kwargs or {}):
        options["chat_template_kwargs"] = template_kwargs
    eval_prompts = read_prompts(prompts, split="test")
    prompts_digest = compute_digest(eval_prompts)
    if output_directory:
        _validate_stored_prompts(output_directory, prompts_digest)
    base = None if preference_model is None else load_preference_model(preference_model, args.device, args.dtype)
    if (judge := add_rewards(base, scorer)) is None:
        raise InputError("win rates need a judge; set preference_model or reward_funcs")
    selector = judge
    if selection_model is not None:
        selector = load_preference_model(selection_model, args.device, args.dtype)
    request = ColumnRequest.merge_requests([judge.column_request, selector.column_request])
    eval_prompts = request.select_columns(eval_prompts)

    sampler = CandidateSampler(reference, eval_prompts, output_directory or Path("runs"), replace(args, **options))
    completions = {
        REFERENCE_NAME: sampler.reference_completions,
        **{candidate.name: sampler.sample_candidate(candidate) for candidate in candidates},
    }
    details = {
        candidate.name: {"trained_prompts": candidate.count_trained_prompts(sampler.reference_completions.prompts)}
        for candidate in candidates
    }
    for size in args.best_of or []:
        sampler.add_best_of_n_candidate(size, selector, completions, details)
    result = {
        **build_result_header(reference.name, format_judge_name(preference_model, scorer), selection_model is None),
        "data": prompts_digest,
        **options,
        **compute_evaluation_results(judge, [completions], args, details),
    }
    if output_directory:
        write_json(output_directory / EVALUATION_FILE, result)
        write_report(output_directory)
        if args.alpaca_eval:
            export_for_alpaca_eval(completions, output_directory / "alpaca_eval")
    return result


def evaluate_judge(preference_model: JudgeSource, pairs: Source, args: MachineConfig | None = None) -> dict[str, Any]:
    """Measure a judge's accuracy, calibration and position bias on labelled pairs.

    Args:
        preference_model: The judge.
        pairs: A list of labelled pairs, a dataset, or a dataset's path or Hub id.
        args: The device and precision. By default `MachineConfig()`.

    Returns:
        The object that `mchf evaluate --json` prints when it is given no model.
    """
    args, comparisons = args or MachineConfig(), read_comparisons(pairs, split="test", keeps_columns=True)
    judge = load_preference_model(preference_model, args.device, args.dtype)
    prompts = judge.column_request.select_columns([pair.prompt for pair in comparisons])
    comparisons = [pair._replace(prompt=prompt) for pair, prompt in zip(comparisons, prompts, strict=True)]
    comparisons, log_odds, log_odds_by_order = predict_pairs(judge, comparisons, args)
    return {
        **compute_pair_metrics(log_odds, comparisons),
        "calibration": compute_calibration_bins(log_odds, get_label_probabilities(comparisons)),
        "position_bias": None if log_odds_by_order is None else compute_position_bias(log_odds_by_order),
    }


def _resolve_reference_model(
    candidates: Sequence[CandidateModel], starting_model: str | Path | None, args: EvaluateConfig
) -> CandidateModel:
    bases = [base for candidate in candidates if (base := candidate.checkpoint.base)]
    if not starting_model:
        return CandidateModel(bases[0].name, bases[0]) if bases else candidates[0]
    # A Hub id that names an adapter's base model means the revision that the adapter was trained on.
    revision = next((base.revision for base in bases if base.name == str(starting_model)), None)
    [reference] = resolve_candidates(
        [starting_model], False, revision if candidates else args.model_revision, args.base_model
    )
    for base in bases:
        provenance = base.adapter and base.adapter.provenance
        # Through its adapter, a base model has the template that replaced its own.
        if base.name == reference.checkpoint.name and provenance and provenance.chat_template:
            return reference._replace(checkpoint=base)
    return reference


def _validate_output_directory(directory: Path) -> None:
    if not has_cached_completions(directory):
        require_empty_directory(directory, allowed=[CACHE_DIRECTORY])
    if (directory / COMPARISON_CONFIG_FILE).exists():
        raise InputError(f"output_dir {directory} holds a comparison; choose a new output_dir")


def _validate_stored_prompts(directory: Path, prompts_digest: str) -> None:
    path = directory / EVALUATION_FILE
    if path.exists() and read_versioned_json(path)["data"] != prompts_digest:
        raise InputError(f"output_dir {directory} holds an evaluation on other prompts; choose a new output_dir")
