"""Samples completions of the training prompts, and labels their pairs with the voters' votes."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from mchf_llm.data.chat import encode_prompts
from mchf_llm.data.records import Prompt
from mchf_llm.policy.policy import Policy
from mchf_llm.quickstart.majority.voters import VOTERS
from mchf_llm.utils.seeding import Stream, derive_seed

COMPLETIONS_PER_PROMPT = 8


def sample_labelled_pairs(reference: Policy, prompts: Sequence[Prompt], seed: int) -> list[dict[str, Any]]:
    """Return a dataset row for each two samples of a prompt that differ. `p_a` is the smoothed fraction of votes."""
    seeds = [derive_seed(seed, Stream.POOL, 0, index) for index in range(len(prompts))]
    samples = reference.generate(encode_prompts(reference.tokenizer, prompts), COMPLETIONS_PER_PROMPT, seeds)
    rows = []
    for prompt, group in zip(prompts, samples, strict=True):
        texts = [reference.decode(sample.ids) for sample in group]
        fractions = VOTERS.utilities(prompt, texts).sigmoid()
        rows += [
            {"prompt": prompt, "response_a": texts[a], "response_b": texts[b], "p_a": float(fractions[b, a])}
            for a, b in combinations(range(len(texts)), 2)
            if texts[a] != texts[b]
        ]
    return rows
