"""Warnings about a step whose policy may be far from the exact chain, for the terminal and the HTML report."""

from typing import Any

from mchf_llm.chain.jackknife import MAX_POOL_BIAS
from mchf_llm.data.reasoning import format_reasoning_hint
from mchf_llm.report.result_warnings import MAX_TRUNCATED_FRACTION

# A target is met if the remaining distance is below either bound.
MAX_FIT_DISTANCE = 0.02
MAX_REMAINING_FRACTION = 0.25
MAX_RELATIVE_KL_ERROR = 0.2
MAX_UNFINISHED_REASONING = 0.5


def build_step_warnings(metrics: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """`metrics` is a row of `metrics.jsonl`, and `config` is the run's record of its options."""
    warnings = []
    if (fraction := metrics.get("unfinished_reasoning", 0)) > MAX_UNFINISHED_REASONING:
        warnings.append(
            f"{fraction:.0%} of the completions end inside their reasoning, and have no answer to judge. "
            + format_reasoning_hint(config["max_completion_length"])
        )
    elif (fraction := metrics.get("cut_off", 0)) > MAX_TRUNCATED_FRACTION:
        is_caused_by_training = metrics["reference_cut_off"] <= MAX_TRUNCATED_FRACTION
        warnings.append(
            f"{fraction:.0%} of the completions are truncated ({metrics['reference_cut_off']:.0%} of the reference "
            f"model's), so the judge compares unfinished texts. Raise max_completion_length="
            f"{config['max_completion_length']}{', or set missing_eos_penalty' * is_caused_by_training}."
        )
    if (bias := metrics.get("pool_bias") or 0) > MAX_POOL_BIAS:
        hint = "" if config["proposal"] == "mixture" else ", or set proposal='mixture'"
        warnings.append(
            f"the target may be biased: pool_bias is {bias:.2f}, above {MAX_POOL_BIAS}. "
            f"Raise num_generations={config['num_generations']} or beta{hint}."
        )
    distance, initial_distance = metrics.get("fit_distance", 0), metrics.get("initial_fit_distance", 0)
    if distance > max(MAX_FIT_DISTANCE, MAX_REMAINING_FRACTION * initial_distance):
        hint = (
            f"Raise max_fit_rounds={config['max_fit_rounds']}, or train on more prompts."
            if metrics["fit_rounds"] >= config["max_fit_rounds"]
            else "It stopped falling; train on more prompts, or change learning_rate."
        )
        warnings.append(
            f"the policy did not reach its target: fit_distance is {distance:.3f}, from {initial_distance:.3f} "
            f"before the step. {hint}"
        )
    target_kl = config.get("target_kl")
    if target_kl and "adapter_scale" in metrics and abs(metrics["train_kl"] / target_kl - 1) > MAX_RELATIVE_KL_ERROR:
        hint = " Train on more prompts or steps, or raise learning_rate." * (metrics["train_kl"] < target_kl)
        warnings.append(f"the run missed target_kl={target_kl:g}: train_kl is {metrics['train_kl']:.3g}.{hint}")
    return [f"Step {metrics['step']}: {warning}" for warning in warnings]
