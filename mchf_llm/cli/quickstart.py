"""The `mchf quickstart` command: train a preference model on bundled pairs, align a model to it, and evaluate."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mchf_llm.api.preference_trainer import PreferenceTrainer
from mchf_llm.api.trainers import MCHFTrainer
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.inputs import declare_input
from mchf_llm.cli.quickstart_majority import RESULTS_FILE, run_majority_task
from mchf_llm.cli.train_preference import train_and_report
from mchf_llm.config.base import declare_option
from mchf_llm.data.records import as_text
from mchf_llm.errors import InputError
from mchf_llm.preference.config import PreferenceConfig
from mchf_llm.quickstart import DIRECTORY
from mchf_llm.quickstart.majority.baselines import BASELINES, DEFAULT_BASELINES
from mchf_llm.quickstart.raters import MAJORITY
from mchf_llm.report.console.text import format_completion
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.runs.directory import TRAINING_FILE, RunDirectory, require_empty_directory
from mchf_llm.runs.selection import find_result_step
from mchf_llm.training.config import MCHFConfig
from mchf_llm.utils.atomic_io import read_json

PREFERENCE_RECIPE: dict[str, Any] = {"learning_rate": 2e-4, "num_train_epochs": 2, "per_device_train_batch_size": 20}
EXAMPLE_COUNT = 5


@dataclass
class QuickstartInputs:
    model_name_or_path: str = declare_input(None, "The model to align. Default: SmolLM2-135M-Instruct.")
    preference_backbone: str = declare_input(
        "sentence-transformers/all-MiniLM-L6-v2", "The backbone of the preference model."
    )
    task: Literal["raters", "majority"] = declare_option(
        "raters",
        "Align to three raters of free text, or compare MCHF with baselines where a reward overrules a majority.",
    )
    baselines: list[str] | None = declare_option(
        None, f"For the majority task, any of {', '.join(BASELINES)}. Default: {' '.join(DEFAULT_BASELINES)}."
    )
    eval_split: Literal["test", "validation"] = declare_option("test", "The majority task's evaluation prompts.")


def run_command(flags: Sequence[str]) -> None:
    inputs, args = _parse_flags(flags, "mchf.yaml", _choose_output_directory("runs/quickstart", "report.html"))
    if inputs.task == "majority":
        inputs, args = _parse_flags(flags, "majority.yaml", _choose_output_directory("runs/majority", RESULTS_FILE))
        baselines = inputs.baselines or DEFAULT_BASELINES
        run_majority_task(inputs.model_name_or_path, inputs.preference_backbone, baselines, inputs.eval_split, args)
    elif inputs.baselines or inputs.eval_split != "test":
        raise InputError(f"baselines and eval_split need --task majority, but task is {inputs.task!r}")
    else:
        _run_raters_task(inputs, args)


def _parse_flags(flags: Sequence[str], recipe_name: str, output_directory: str) -> tuple[Any, ...]:
    flags = ["--output_dir", output_directory, *flags]
    return parse_arguments("quickstart", [QuickstartInputs, MCHFConfig], flags, DIRECTORY / recipe_name)


def _run_raters_task(inputs: QuickstartInputs, args: MCHFConfig) -> None:
    run = RunDirectory(args.output_dir)
    if not run.record_path.exists():
        require_empty_directory(run.path, allowed=[run.preference_path.name])

    print(
        "1. Training a preference model on pairs labelled by three rule-based raters: relevance, brevity, simplicity."
    )
    preference_args = PreferenceConfig(
        str(run.preference_path),
        seed=args.seed,
        use_cpu=args.use_cpu,
        disable_tqdm=args.disable_tqdm,
        **PREFERENCE_RECIPE,
    )
    train_and_report(PreferenceTrainer(inputs.preference_backbone, preference_args, DIRECTORY / "pairs.jsonl"))

    print("\n2. Running Markov steps against the preference model. The raters judge the held-out prompts.")
    trainer = MCHFTrainer(
        model=inputs.model_name_or_path,
        preference_model=run.preference_path,
        args=args,
        train_dataset=DIRECTORY / "prompts_train.jsonl",
        eval_dataset=DIRECTORY / "prompts_test.jsonl",
        eval_preference_model=MAJORITY,
    )
    trainer.train()

    print(f"\n3. The first completion of each of the first {EXAMPLE_COUNT} held-out prompts.")
    before, after = (
        CompletionSet.read(run.get_completions_path(0)),
        CompletionSet.read(run.get_completions_path(find_result_step(run))),
    )
    for index, prompt in enumerate(before.prompts[:EXAMPLE_COUNT]):
        print(f"\n{as_text(prompt)}")
        for label, completion in (("  before: ", before.groups[index][0]), ("  after:  ", after.groups[index][0])):
            print(format_completion(completion.text, completion.finished, label))
    print(f"\nThe adapter and report.html are in {run.path}")


def _choose_output_directory(prefix: str, last_file: str) -> str:
    """Return an unused directory, or that of an interrupted quickstart, which has no `last_file` yet."""
    names = itertools.chain([prefix], (f"{prefix}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not Path(name).exists() or _is_interrupted(RunDirectory(name), last_file))


def _is_interrupted(run: RunDirectory, last_file: str) -> bool:
    record = run.preference_path / TRAINING_FILE
    return record.exists() and "plan" in read_json(record) and not (run.path / last_file).exists()
