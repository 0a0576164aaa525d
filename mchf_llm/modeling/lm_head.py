"""From hidden states to next-token log-probabilities, one block of logits at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mchf_llm.modeling.onednn import compute_linear

# Rows and vocabulary entries in a block of logits. A CPU block fits in the processor's cache.
CPU_BLOCK_SHAPE = (1024, 2048)
GPU_BLOCK_SHAPE = (4096, 32_768)


class SoftmaxState(NamedTuple):
    """An online softmax: the running maximum, the sum of exponentials relative to it, and the token's logit."""

    maximum: Tensor
    total: Tensor
    selected: Tensor


class LMHead:
    """The model's frozen output layer at `temperature`. The sampler and the scorer share it."""

    def __init__(self, model: PreTrainedModel, temperature: float) -> None:
        config = model.config.get_text_config()
        self.projection = model.get_output_embeddings()
        self.temperature = temperature
        self.softcap = getattr(config, "final_logit_softcapping", None)
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        self.scale = multiplier / (getattr(config, "logits_scaling", None) or 1.0)

    @torch.no_grad()
    def compute_log_probs(self, hidden: Tensor) -> Tensor:
        """Return the float32 next-token log-probabilities, one row per hidden state."""
        if type(self.projection) is nn.Linear and _has_float32_output(self.projection.weight):
            outputs = _project_to_float32(hidden, self.projection.weight, self.projection.bias)
        else:
            outputs = self.projection(hidden)
        return self._scale_logits(outputs).log_softmax(-1)

    def compute_token_log_probs(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Return the log-probability of `tokens[i]` after `hidden[i]`, differentiable in `hidden`.

        Each result depends on one hidden state, so its gradient is computed while the logits are in memory. The
        backward pass neither stores nor recomputes them.
        """
        row_count = (CPU_BLOCK_SHAPE if hidden.is_cpu else GPU_BLOCK_SHAPE)[0]
        chunks = zip(hidden.split(row_count), tokens.split(row_count), strict=True)
        values, gradients = zip(*(self._reduce_blocks(*chunk, hidden.requires_grad) for chunk in chunks), strict=True)
        if not hidden.requires_grad:
            return torch.cat(values)
        return torch.cat(values) + ((hidden - hidden.detach()) * torch.cat(gradients)).sum(-1)

    def update_softmax(
        self, state: SoftmaxState, outputs: Tensor, indices: Tensor, needs_gradient: bool
    ) -> tuple[SoftmaxState, Tensor | None]:
        """Add a block of `outputs`, which may be overwritten. `indices` are the tokens' offsets from the block's start.

        With `needs_gradient`, also return the weights of the block's embeddings in the gradient.
        """
        # The compiler fuses the copy away, but would have to write a modified input back to memory.
        logits = self._scale_logits(outputs.clone() if torch.compiler.is_compiling() else outputs)
        selected = torch.where(indices >= 0, logits.gather(1, indices.clamp(0, logits.shape[1] - 1)), state.selected)
        derivative = self._compute_softcap_derivative(logits) if self.softcap and needs_gradient else None
        maximum = torch.maximum(state.maximum, logits.amax(1, keepdim=True))
        exponentials = logits.sub_(maximum).exp_()
        total = state.total * (state.maximum - maximum).exp_() + exponentials.sum(1, keepdim=True)
        if derivative is not None:
            exponentials.mul_(derivative)
        weights = exponentials.to(self.projection.weight.dtype) if needs_gradient else None
        return SoftmaxState(maximum, total, selected), weights

    def _scale_logits(self, outputs: Tensor) -> Tensor:
        """Apply the model's scale, soft-capping and the temperature, in place if `outputs` is float32."""
        logits, scale = outputs.float(), self.scale
        if self.softcap:
            logits, scale = logits.mul_(scale / self.softcap).tanh_(), self.softcap
        return logits if scale == self.temperature else logits.mul_(scale / self.temperature)

    def _compute_softcap_derivative(self, logits: Tensor) -> Tensor:
        return 1 - (logits * (self.temperature / (self.softcap or 1.0))).square_()

    @torch.no_grad()
    def _reduce_blocks(self, hidden: Tensor, tokens: Tensor, needs_gradient: bool) -> tuple[Tensor, Tensor]:
        maximum = torch.full((len(hidden), 1), -torch.inf, device=hidden.device)
        state = SoftmaxState(maximum, torch.zeros_like(maximum), torch.zeros_like(maximum))
        weighted_sum = torch.zeros(hidden.shape, device=hidden.device)
        for start, weight, outputs in self._iterate_blocks(hidden, tokens):
            previous_maximum = state.maximum
            state, exponentials = self.update_softmax(state, outputs, tokens[:, None] - start, needs_gradient)
            if exponentials is not None:
                weighted_sum.mul_((previous_maximum - state.maximum).exp_()).add_(
                    compute_linear(exponentials, weight.T)
                )
        maximum, total, selected = state
        log_probs = (selected - maximum - total.log())[:, 0]
        if not needs_gradient:
            return log_probs, weighted_sum
        token_weight = self.projection.weight[tokens]
        if self.softcap:
            token_weight = token_weight * self._compute_softcap_derivative(selected)
        return log_probs, (token_weight - weighted_sum / total) * (self.scale / self.temperature)

    def _iterate_blocks(self, hidden: Tensor, tokens: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each block's first token id, weight and outputs. A wrapped output layer is a single block."""
        weight, size = self.projection.weight, (CPU_BLOCK_SHAPE if hidden.is_cpu else GPU_BLOCK_SHAPE)[1]
        if type(self.projection) is not nn.Linear:
            yield 0, weight, self.projection(hidden)
            return
        needs_offsets = weight.dtype.itemsize < 4 and not _has_float32_output(weight)
        offsets = (hidden.float() * weight[tokens]).sum(1, keepdim=True) if needs_offsets else None
        for start in range(0, len(weight), size):
            block = weight[start : start + size]
            bias = None if self.projection.bias is None else self.projection.bias[start : start + size]
            yield start, block, _project_to_float32(hidden, block, bias, offsets)


def _has_float32_output(weight: Tensor) -> bool:
    """cuBLAS writes float32 from bfloat16 inputs only from compute capability 8.0 on."""
    return weight.is_cuda and weight.dtype.itemsize < 4 and torch.cuda.get_device_capability(weight.device)[0] >= 8


def _project_to_float32(hidden: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None = None) -> Tensor:
    """Return logits that are not rounded to half precision, in which a logit of 20 is off by up to 1/16.

    CUDA can write the float32 accumulator itself. Elsewhere, `offsets` holds one relevant logit per row: subtracting it
    before the product is rounded leaves the logits near it almost exact.
    """
    if _has_float32_output(weight):
        outputs = torch.mm(hidden.to(weight.dtype), weight.T, out_dtype=torch.float32)
    elif offsets is not None:
        offsets = offsets.to(weight.dtype)
        outputs = torch.addmm(offsets, hidden.to(weight.dtype), weight.T, beta=-1).float().add_(offsets)
    else:
        return compute_linear(hidden, weight, bias)
    return outputs if bias is None else outputs.add_(bias)
