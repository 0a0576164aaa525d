"""The preference network, with a reward and an embedding v: `U(x, y) = reward(y) − reward(x) + v(x)ᵀ A v(y)`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm
from transformers import PreTrainedModel

from mchf_llm.preference.forward import pool_hidden_states
from mchf_llm.preference.groups import compute_vote_log_odds
from mchf_llm.preference.truncation import EncodedText


class PreferenceHead(nn.Module):
    """A completion's features are its reward followed by its embedding."""

    scale: Tensor

    def __init__(self, hidden_size: int, cyclic_dim: int) -> None:
        super().__init__()
        # Rewards start at zero. Embeddings must not, since the cyclic term has no gradient there.
        embeddings = torch.randn(cyclic_dim, hidden_size) * 0.3 / hidden_size**0.5
        self.weight = nn.Parameter(torch.cat([torch.zeros(1, hidden_size), embeddings]))
        self.bias = nn.Parameter(torch.zeros(1 + cyclic_dim))
        # A = turns - turns.T starts as a 90-degree rotation in each pair of dimensions. The name is a checkpoint key.
        turns = torch.zeros(cyclic_dim, cyclic_dim)
        turns.diagonal(1)[::2] = 1.0
        self.turns = nn.Parameter(turns)
        self.register_buffer("scale", torch.ones(()))

    @property
    def cyclic_dim(self) -> int:
        return self.turns.shape[-1]

    def compute_features(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            outputs = layer_norm(hidden, hidden.shape[-1:]) @ self.weight.T + self.bias
        outputs = outputs.unflatten(-1, (*self.turns.shape[:-2], 1 + self.cyclic_dim))
        return torch.cat([outputs[..., :1], outputs[..., 1:].tanh()], dim=-1)

    def compute_log_odds(self, features: Tensor) -> Tensor:
        """Return the log-odds matrix among completions. Computing it as M - M.T makes it exactly antisymmetric."""
        rewards, embeddings = features[..., 0], features[..., 1:]
        with torch.autocast(features.device.type, enabled=False):
            half = rewards[..., None, :] + embeddings @ self.turns @ embeddings.mT
        return self.scale * (half - half.mT)


class GroupedHead(PreferenceHead):
    """One head for each voter group, with a shared `scale`. Features have the shape (completions, groups, features)."""

    def __init__(self, hidden_size: int, cyclic_dim: int, group_weights: Mapping[str, float]) -> None:
        super().__init__(hidden_size, cyclic_dim)
        heads = [PreferenceHead(hidden_size, cyclic_dim) for _ in group_weights]
        self.weight = nn.Parameter(torch.cat([head.weight for head in heads]))
        self.bias = nn.Parameter(torch.cat([head.bias for head in heads]))
        self.turns = nn.Parameter(torch.stack([head.turns for head in heads]))
        self.group_weights = dict(group_weights)

    def compute_group_log_odds(self, features: Tensor) -> Tensor:
        """Return the log-odds of shape (completions, completions, groups)."""
        return super().compute_log_odds(features.transpose(0, 1)).movedim(0, -1)

    def combine_groups(self, log_odds: Tensor) -> Tensor:
        return compute_vote_log_odds(log_odds, log_odds.new_tensor(list(self.group_weights.values())).log())

    def compute_log_odds(self, features: Tensor) -> Tensor:
        log_odds = self.combine_groups(self.compute_group_log_odds(features))
        # Vectorized kernels may round [i, j] and [j, i] differently.
        return (log_odds - log_odds.T) / 2


class PreferenceNetwork(nn.Module):
    def __init__(
        self, backbone: PreTrainedModel, cyclic_dim: int, group_weights: Mapping[str, float] | None = None
    ) -> None:
        super().__init__()
        self.backbone = backbone
        sizes = backbone.config.get_text_config().hidden_size, cyclic_dim
        self.head = GroupedHead(*sizes, group_weights) if group_weights else PreferenceHead(*sizes)

    def compute_features(self, texts: Sequence[EncodedText]) -> Tensor:
        """Return one row of features for each completion of each text."""
        return self.head.compute_features(pool_hidden_states(self.backbone, texts).flatten(0, 1))
