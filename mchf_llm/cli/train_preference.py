"""The `mchf train-preference` command."""

from collections.abc import Sequence

from mchf_llm.api.preference_trainer import PreferenceTrainer
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.dry_run import estimate_preference_run
from mchf_llm.cli.inputs import TrainingInputs
from mchf_llm.preference.config import PreferenceConfig
from mchf_llm.report.console.groups import format_group_accuracies
from mchf_llm.report.console.judge import format_judge_metrics


def run_command(flags: Sequence[str]) -> None:
    inputs, args = parse_arguments("train-preference", [TrainingInputs, PreferenceConfig], flags)
    if inputs.dry_run:
        print(estimate_preference_run(vars(inputs), args, inputs.train_dataset))
        return
    train_and_report(PreferenceTrainer(inputs.model_name_or_path, args, inputs.train_dataset, inputs.eval_dataset))


def train_and_report(trainer: PreferenceTrainer) -> None:
    metrics = trainer.train()
    if trainer.args.process_index == 0:
        if "eval_pairs" in metrics:
            print(f"On {metrics['eval_pairs']} held-out pairs: {format_judge_metrics(metrics)}")
        if "initial_eval_log_loss" in metrics:
            initial_metrics = {
                name.removeprefix("initial_"): metrics[name] for name in metrics if "initial_eval" in name
            }
            print(f"Before this training, on the same pairs: {format_judge_metrics(initial_metrics)}")
        if trainer.args.voter_column:
            print(f"Each group's head, on that group's own votes:\n{format_group_accuracies(metrics)}")
        print(f"The preference model is in {trainer.args.output_dir}")
