"""Votes of simulated groups. A majority ranks rock first, but paper has the highest Bradley-Terry reward."""

import random
from itertools import combinations

from tests.preference.tasks import FILLER

OPTIONS = ("rock", "paper", "scissors", "")
# The rank of each option, where 0 is best. The last two options tie.
RANKS = {"north": (0, 1, 2, 2), "south": (2, 0, 1, 1), "west": (1, 2, 0, 0)}
ANNOTATOR_GROUPS = ["north"] * 3 + ["south"] * 2


def build_group_votes(seeds, annotator_count=20, annotator_groups=ANNOTATOR_GROUPS, noise=0.0):
    """Return, for each seed, a distinct prompt with one random annotator's vote on each pair of four completions."""
    rows = []
    for seed in seeds:
        generator = random.Random(seed)
        prompt = " ".join(FILLER[seed // len(FILLER) ** position % len(FILLER)] for position in range(4))
        completions = [" ".join([*generator.choices(FILLER, k=2), option]).strip() for option in OPTIONS]
        for pair in combinations(range(len(OPTIONS)), 2):
            (a, b), annotator = generator.sample(pair, 2), generator.randrange(annotator_count)
            group = annotator_groups[annotator % len(annotator_groups)]
            p_a = 0.5 if RANKS[group][a] == RANKS[group][b] else float(RANKS[group][a] < RANKS[group][b])
            if completions[a] != completions[b]:
                texts = {"prompt": prompt, "response_a": completions[a], "response_b": completions[b]}
                label = 1 - p_a if generator.random() < noise else p_a
                rows.append({**texts, "p_a": label, "region": group, "annotator": annotator})
    return rows
