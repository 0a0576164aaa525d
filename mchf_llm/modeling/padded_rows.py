"""Sequences as padded rows: slower than a prefix tree, and exact on every causal model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mchf_llm.modeling.sequences import TokenIds


class PaddedRows:
    """`paths[i]` lists the indices of the tokens of `rows[i]` among the flattened hidden states."""

    def __init__(self, rows: Sequence[TokenIds], device: torch.device) -> None:
        distinct = {row: index for index, row in enumerate(dict.fromkeys(rows))}
        width = max(map(len, rows))
        self.paths = [distinct[row] * width + np.arange(len(row)) for row in rows]
        # Attention is causal, so right padding needs no mask and may be any id.
        self.tokens = torch.tensor([row + row[-1:] * (width - len(row)) for row in distinct], device=device)

    def compute_hidden_states(self, backbone: nn.Module) -> Tensor:
        return backbone(input_ids=self.tokens, use_cache=False).last_hidden_state.flatten(0, 1)
