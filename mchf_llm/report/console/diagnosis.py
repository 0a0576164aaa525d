"""Format the result of `mchf diagnose`."""

from statistics import fmean
from typing import Any

from mchf_llm.analysis.diagnosis import MIN_PROMPT_FRACTION, TV_TOLERANCE
from mchf_llm.data.records import as_text
from mchf_llm.report.console.text import format_count, format_paragraph, format_table, truncate_text

LIMIT_DESCRIPTIONS = {
    "pool_bias": "A smaller beta would bias the target, unless you raise num_generations.",
    "ess": "A smaller beta would put the weight on too few completions, unless you raise num_generations.",
    "kl": "A smaller beta would barely change the target.",
}


def format_diagnosis(result: dict[str, Any]) -> str:
    return "\n\n".join([
        f"{result['prompts']} prompts, {result['num_generations']} completions each; link {result['link']}",
        _format_percentiles(result),
        *map(_format_cycle, result["cycles"]),
        _format_majority(result["majority"]),
        *map(_format_disagreement, result["majority"]["examples"]),
        _format_length_bias(result["length"]),
        _format_predictions(result),
        _format_conclusion(result),
        _format_recommendation(result["recommendation"]),
    ])  # fmt: skip


def _format_percentiles(result: dict[str, Any]) -> str:
    metrics = {"seminorm of U, before beta": result["seminorm"], "reward range": result["reward_range"]}
    for pair, percentiles in result["distances"].items():
        metrics[f"{pair.upper().replace('_', ' to ')} at beta {result['beta']:g}"] = percentiles
    rows = [[label, *(f"{value:z.3f}" for value in percentiles.values())] for label, percentiles in metrics.items()]
    note = f"Distances are in total variation. {result['cyclic_triples']:.2%} of completion triples are cyclic."
    return format_table([["over prompts", *result["seminorm"]], *rows]) + "\n" + note


def _format_cycle(cycle: dict[str, Any]) -> str:
    title = f"A cycle of mean {fmean(cycle['utilities']):.3f}, with each completion's U over the previous one:"
    utilities = cycle["utilities"][-1:] + cycle["utilities"][:-1]
    completions = [
        format_paragraph(truncate_text(text), f"  {utility:+6.2f}  ")
        for text, utility in zip(cycle["answers"], utilities, strict=True)
    ]
    return "\n".join(
        [format_paragraph(title), format_paragraph(truncate_text(as_text(cycle["prompt"])), "  prompt  "), *completions]
    )


def _format_majority(majority: dict[str, Any]) -> str:
    text = (
        "The majority's choice, a completion that loses to no other, differs from the reward's on "
        "{differs_from_reward:.0%} of prompts."
    )
    if majority["no_majority_choice"]:
        text += " On another {no_majority_choice:.0%}, a cycle leaves no such completion."
    return format_paragraph(text.format(**majority))


def _format_disagreement(example: dict[str, Any]) -> str:
    texts = {
        "prompt": as_text(example["prompt"]),
        "majority": example["majority_choice"],
        "reward": example["reward_choice"],
    }
    return "\n".join([
        f"The majority's choice beats the reward's with probability {example['win_probability']:.2f}:",
        *(format_paragraph(truncate_text(text), f"  {label:<8}  ") for label, text in texts.items()),
    ])  # fmt: skip


def _format_recommendation(recommendation: dict[str, Any] | None) -> str:
    if recommendation is None:
        return "No beta is recommended: on these completions, MCHF stays close to the reference model."
    text = (
        "Recommended: --beta {beta:g}, or --target_kl {target_kl:g}, which is its predicted KL. At K = "
        "{num_generations}, the effective sample size is then {ess:.1f} and the pool bias {pool_bias:.2f}. "
    )
    return format_paragraph(text.format(**recommendation) + LIMIT_DESCRIPTIONS[recommendation["limit"]])


def _format_length_bias(length: dict[str, Any]) -> str:
    if length["correlation"] is None:
        return "Length bias: not measurable, because no prompt's completions differ in both length and U."
    return format_paragraph(
        "Length bias: the longer completion wins {longer_wins:.0%} of pairs, and the correlation of U with the length "
        "difference is {correlation:+.2f}. The mean length is {reference:.1f} tokens under the reference model, "
        "{mchf:.1f} under MCHF, {nlhf:.1f} under NLHF and {rlhf:.1f} under RLHF.".format(**length)
    )


def _format_predictions(result: dict[str, Any]) -> str:
    pool_sizes = [f"K = {pool['num_generations']}" for pool in result["betas"][0]["pools"]]
    rows = [["beta", "KL", "steps", "near RLHF", *pool_sizes]]
    for row in result["betas"]:
        pools = [f"{pool['ess']:.1f} / {pool['pool_bias']:.2f}" for pool in row["pools"]]
        steps = format_count(row["steps_needed"])
        rows.append([f"{row['beta']:g}", f"{row['kl']:.2f}", steps, f"{row['near_reward']:.0%}", *pools])
    legend = (
        f"Predictions for MCHF: the KL of its stationary distribution; the steps that bring "
        f"{MIN_PROMPT_FRACTION:.0%} of prompts within {TV_TOLERANCE} of it; the fraction of prompts on which it and "
        f"NLHF are both within {TV_TOLERANCE} of RLHF; and for each K, the first step's effective sample size / "
        "pool bias."
    )
    return format_paragraph(legend) + "\n" + format_table(rows)


def _format_conclusion(result: dict[str, Any]) -> str:
    beta = result["beta"]
    prediction = next(row for row in result["betas"] if row["beta"] == beta)
    fraction = prediction["near_reward"]
    evidence = f"At beta {beta:g}, MCHF and NLHF are within {TV_TOLERANCE} of RLHF on {fraction:.0%} of prompts."
    if not result["reward_is_enough"]:
        return format_paragraph(f"Conclusion: a reward is not enough here. {evidence}")
    lower_betas = [row["beta"] for row in result["betas"] if row["beta"] < beta and not row["reward_is_enough"]]
    caveat = f" At beta {lower_betas[0]:g} it would not be enough." if lower_betas else ""
    if prediction["steps_needed"] == 0:
        caveat += " But at this beta the judge barely distinguishes the completions, so training would change little."
    return format_paragraph(f"Conclusion: a reward is enough here. {evidence}{caveat}")
