"""The `mchf train` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mchf_llm.api.method_trainers import TRAINERS
from mchf_llm.baselines.config import TrainConfig
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.dry_run import estimate_training_run
from mchf_llm.cli.inputs import JUDGE_HELP, REWARD_FUNCS_HELP, TrainingInputs, declare_input
from mchf_llm.config.base import declare_option


@dataclass(kw_only=True)
class TrainInputs(TrainingInputs):
    preference_model: str | None = declare_input(None, f"{JUDGE_HELP} Optional with reward_funcs, and in offline DPO.")
    reward_funcs: list[str] | None = declare_input(None, REWARD_FUNCS_HELP)
    eval_preference_model: str | None = declare_input(None, "A separate judge for the held-out win rate.")
    method: Literal["mchf", "nlhf", "rlhf", "sppo", "dpo", "rloo"] = declare_option("mchf", "The training method.")


def run_command(flags: Sequence[str]) -> None:
    inputs, args = parse_arguments("train", [TrainInputs, TrainConfig], flags)
    if inputs.dry_run:
        TRAINERS[inputs.method].build_targets(args)
        for text in estimate_training_run(vars(inputs), args, inputs.train_dataset, inputs.eval_dataset):
            print(text, end="\n\n", flush=True)
        return
    TRAINERS[inputs.method](
        model=inputs.model_name_or_path,
        preference_model=inputs.preference_model,
        args=args,
        train_dataset=inputs.train_dataset,
        eval_dataset=inputs.eval_dataset,
        eval_preference_model=inputs.eval_preference_model,
        reward_funcs=inputs.reward_funcs,
    ).train()
    if args.process_index == 0:
        print(f"The adapter and report.html are in {args.output_dir}")
