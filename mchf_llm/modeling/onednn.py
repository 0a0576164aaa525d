"""Float32 linear layers on oneDNN.

On a CPU, torch sends float32 matrix products to MKL, which does not use AVX-512 on AMD processors. oneDNN, which
torch also ships, does. `torch.backends.mkldnn.enabled = False` selects MKL again.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mchf_llm.modeling.torch_internals import HAS_ONEDNN, compute_onednn_linear

# For a smaller weight matrix, the call overhead exceeds the saving.
MIN_ONEDNN_WEIGHTS = 2**16
# Without AVX-512, oneDNN is the faster only on few rows. On Zen 3 it is 25% faster at 64 rows, and 15% slower at 850.
MAX_ONEDNN_ROWS = math.inf if torch.backends.cpu.get_cpu_capability() == "AVX512" else 128


def compute_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`."""
    if not can_use_onednn(weight) or inputs.dtype != torch.float32 or inputs.shape[:-1].numel() > MAX_ONEDNN_ROWS:
        return nn.functional.linear(inputs, weight, bias)
    return (_OneDNNLinear.apply if torch.is_grad_enabled() else compute_onednn_linear)(inputs, weight, bias)


def can_use_onednn(weight: Tensor) -> bool:
    is_eligible = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_ONEDNN_WEIGHTS
    return is_eligible and HAS_ONEDNN and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return compute_onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        needs_inputs, needs_weight, needs_bias = context.needs_input_grad
        rows = output_gradients[0].reshape(-1, len(weight))
        return (
            compute_onednn_linear(output_gradients[0], weight.T) if needs_inputs else None,
            compute_onednn_linear(rows.T, inputs.reshape(len(rows), -1).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )
