"""The chain at inference time: each step resamples one of the candidates of all steps by weight."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from mchf_llm.chain.links import compute_utility
from mchf_llm.chain.resampling import compute_effective_sample_size, estimate_resampling_bias, sample_categorical
from mchf_llm.data.records import Prompt
from mchf_llm.errors import InputError
from mchf_llm.evaluation.config import SampleConfig
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.skipping import collect_skipped_prompts
from mchf_llm.utils.distributed import iterate_rank_shards
from mchf_llm.utils.seeding import Stream, derive_seed

logger = logging.getLogger(__name__)


class Move(NamedTuple):
    """One transition of a `Chain`.

    Args:
        text: The selected completion.
        finished: Whether the completion ended with a stop token, outside its reasoning.
        log_odds: The judge's log-odds for `text` over the previous completion.
        ess: The effective sample size of the candidates' weights, from 1 to `num_markov_steps * num_generations`.
        bias: An estimated bound on the total variation between this transition and the exact kernel.
    """

    text: str
    finished: bool
    log_odds: float
    ess: float
    bias: float


class Chain(NamedTuple):
    """One trajectory of the Markov chain over completions, as returned by `sample`.

    Args:
        prompt: The prompt, as text or as a list of messages.
        start: The initial completion: `SampleConfig.start`, or else a sample of the model.
        moves: The transitions, one for each Markov step.
    """

    prompt: Prompt
    start: str
    moves: list[Move]

    @property
    def text(self) -> str:
        """The last completion of the trajectory."""
        return self.moves[-1].text if self.moves else self.start

    @property
    def bias(self) -> float:
        """An estimated bound on the total variation between the distribution of `text` and the exact chain's."""
        return min(1.0, sum(move.bias for move in self.moves))


def sample_chains(
    policy: Policy, judge: PreferenceModel, prompts: Sequence[EncodedPrompt], args: SampleConfig
) -> list[Chain]:
    """Chains whose prompt the judge declines are excluded: their transitions would be uniform."""
    prompts = [prompt for prompt in prompts for _ in range(args.num_chains)]
    # Candidates do not depend on the current completion, so every step can use those of all steps.
    samples_per_chain = args.num_markov_steps * args.num_generations + (args.start is None)
    batch_size = policy.count_prompts_per_batch([prompt.ids for prompt in prompts], samples_per_chain)
    chains: list[Chain] = []
    with collect_skipped_prompts() as skipped:
        for shard in iterate_rank_shards(args, "Sampling and judging", len(prompts), batch_size):
            chains += _sample_batch(policy, judge, prompts, shard, samples_per_chain, args)
    judged = [chain for chain in chains if chain.prompt not in skipped]
    if skipped and not judged:
        raise InputError("the judge declined every prompt; use other prompts or another preference_model")
    if skipped:
        logger.warning(
            "Excluded %d of %d chains, whose prompts the judge declined.", len(chains) - len(judged), len(chains)
        )
    return judged


def _sample_batch(
    policy: Policy,
    judge: PreferenceModel,
    prompts: Sequence[EncodedPrompt],
    shard: Sequence[int],
    samples_per_chain: int,
    args: SampleConfig,
) -> list[Chain]:
    seeds = [derive_seed(args.seed, Stream.WALK, prompt=index) for index in shard]
    samples = policy.generate([prompts[index].ids for index in shard], samples_per_chain, seeds)
    decoded = [
        policy.decoder.decode_group(*prompts[index], [sample.ids for sample in group])
        for index, group in zip(shard, samples, strict=True)
    ]
    starts = [group.texts[-1] if args.start is None else args.start for group in decoded]
    chains = [Chain(prompts[index].source, start, []) for index, start in zip(shard, starts, strict=True)]
    texts = [group.texts[: args.num_markov_steps * args.num_generations] for group in decoded]
    for step in range(args.num_markov_steps):
        pairs = [[(chain.text, text) for text in group] for chain, group in zip(chains, texts, strict=True)]
        log_odds = torch.stack(judge.pair_utilities([chain.prompt for chain in chains], pairs))
        weights = compute_utility(log_odds, args.link, args.beta).softmax(-1)
        uniforms = [np.random.default_rng(derive_seed(args.seed, Stream.MOVES, step, i)).random() for i in shard]
        ess, biases = compute_effective_sample_size(weights).tolist(), estimate_resampling_bias(weights).tolist()
        selections = sample_categorical(weights, torch.tensor(uniforms, dtype=torch.float64)).tolist()
        for row, selected in enumerate(selections):
            text, finished = pairs[row][selected][1], decoded[row].finished[selected]
            chains[row].moves.append(Move(text, finished, float(log_odds[row, selected]), ess[row], biases[row]))
    return chains
