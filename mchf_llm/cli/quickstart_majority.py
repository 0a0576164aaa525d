"""`mchf quickstart --task majority`: label sampled pairs, learn U, and compare MCHF with reward-based baselines."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mchf_llm.api.loading import resolve_model
from mchf_llm.api.method_trainers import TRAINERS
from mchf_llm.api.preference_trainer import PreferenceTrainer
from mchf_llm.cli.train_preference import train_and_report
from mchf_llm.data.records import as_messages
from mchf_llm.errors import InputError
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.reference import ReferenceModel
from mchf_llm.preference.config import PreferenceConfig
from mchf_llm.quickstart.majority.baselines import BASELINES
from mchf_llm.quickstart.majority.pairs import sample_labelled_pairs
from mchf_llm.quickstart.majority.prompts import build_prompts
from mchf_llm.quickstart.majority.results import estimate_vote, measure_distribution, solve_exact_distributions
from mchf_llm.quickstart.majority.voters import MAJORITY_CHOICE, OUTCOMES, VOTERS
from mchf_llm.report.console.text import format_table
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.runs.directory import TRAINING_FILE, RunDirectory, require_empty_directory
from mchf_llm.training.config import MCHFConfig
from mchf_llm.utils.atomic_io import write_json

# U must be accurate to a fraction of beta. The labels are exact, so no prompt is held out for calibration.
PREFERENCE_RECIPE: dict[str, Any] = {
    "learning_rate": 2e-4, "num_train_epochs": 6, "per_device_train_batch_size": 12, "validation_fraction": 0.0,
}  # fmt: skip
RESULTS_FILE = "results.json"


def run_majority_task(model: str, backbone: str, baselines: Sequence[str], eval_split: str, args: MCHFConfig) -> None:
    _validate_options(baselines, args)
    directory = Path(args.output_dir)
    preference_path = RunDirectory(directory).preference_path
    if not (preference_path / TRAINING_FILE).exists():
        require_empty_directory(directory, allowed=[preference_path.name])
    train_prompts, eval_prompts = build_prompts("train"), build_prompts(eval_split)

    print(f'1. Labelling sampled pairs for prompts such as "{as_messages(train_prompts[0])[-1]["content"]}"')
    print("   Three voters rank blue > red > other, and two rank red > other > blue.")
    reference = _load_reference(model, args)
    pairs = sample_labelled_pairs(reference, train_prompts, args.seed)
    exact = solve_exact_distributions(reference, eval_prompts, args)
    del reference

    print("\n2. Training a preference model on the pairs.")
    shared: dict[str, Any] = {"seed": args.seed, "use_cpu": args.use_cpu, "disable_tqdm": args.disable_tqdm}
    train_and_report(
        PreferenceTrainer(backbone, PreferenceConfig(str(preference_path), **shared, **PREFERENCE_RECIPE), pairs)
    )

    runs = {"mchf": ("MCHF", "mchf", replace(args, output_dir=str(directory / "mchf")))}  # type: ignore[call-arg]
    for name in baselines:
        runs[name] = (
            BASELINES[name].label,
            BASELINES[name].method,
            BASELINES[name].build_config(args, directory / name),
        )
    completions, kls, eval_rows = {}, {}, [{"prompt": prompt} for prompt in eval_prompts]
    for number, (name, (label, method, config)) in enumerate(runs.items(), 3):
        print(f"\n{number}. Training {label}. The voters judge it against the reference model.")
        # Offline DPO reads the labels. The other methods read only the prompts, and query the preference model.
        metrics = TRAINERS[method](
            model, preference_path, config, pairs, eval_rows, eval_preference_model=VOTERS
        ).train()
        completions[name] = CompletionSet.read(RunDirectory(config.output_dir).get_completions_path(len(metrics)))
        kls[name] = metrics[-1]["kl"]

    completions = {
        "reference": CompletionSet.read(RunDirectory(directory / "mchf").get_completions_path(0))
    } | completions
    results = {
        "eval_split": eval_split,
        "exact": exact,
        "sampled": {name: measure_distribution(samples) for name, samples in completions.items()},
        "kl": kls,
        "votes": {
            name: estimate_vote(completions["mchf"], samples, args)
            for name, samples in completions.items()
            if name != "mchf"
        },
    }
    write_json(directory / RESULTS_FILE, results)
    print(f"\nOn {len(eval_prompts)} {eval_split} prompts, where the majority's choice is {MAJORITY_CHOICE}:\n")
    print(_format_results(results))
    print("\nThe last column is the voters' head-to-head vote, with a 95% interval. A tie counts as half.")
    print(f"{RESULTS_FILE} and each method's adapter are in {directory}")


def _validate_options(baselines: Sequence[str], args: MCHFConfig) -> None:
    if unknown := [name for name in baselines if name not in BASELINES]:
        raise InputError(f"baselines names {unknown[0]!r}; each must be one of {', '.join(BASELINES)}")
    for name in ("kernel_steps", "stop_kl", "target_kl", "load_best_model_at_end"):
        if (value := getattr(args, name)) != getattr(MCHFConfig, name):
            raise InputError(
                f"task 'majority' solves num_markov_steps steps of the chain at a fixed beta; remove {name}={value}"
            )


def _load_reference(model: str, args: MCHFConfig) -> Policy:
    reference = ReferenceModel(resolve_model(model, args), args.dtype)
    reference.configure_chat_template(TemplateOptions.from_config(args), args.template_date)
    return Policy.from_config(reference.model.to(args.device), reference.tokenizer, args)


def _format_results(results: dict[str, Any]) -> str:
    def format_row(label: str, distribution: dict[str, float], name: str | None = None) -> list[str]:
        kl, vote = results["kl"].get(name), results["votes"].get(name)
        return [
            label,
            *(f"{distribution[outcome]:.2f}" for outcome in OUTCOMES),
            "" if kl is None else f"{kl:.2f}",
            "{win_rate:.3f} [{win_rate_low:.3f}, {win_rate_high:.3f}]".format(**vote) if vote else "",
        ]

    labels = {"reference": "Reference model", "mchf": "MCHF"} | {name: row.label for name, row in BASELINES.items()}
    return format_table([
        ["", *OUTCOMES, "KL", "MCHF's win rate against it"],
        *(format_row(labels[name], distribution, name) for name, distribution in results["sampled"].items()),
        format_row("Exact chain", results["exact"]["mchf"]),
        format_row("Exact reward optimum", results["exact"]["rlhf"]),
    ])  # fmt: skip
