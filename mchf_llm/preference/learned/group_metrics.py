"""Calibration of a grouped model, and its held-out metrics for each group."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import compress

import torch

from mchf_llm.data.columns import format_names
from mchf_llm.data.records import Comparison, get_voter
from mchf_llm.preference.groups import compute_vote_log_odds
from mchf_llm.preference.learned.membership import Membership
from mchf_llm.preference.learned.model import GroupedModel
from mchf_llm.preference.metrics import compute_pair_metrics, fit_calibration_scale
from mchf_llm.preference.scoring import predict_pairs
from mchf_llm.utils.distributed import Process

logger = logging.getLogger(__name__)

Metrics = dict[str, float | None]


@torch.no_grad()
def calibrate_and_evaluate_groups(
    model: GroupedModel,
    membership: Membership,
    train_pairs: Sequence[Comparison],
    validation_pairs: Sequence[Comparison],
    eval_pairs: Sequence[Comparison],
    process: Process,
    prior_std: float,
) -> Metrics:
    """Set the model's group weights and calibration scale. An annotator's group depends on training pairs only."""
    membership.cpu()
    if membership.is_learned:
        pairs, log_odds, _ = predict_pairs(model, train_pairs, process, by_group=True)
        membership.infer_posterior(pairs, log_odds)
        model.head.group_weights = membership.group_weights
    elif held_out_groups := set(map(get_voter, [*validation_pairs, *eval_pairs])) - set(model.group_names):
        message = "These groups occur only in held-out pairs, so they have no head and no vote: %s."
        logger.warning(message, format_names(sorted(held_out_groups)))
    metrics: Metrics = {f"group_weight/{name}": weight for name, weight in membership.group_weights.items()}
    if validation_pairs:
        pairs, log_odds, _ = predict_pairs(model, validation_pairs, process, by_group=True)
        # The groups share one scale: a scale fitted to a small group's few pairs would distort its vote.
        select_group = partial(compute_vote_log_odds, log_weights=membership.compute_log_probs(pairs))
        metrics["calibration_scale"] = scale = fit_calibration_scale(log_odds, pairs, select_group, prior_std)
        model.head.scale.mul_(scale)
        if not eval_pairs:
            metrics |= _compute_metrics(model, membership, pairs, scale * log_odds)
    if eval_pairs:
        pairs, log_odds, _ = predict_pairs(model, eval_pairs, process, by_group=True)
        metrics |= _compute_metrics(model, membership, pairs, log_odds)
    return metrics


def _compute_metrics(
    model: GroupedModel, membership: Membership, pairs: Sequence[Comparison], log_odds: torch.Tensor
) -> Metrics:
    """The vote is compared with all labels, and each head with those of its own group's known voters."""
    metrics = compute_pair_metrics(model.combine_groups(log_odds), pairs)
    group_indices = membership.compute_log_probs(pairs).argmax(-1).where(membership.get_indices(pairs) >= 0, -1)
    for index, name in enumerate(model.group_names):
        if (in_group := group_indices == index).any():
            group_metrics = compute_pair_metrics(log_odds[in_group, index], list(compress(pairs, in_group.tolist())))
            metrics |= {f"{key}/{name}": value for key, value in group_metrics.items()}
    accuracies = [value for name in model.group_names if (value := metrics.get(f"eval_accuracy/{name}")) is not None]
    return {**metrics, "worst_group_accuracy": min(accuracies, default=None)}
