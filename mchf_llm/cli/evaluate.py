"""The `mchf evaluate` command: evaluate models on prompts or, without a model, the judge on labelled pairs."""

import json
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path

from mchf_llm.api.evaluate import evaluate, evaluate_judge
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.dataset_options import SPLIT_HELP
from mchf_llm.cli.inputs import JSON_HELP, JUDGE_HELP, REWARD_FUNCS_HELP, DataInputs, declare_input
from mchf_llm.config.base import declare_option
from mchf_llm.data.sources import DataSet
from mchf_llm.errors import InputError
from mchf_llm.evaluation.config import EvaluateConfig
from mchf_llm.report.calibration import save_calibration_plot
from mchf_llm.report.console.evaluation import format_evaluation
from mchf_llm.report.console.judge import format_judge_evaluation
from mchf_llm.runs.directory import require_empty_directory
from mchf_llm.utils.atomic_io import write_json


@dataclass(kw_only=True)
class EvaluateInputs(DataInputs):
    model_name_or_path: list[str] | None = declare_input(
        None, "The runs, steps, adapters or models to evaluate. Without any, the judge is evaluated."
    )
    starting_model: str | None = declare_input(
        None, "The reference model. Default: the first adapter's base model, or the first model."
    )
    preference_model: str | None = declare_input(None, JUDGE_HELP)
    reward_funcs: list[str] | None = declare_input(None, REWARD_FUNCS_HELP)
    selection_model: str | None = declare_input(None, "The judge that selects best-of-N. Default: preference_model.")
    dataset_name: str = declare_input(
        MISSING, "The prompts, or the labelled pairs to evaluate the judge on: a file, a directory or a Hub id."
    )
    dataset_split: str = declare_input("test", SPLIT_HELP)
    json: bool = declare_option(False, JSON_HELP)


def run_command(flags: Sequence[str]) -> None:
    inputs, args = parse_arguments("evaluate", [EvaluateInputs, EvaluateConfig], flags)
    dataset = inputs.build_dataset(inputs.dataset_name, inputs.dataset_split)
    models = inputs.model_name_or_path or []
    if models or inputs.starting_model or args.best_of or args.alpaca_eval or args.all_steps:
        result = evaluate(
            models,
            inputs.preference_model,
            dataset,
            args,
            inputs.starting_model,
            inputs.selection_model,
            inputs.reward_funcs,
        )
        print(json.dumps(result) if inputs.json else format_evaluation(result))
        if args.output_dir and not inputs.json:
            print(f"\nThe metrics and report.html are in {args.output_dir}")
    else:
        _run_judge_evaluation(inputs, dataset, args)


def _run_judge_evaluation(inputs: EvaluateInputs, pairs: DataSet, args: EvaluateConfig) -> None:
    if inputs.preference_model is None or inputs.reward_funcs or args.reward_weights:
        raise InputError(
            "without --model_name_or_path, the command evaluates a judge on labelled pairs; give --preference_model, "
            "and neither --reward_funcs nor --reward_weights"
        )
    output_directory = Path(args.output_dir) if args.output_dir else None
    if output_directory:
        require_empty_directory(output_directory)
    result = evaluate_judge(inputs.preference_model, pairs, args)
    print(json.dumps(result) if inputs.json else format_judge_evaluation(result))
    if output_directory:
        write_json(output_directory / "metrics.json", result)
        save_calibration_plot(result, output_directory / "calibration.png")
