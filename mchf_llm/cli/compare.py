"""The `mchf compare` command."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mchf_llm.baselines.config import TrainConfig
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.inputs import JUDGE_HELP, REWARD_FUNCS_HELP, Inputs, declare_input
from mchf_llm.comparison.config import CompareConfig
from mchf_llm.comparison.runner import compare
from mchf_llm.errors import InputError
from mchf_llm.report.console.evaluation import format_evaluation


@dataclass(kw_only=True)
class CompareInputs(Inputs):
    preference_model: str | None = declare_input(None, JUDGE_HELP)
    reward_funcs: list[str] | None = declare_input(None, REWARD_FUNCS_HELP)
    eval_preference_model: str | None = declare_input(None, "A separate judge for the win rates.")


def run_command(flags: Sequence[str]) -> None:
    classes = [CompareInputs, CompareConfig, TrainConfig]
    inputs, grid, args = parse_arguments("compare", classes, flags)
    # Per-method options are parsed as flags too, to share their validation.
    method_options = {}
    for method, options in (grid.method_settings or {}).items():
        if nested := [name for name, value in options.items() if not isinstance(value, str)]:
            raise InputError(f"in method_settings, {method}'s {nested[0]} must be a single value")
        *_, parsed = parse_arguments(
            "compare", classes, [*flags, *(f"--{name}={value}" for name, value in options.items())]
        )
        method_options[method] = {name: getattr(parsed, name) for name in options}
    result = compare(
        inputs.model_name_or_path,
        inputs.preference_model,
        args,
        inputs.train_dataset,
        inputs.eval_dataset,
        inputs.eval_preference_model,
        replace(grid, method_settings=method_options),
        inputs.reward_funcs,
    )
    print(f"\n{format_evaluation(result)}\n\nThe table, the plots and report.html are in {args.output_dir}")
