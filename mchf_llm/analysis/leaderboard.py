"""Exact solutions for a file that contains a utility matrix, a win-rate matrix or votes."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mchf_llm.analysis.vote_statistics import VoteAnalysis
from mchf_llm.chain.resampling import compute_total_variation
from mchf_llm.chain.solver import Solution, solve
from mchf_llm.data.columns import ColumnResolver
from mchf_llm.data.matrices import (
    MAX_ITEMS,
    convert_to_utilities,
    convert_to_win_rates,
    is_utility_matrix,
    read_cells,
    read_matrix,
    read_weights,
    reject_pairs,
)
from mchf_llm.data.reading import read_votes
from mchf_llm.data.sources import DataSet, get_file_format
from mchf_llm.data.tables import SNIFF_LINE_COUNT
from mchf_llm.errors import InputError

logger = logging.getLogger(__name__)

INPUTS = ("utility", "win_rates", "votes")


def solve_file(
    file: str | Path | DataSet,
    input: str | None = None,
    reference: str | Path | Sequence[float] | None = None,
    *,
    beta: float = 1.0,
    link: str = "logit",
    tolerance: float = 0.01,
    steps: int = 0,
    resamples: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Solve MCHF, NLHF and RLHF exactly for the items in a file, as `mchf solve` does.

    Args:
        file: A CSV or TSV matrix, or a dataset with the columns `model_a`, `model_b` and `winner`. A `DataSet`
            adds the options for reading votes.
        input: "utility" (`[i, j] > 0` if j beats i), "win_rates" (`[i, j]` is how often i beats j) or "votes".
            By default it is inferred from the content. With "utility" the matrix need not be antisymmetric.
        reference: A positive weight for each item, as a sequence, a comma-separated string, or a CSV file of weights or
            of `name,weight` rows. Defaults to uniform.
        beta: The KL coefficient, by which U is divided.
        link: "logit" (U is the log-odds) or "linear" (U is the win probability minus 1/2).
        tolerance: The total variation from the limit at which the chain counts as converged.
        steps: The number of MCHF and NLHF iterates to include.
        resamples: For votes, the number of bootstrap resamples; 0 skips the intervals and the test for cycles.
            Defaults to 1,000, or down to 100 for many items.
        seed: The seed of the resamples.

    Returns:
        The JSON-serializable result that `mchf solve --json` prints. Its lists are in the order of its "names".
        For a matrix that is not antisymmetric, "nlhf", "nlhf_steps_bound", "exploitability", "cycle" and
        "cycle_utilities" are None.

    Raises:
        InputError: If the file is malformed or ambiguous, or an argument is out of range.
    """
    if input not in (None, *INPUTS):
        raise InputError(f"input is {input!r}; it must be one of {', '.join(INPUTS)}")
    if not 1e-9 <= tolerance < 1:
        raise InputError(f"tolerance is {tolerance}; it must be at least 1e-9 and less than 1")
    for name, value in {"steps": steps, "resamples": resamples, "seed": seed}.items():
        if value is not None and value < 0:
            raise InputError(f"{name} is {value}; it must be at least 0")
    source, analysis = file if isinstance(file, DataSet) else DataSet(file), None
    has_options = not isinstance(source.data, str | Path) or source != DataSet(source.data)
    if has_options and input not in (None, "votes"):
        raise InputError(f"input is {input!r}, but the dataset options apply only to votes; omit them")
    path = Path(str(source)).expanduser()
    if not has_options and input != "votes" and not path.exists():
        raise InputError(f"{source} does not exist; for votes on the Hub, set input to votes")
    if has_options or input == "votes" or (input is None and _contains_votes(path)):
        analysis = VoteAnalysis(read_votes(source), MAX_ITEMS)
        input, names, log_odds = "votes", analysis.names, analysis.log_odds
    else:
        input, names, log_odds = _read_log_odds(path, input, link)

    weights = read_weights(str(reference), names) if isinstance(reference, str | Path) else reference
    is_general = input == "utility" and not torch.equal(log_odds, -log_odds.T)
    if is_general:
        logger.warning(
            "%s is not antisymmetric, so it is solved as a general U, without NLHF. If a 0 in it means a missing "
            "value, leave that cell blank instead.",
            source,
        )
    solver = partial(solve, reference=weights, beta=beta, link=link, antisymmetric=not is_general)
    result = {
        "input": input,
        "link": link,
        "beta": beta,
        "names": names,
        **_summarize_solution(solver(log_odds), tolerance, steps),
    }
    if analysis:
        result["votes"] = analysis.build_report(solver, resamples, seed)
    return _convert_to_json(result)


def _contains_votes(path: Path) -> bool:
    if get_file_format(path) in (".json", ".jsonl", ".ndjson", ".parquet") or path.is_dir():
        return True
    # A header has at least two items and a label, unlike a title such as "Preference".
    rows = (row for _, row in read_cells(path, SNIFF_LINE_COUNT) if sum(map(bool, row)) > 2)
    return any(ColumnResolver().resolve_names(row).keys() & {"winner", "winner_a", "p_a"} for row in rows)


def _read_log_odds(path: Path, input: str | None, link: str) -> tuple[str, list[str], Tensor]:
    matrix = read_matrix(path)
    if len(matrix.names) > MAX_ITEMS:
        raise InputError(f"{path} has {len(matrix.names)} items, and the limit is {MAX_ITEMS}")
    if input == "utility" or (input is None and is_utility_matrix(matrix)):
        return "utility", matrix.names, torch.from_numpy(convert_to_utilities(matrix, require_antisymmetry=not input))
    rates = convert_to_win_rates(matrix, is_declared=input is not None)
    if link == "logit":
        reject_pairs(matrix, rates == 0, "a win rate of 0 has infinite log-odds; pass --link linear, or the votes")
    log_rates = torch.from_numpy(rates).log()
    return "win_rates", matrix.names, log_rates.T - log_rates


def _summarize_solution(solution: Solution, tolerance: float, steps: int) -> dict[str, Any]:
    distributions = {"reference": solution.reference, **solution.laws}
    results = {
        **distributions,
        "first_order": solution.first_order,
        "seminorm": solution.seminorm,
        "cyclic_triples": int(solution.cyclic_triples),
        "contraction_bound": solution.contraction_bound,
        "dobrushin": solution.dobrushin,
        "tolerance": tolerance,
        "steps_needed": solution.steps_needed(tolerance),
        "steps_bound": solution.steps_bound(tolerance),
        "hitting_times": solution.reference @ solution.hitting_times,
        "distances": solution.distances,
        "kl": {name: solution.kl(values) for name, values in distributions.items()},
        "worst_case": {name: solution.worst_case(values) for name, values in distributions.items()},
    }
    if solution.is_antisymmetric:
        cycle = solution.cycle
        results |= {
            "cycle": cycle,
            "cycle_utilities": [solution.utility[i, j] for i, j in zip(cycle, cycle[1:] + cycle[:1], strict=True)],
            "nlhf_steps_bound": solution.nlhf_steps_bound(tolerance),
            "exploitability": {name: solution.exploitability(values) for name, values in distributions.items()},
        }
    else:
        results |= dict.fromkeys(("nlhf", "cycle", "cycle_utilities", "nlhf_steps_bound", "exploitability"))
    if steps:
        iterates = {"mchf": solution.mchf_iterates(steps)}
        if solution.is_antisymmetric:
            iterates["nlhf"] = solution.nlhf_iterates(steps)
        results["iterates"] = iterates
        results["distance_to_limit"] = {
            name: compute_total_variation(trajectory, distributions[name]) for name, trajectory in iterates.items()
        }
    return results


def _convert_to_json(value: Any) -> Any:
    """Convert tensors to lists, and infinity to None."""
    if isinstance(value, Tensor):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _convert_to_json(element) for key, element in value.items()}
    if isinstance(value, list):
        return [_convert_to_json(element) for element in value]
    return None if value == math.inf else value
