"""Format the result of `mchf solve`."""

import math
from typing import Any

from mchf_llm.report.console.text import format_count, format_paragraph, format_table, sanitize_line

METHODS = ("mchf", "nlhf", "rlhf")
INPUT_LABELS = {"utility": "a utility matrix", "win_rates": "a table of win rates", "votes": "votes"}
METRIC_LABELS = {"kl": "KL to reference", "exploitability": "exploitability", "worst_case": "worst-case U"}
MAX_LISTED_PAIRS = 5


def format_leaderboard(result: dict[str, Any]) -> str:
    source = INPUT_LABELS[result["input"]]
    title = f"{len(result['names'])} items from {source}; link {result['link']}, beta {result['beta']:g}"
    seminorm = _format_general_seminorm(result) if result["nlhf"] is None else _format_cycle(result)
    sections = [title, _format_distributions(result), seminorm, _format_convergence(result)]
    if "distance_to_limit" in result:
        distances = zip(*result["distance_to_limit"].values(), strict=True)
        rows = [[str(step), *(f"{distance:.4f}" for distance in pair)] for step, pair in enumerate(distances)]
        header = ["step", *(f"{method.upper()} to its limit" for method in result["distance_to_limit"])]
        sections.append(format_table([header, *rows]))
    if "votes" in result:
        sections.append(_format_votes(result["votes"], result["names"]))
    return "\n\n".join(sections)


def _format_distributions(result: dict[str, Any]) -> str:
    intervals = result.get("votes", {}).get("intervals")
    methods = [method for method in METHODS if result[method] is not None]

    def format_probability(method: str, item: int) -> str:
        interval = " [{:.3f}, {:.3f}]".format(*intervals[method][item]) if intervals else ""
        return f"{result[method][item]:.4f}{interval}"

    rows = [["item", *map(str.upper, methods), "reference", "hitting time"]]
    for item in sorted(range(len(result["names"])), key=lambda item: -result["mchf"][item]):
        probabilities = [*(format_probability(method, item) for method in methods), f"{result['reference'][item]:.4f}"]
        rows.append([sanitize_line(result["names"][item]), *probabilities, format_count(result["hitting_times"][item])])
    rows.append([""] * len(rows[0]))
    for key, label in METRIC_LABELS.items():
        if result[key] is not None:
            rows.append([label, *(f"{result[key][name]:z.4f}" for name in (*methods, "reference")), ""])
    return format_table(rows)


def _format_cycle(result: dict[str, Any]) -> str:
    names, cycle = result["names"], result["cycle"]
    if not cycle:
        return "Seminorm 0: U is a reward, and the three methods agree."
    edges = zip(cycle[1:] + cycle[:1], result["cycle_utilities"], strict=True)
    path = names[cycle[0]] + "".join(f" -> {names[item]} ({utility:+.3f})" for item, utility in edges)
    distances = [f"{pair.upper().replace('_', ' to ')} {value:.4f}" for pair, value in result["distances"].items()]
    is_cycle = min(result["cycle_utilities"]) > 0
    path_name = "the strongest cycle" if is_cycle else "this closed path"
    return "\n".join([
        f"Seminorm {result['seminorm']:.4f}, the mean of U on {path_name} (each item's U over the previous):",
        format_paragraph(path, "  "),
        *([] if is_cycle else ["It is not a preference cycle, because U is not positive on every edge."]),
        f"{result['cyclic_triples']:,} of {math.comb(len(names), 3):,} item triples form a preference cycle.",
        f"Total variation: {', '.join(distances)}.",
    ])  # fmt: skip


def _format_general_seminorm(result: dict[str, Any]) -> str:
    return format_paragraph(
        f"Seminorm {result['seminorm']:.4f}, the distance from U to the nearest g(x) + f(y). U is not antisymmetric, "
        f"so NLHF is omitted. Total variation: MCHF to RLHF {result['distances']['mchf_rlhf']:.4f}."
    )


def _format_convergence(result: dict[str, Any]) -> str:
    nlhf_bound = f"; for NLHF's mirror descent: {format_count(result['nlhf_steps_bound'])}" if result["nlhf"] else ""
    return format_paragraph(
        f"A Markov step multiplies distances by at most {result['dobrushin']:.4f} (the seminorm's bound is "
        f"{result['contraction_bound']:.4f}). Steps to converge within {result['tolerance']:g} of the limit: "
        f"{format_count(result['steps_needed'])} (bound: {format_count(result['steps_bound'])}{nlhf_bound})."
    )


def _format_votes(votes: dict[str, Any], names: list[str]) -> str:
    def format_pairs(key: str, separator: str) -> str:
        pairs = [f"{names[i]} {separator} {names[j]}" for i, j in votes[key][:MAX_LISTED_PAIRS]]
        return f"{len(votes[key])} ({', '.join(pairs)}{', ...' if len(votes[key]) > MAX_LISTED_PAIRS else ''})"

    lines = [f"{votes['count']:,} votes, including {votes['ties']:,} ties, which count as half a win for each item."]
    if votes["self_votes"]:
        lines.append(f"Excluded: {votes['self_votes']:,} votes between an item and itself.")
    if votes["never_compared"]:
        pairs = format_pairs("never_compared", "and")
        lines.append(f"Pairs never compared: {pairs}. Their odds are imputed from the Bradley-Terry fit.")
    if votes["unanimous"]:
        pairs = format_pairs("unanimous", "over")
        lines.append(f"Unanimous pairs: {pairs}. One pseudo-vote, split according to the fit, keeps U finite.")
    if votes["resamples"]:
        relation = "exceed" if votes["exceeds_noise"] else "do not exceed"
        units = f"{votes['questions']:,} questions" if votes["questions"] else "votes, assumed independent"
        lines += [
            f"Brackets show 95% confidence intervals from {votes['resamples']:,} resamples of the {units}.",
            f"The cycles {relation} the sampling noise expected under Bradley-Terry (p = {votes['p_value']:.3f}). "
            "Noise alone gives a seminorm of {:.3f} to {:.3f}.".format(*votes["noise_seminorm"]),
        ]
    return "\n".join(map(format_paragraph, lines))
