"""Training a preference network on batches of labelled pairs."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import TrainerCallback

from mchf_llm.modeling.lora import LinearLayers
from mchf_llm.modeling.patching import checkpoint_activations
from mchf_llm.optimization.engine import Engine, ParameterGroup
from mchf_llm.optimization.history import FitResult
from mchf_llm.optimization.loop import OptimizationLoop
from mchf_llm.preference.config import PreferenceConfig
from mchf_llm.preference.groups import compute_vote_log_odds
from mchf_llm.preference.learned.batches import PairBatch
from mchf_llm.preference.learned.membership import Membership
from mchf_llm.preference.learned.network import GroupedHead, PreferenceNetwork
from mchf_llm.preference.metrics import get_label_probabilities

# The head is untrained, so it needs a higher learning rate. Dividing by the hidden size makes an update change its
# output by the same amount for any backbone.
HEAD_LEARNING_RATE_TIMES_WIDTH = 0.4
# An annotator occurs in few batches, and the logits of its group must move by several units in those.
MEMBERSHIP_LEARNING_RATE = 0.2


def compute_pair_loss(log_odds: Tensor, batch: PairBatch, group_log_probs: Tensor | None = None) -> Tensor:
    """Binary cross-entropy, summed over the pairs of `batch`. `log_odds` is the matrix among its completions.

    With the `group_log_probs` of each pair's voter, `log_odds` has a last dimension of groups.
    """
    indices_a, indices_b = zip(*batch.pairs, strict=True)
    predictions = log_odds[indices_b, indices_a]
    if group_log_probs is not None:
        predictions = compute_vote_log_odds(predictions, group_log_probs)
    labels = get_label_probabilities(batch.comparisons).to(log_odds)
    return binary_cross_entropy_with_logits(predictions, labels, reduction="sum")


class _LossModule(nn.Module):
    def __init__(self, network: PreferenceNetwork, args: PreferenceConfig, membership: Membership | None) -> None:
        super().__init__()
        self.network, self.args, self.membership = network, args, membership

    def forward(self, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Return the summed loss of the pairs, and the embedding penalty."""
        autocast = torch.autocast(self.args.device.type, torch.bfloat16, enabled=bool(self.args.bf16))
        # Dropout stays off, as it is when the model judges.
        with checkpoint_activations(self.network.eval(), self.args.activation_checkpointing), autocast:
            features = self.network.compute_features(batch.texts)
        # A common offset of the embeddings adds only a reward, but it saturates tanh and disables the cyclic term.
        offset = features[..., 1:].mean(0)
        head, offset_penalty = self.network.head, offset.square().sum() / max(1, offset.numel())
        if self.membership is None or not isinstance(head, GroupedHead):
            return compute_pair_loss(head.compute_log_odds(features), batch), offset_penalty
        group_log_probs = self.membership.compute_log_probs(batch.comparisons)
        return compute_pair_loss(head.compute_group_log_odds(features), batch, group_log_probs), offset_penalty


class PreferenceObjective:
    """Each training item is one `PairBatch`."""

    batch_size = 1

    def __init__(
        self,
        network: PreferenceNetwork,
        batches: Sequence[PairBatch],
        args: PreferenceConfig,
        membership: Membership | None = None,
        head_rate_factor: float = 1.0,
    ) -> None:
        self.network, self.args, self.head_rate_factor = network.to(args.device), args, head_rate_factor
        self.module, self.linear_layers = _LossModule(network, args, membership), LinearLayers(network)
        self.padding_batch = batches[0]
        self.mean_pair_count = sum(len(batch.pairs) for batch in batches) / len(batches)

    def build_parameter_groups(self) -> list[ParameterGroup]:
        head = self.network.head
        min_head_rate = self.head_rate_factor * HEAD_LEARNING_RATE_TIMES_WIDTH / head.weight.shape[1]
        assert self.args.learning_rate is not None
        head_learning_rate = max(self.args.learning_rate, min_head_rate)
        weights = [weight for weight in self.network.backbone.parameters() if weight.requires_grad]
        parameter_groups: list[ParameterGroup] = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": self.args.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
            {"params": list(head.parameters()), "weight_decay": 0.0, "lr": head_learning_rate},
        ]
        if (membership := self.module.membership) and membership.is_learned:
            parameter_groups.append(
                {"params": [membership.logits], "weight_decay": 0.0, "lr": MEMBERSHIP_LEARNING_RATE}
            )
        return parameter_groups

    def accumulate_gradients(
        self, engine: Engine, batch: list[PairBatch], normalizer: float, synchronize: bool
    ) -> Tensor:
        # A process with an empty batch still joins the gradient reduction, with a weight of zero.
        pair_batch = batch[0] if batch else self.padding_batch
        # Layers that the backward pass recomputes must use the same kernels as in the forward pass.
        with self.linear_layers.patch_forwards(), engine.run_micro_batch(synchronize):
            # Dividing by the mean pair count, not this batch's, gives every pair the same weight.
            pair_loss, offset_penalty = engine.model(pair_batch)
            loss = pair_loss / self.mean_pair_count + self.args.embedding_penalty * offset_penalty
            loss = loss * len(batch) / normalizer
            engine.backpropagate_loss(loss)
        return loss.detach()

    def shrink_micro_batches(self, batch: list[PairBatch]) -> bool:
        """A batch of pairs is never split."""
        return False


def fit_network(
    network: PreferenceNetwork,
    batches: Sequence[PairBatch],
    args: PreferenceConfig,
    checkpoint_directory: Path,
    callbacks: Sequence[TrainerCallback] = (),
    membership: Membership | None = None,
    head_rate_factor: float = 1.0,
) -> FitResult:
    """Train `network` in place, resuming from the latest checkpoint in `checkpoint_directory` if there is one."""
    return OptimizationLoop(PreferenceObjective(network, batches, args, membership, head_rate_factor), args).fit(
        batches,
        checkpoint_directory=checkpoint_directory,
        seed=args.seed,
        description="Learning preferences",
        callbacks=callbacks,
    )
