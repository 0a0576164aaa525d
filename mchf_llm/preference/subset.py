"""Judging a limited number of each group's ordered pairs, in adaptive rounds, and imputing the rest of its matrix."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mchf_llm.chain.pair_design import PairDesign
from mchf_llm.data.records import Prompt, as_text
from mchf_llm.preference.skipping import collect_skipped_prompts
from mchf_llm.runs.fingerprints import compute_key

# The fraction of a prompt's comparisons that have been selected by the end of each round.
ROUND_FRACTIONS = (0.4, 0.6, 0.8, 1.0)

# Returns the log-odds that the second completion of each pair wins, when the pair is shown in that order.
OrderedPairJudge = Callable[[Sequence[Prompt], Sequence[Sequence[tuple[str, str]]]], list[Tensor]]


def derive_group_seed(prompt: Prompt, completions: Sequence[str]) -> int:
    """It depends only on the texts, so that a reordered, rebatched or resumed call sends the same requests."""
    return int.from_bytes(compute_key([as_text(prompt), sorted(completions)]))


def judge_subsets(
    judge_ordered_pairs: OrderedPairJudge,
    prompts: Sequence[Prompt],
    groups: Sequence[Sequence[str]],
    comparison_count: int,
) -> list[Tensor]:
    """Return the matrix of each group of distinct texts. All prompts share each round's call of the judge."""
    texts = list(map(sorted, groups))
    designs = [
        PairDesign(len(group), derive_group_seed(prompt, group)) for prompt, group in zip(prompts, groups, strict=True)
    ]
    with collect_skipped_prompts() as skipped:
        for total_count in (round(fraction * comparison_count) for fraction in ROUND_FRACTIONS):
            selected = {
                index: [(texts[index][first], texts[index][second]) for first, second in pairs]
                for index, design in enumerate(designs)
                if prompts[index] not in skipped and (pairs := design.select_pairs(total_count))
            }
            results = (
                judge_ordered_pairs([prompts[index] for index in selected], list(selected.values())) if selected else []
            )
            for index, log_odds in zip(selected, results, strict=True):
                designs[index].add_judgments(log_odds.tolist())
    matrices = []
    for prompt, group, sorted_group, design in zip(prompts, groups, texts, designs, strict=True):
        positions = torch.tensor(list(map(sorted_group.index, group)))
        matrix = torch.from_numpy(design.estimate_log_odds())[positions[:, None], positions]
        matrices.append(torch.zeros_like(matrix) if prompt in skipped else matrix)
    return matrices
