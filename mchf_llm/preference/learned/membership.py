"""The group of each voter during training: given by `group_column`, or inferred from the annotators' votes."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from mchf_llm.data.columns import format_names
from mchf_llm.data.records import Comparison, get_voter
from mchf_llm.errors import InputError
from mchf_llm.preference.config import MAX_GROUP_COUNT, PreferenceConfig
from mchf_llm.preference.metrics import get_label_probabilities
from mchf_llm.utils.atomic_io import write_text

# Random logits give each head another sample of the annotators. Equal ones would be a saddle point.
INITIAL_LOGIT_STD = 0.5
EM_ITERATION_COUNT = 100


class Membership(nn.Module):
    """`logits` is voters × groups, and `group_weights` maps each group's name to its fraction of the population."""

    def __init__(
        self, voters: Sequence[str], logits: Tensor, group_weights: dict[str, float], is_learned: bool
    ) -> None:
        super().__init__()
        self.voter_indices = {voter: index for index, voter in enumerate(voters)}
        self.group_weights, self.is_learned, self.learns_weights = group_weights, is_learned, is_learned
        # Known groups have logits of -inf, which must stay out of the trainer's check for non-finite parameters.
        self.logits = nn.Parameter(logits) if is_learned else nn.Buffer(logits)

    def get_indices(self, comparisons: Sequence[Comparison]) -> Tensor:
        """Return the row of each pair's voter in `logits`, or -1 for a voter without training pairs."""
        return torch.tensor([self.voter_indices.get(get_voter(pair), -1) for pair in comparisons])

    def compute_log_probs(self, comparisons: Sequence[Comparison]) -> Tensor:
        """Return the (pairs, groups) log-probabilities of each voter's group. A new voter gets the population's."""
        indices = self.get_indices(comparisons).to(self.logits.device)
        population = self.logits.new_tensor(list(self.group_weights.values())).log()
        return torch.where(indices[:, None] >= 0, self.logits[indices], population).float().log_softmax(-1)

    @torch.no_grad()
    def infer_posterior(self, comparisons: Sequence[Comparison], group_log_odds: Tensor) -> None:
        """Set the group weights by expectation-maximization with fixed heads, and the logits to the posterior."""
        labels = get_label_probabilities(comparisons)[:, None].expand_as(group_log_odds)
        losses = binary_cross_entropy_with_logits(group_log_odds, labels, reduction="none")
        log_likelihoods = torch.zeros(self.logits.shape).index_add(0, self.get_indices(comparisons), -losses)
        weights = torch.tensor(list(self.group_weights.values()))
        if self.learns_weights:
            weights = self._estimate_weights(log_likelihoods)
            self.group_weights = dict(zip(self.group_weights, weights.tolist(), strict=True))
        self.logits.copy_(log_likelihoods + weights.log())

    def _estimate_weights(self, log_likelihoods: Tensor) -> Tensor:
        weights = torch.ones(len(self.group_weights))
        for _ in range(EM_ITERATION_COUNT):
            # Half an extra annotator keeps an unused group's weight above 0.
            counts = (log_likelihoods + weights.log()).softmax(-1).sum(0) + 0.5
            weights = counts / counts.sum()
        return weights

    def write_annotators(self, path: Path) -> None:
        """Write each annotator's most probable group as JSON Lines."""
        names, (probabilities, indices) = list(self.group_weights), self.logits.detach().softmax(-1).max(-1)
        rows = zip(self.voter_indices, indices.tolist(), probabilities.tolist(), strict=True)
        records = ({"annotator": voter, "group": names[index], "probability": p} for voter, index, p in rows)
        write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def build_membership(
    train_pairs: Sequence[Comparison], args: PreferenceConfig, initial_weights: dict[str, float] | None = None
) -> Membership | None:
    """Return None if `args` asks for no groups. `initial_weights` are the groups of a model that is continued."""
    if args.voter_column is None:
        return None
    vote_counts = Counter(map(get_voter, train_pairs))
    voters = sorted(vote_counts)
    if initial_weights:
        return _continue_membership(voters, initial_weights, args)
    if args.num_groups is None:
        group_weights = _compute_group_weights({voter: vote_counts[voter] for voter in voters}, args)
        return Membership(voters, torch.eye(len(voters)).log(), group_weights, is_learned=False)
    if len(voters) < args.num_groups or max(vote_counts.values()) < 2:
        raise InputError(
            f"num_groups={args.num_groups} needs at least as many annotators, with several votes each, but "
            f"annotator_column={args.annotator_column!r} has {len(voters):,} in {len(train_pairs):,} training pairs"
        )
    logits = torch.randn(len(voters), args.num_groups, generator=torch.Generator().manual_seed(args.seed))
    group_weights = {f"group {index + 1}": 1 / args.num_groups for index in range(args.num_groups)}
    return Membership(voters, INITIAL_LOGIT_STD * logits, group_weights, is_learned=True)


def _continue_membership(voters: list[str], initial_weights: dict[str, float], args: PreferenceConfig) -> Membership:
    """New votes may come from a few voters, so they neither remove a group nor change its weight."""
    prefix = f"the model to continue from has the groups {format_names(initial_weights)}"
    if args.num_groups is not None:
        if args.num_groups != len(initial_weights):
            raise InputError(f"num_groups is {args.num_groups}, but {prefix}; set it to {len(initial_weights)}")
        logits = torch.tensor(list(initial_weights.values())).log().repeat(len(voters), 1)
        membership = Membership(voters, logits, initial_weights, is_learned=True)
        membership.learns_weights = False
        return membership
    weights, names = args.group_weights or initial_weights, list(dict.fromkeys([*initial_weights, *voters]))
    if weights.keys() != set(names):
        raise InputError(
            f"{prefix}, and group_column={args.group_column!r} has {format_names(voters[:MAX_GROUP_COUNT])}; set "
            "group_weights to a weight for each of these groups and no other"
        )
    # A group without training pairs needs a row too, for its held-out pairs.
    group_weights = {name: weights[name] / sum(weights.values()) for name in names}
    return Membership(names, torch.eye(len(names)).log(), group_weights, is_learned=False)


def _compute_group_weights(vote_counts: dict[str, int], args: PreferenceConfig) -> dict[str, float]:
    prefix = f"group_column={args.group_column!r} has"
    if len(vote_counts) < 2:
        raise InputError(
            f"{prefix} only {format_names(vote_counts)} in the training pairs; it needs two groups or more"
        )
    if len(vote_counts) > MAX_GROUP_COUNT:
        raise InputError(
            f"{prefix} {len(vote_counts):,} values, and the limit is {MAX_GROUP_COUNT}; if they are annotator ids, set "
            "annotator_column and num_groups instead"
        )
    weights = args.group_weights or vote_counts
    if weights.keys() != vote_counts.keys():
        raise InputError(
            f"{prefix} {format_names(vote_counts)} in the training pairs, but group_weights has "
            f"{format_names(weights)}; give a weight for each group"
        )
    return {name: weights[name] / sum(weights.values()) for name in vote_counts}
