"""A causal language model as the sampler and the scorer see it: a backbone, an output head and a compute dtype."""

from contextlib import AbstractContextManager
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from mchf_llm.modeling.architecture import get_text_decoder
from mchf_llm.modeling.lm_head import LMHead
from mchf_llm.modeling.lora import LinearLayers
from mchf_llm.modeling.memory import get_head_dim
from mchf_llm.modeling.sequences import PromptCompletion
from mchf_llm.modeling.transformers_internals import supports_custom_attention
from mchf_llm.modeling.varlen_attention import supports_flash_attention, verify_attention_operators

FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.2


class Network:
    """The model stays in evaluation mode, also for training: dropout would make `policy/ref` a noisy ratio."""

    def __init__(self, model: PreTrainedModel, temperature: float, dtype: torch.dtype | None = None) -> None:
        self.model = model.eval()
        self.backbone = get_text_decoder(model)
        self.config = model.config.get_text_config()
        self.head = LMHead(model, temperature)
        self.linear = LinearLayers(model)
        self.dtype = dtype or model.dtype

    @property
    def device(self) -> torch.device:
        return self.head.projection.weight.device

    @property
    def is_half_precision(self) -> bool:
        return self.dtype.itemsize < 4

    @property
    def prefers_varlen(self) -> bool:
        """Whether variable-length attention and static-shape decoding are the fastest paths on this device."""
        return supports_flash_attention(self.device, self.dtype)

    @property
    def tolerance(self) -> float:
        """The mean log-probability error that a start-up probe attributes to rounding."""
        return HALF_TOLERANCE if self.is_half_precision else FLOAT32_TOLERANCE

    @property
    def context_length(self) -> int | None:
        """The longest sequence on which the model is one fixed distribution.

        Long RoPE rescales every position once the longest row in a batch passes a threshold. Beyond it a score would
        depend on the other rows, so that threshold is the limit.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        return getattr(self.config, "max_position_embeddings", None)

    def autocast(self) -> torch.autocast:
        """Compute in `dtype`, whatever autocast state the caller has. A CUDA graph cannot use autocast's cache."""
        enabled = self.is_half_precision
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)

    def upcast_residual(self) -> AbstractContextManager[Any]:
        """Keep the residual stream in float32, as autocast does with float32 weights."""
        return self.model.get_input_embeddings().register_forward_hook(lambda layer, ids, vectors: vectors.float())

    def get_attention_windows(self) -> list[int | None] | None:
        """Return each layer's sliding window, or None if the config shows that a prefix tree would not be exact."""
        config = copy(self.config)
        if getattr(config, "num_kv_shared_layers", 0):
            # A layer that reuses another's keys and values has no cache, but attends like any other.
            config.num_kv_shared_layers = 0
        layers = DynamicCache(config=config).layers
        is_attention_only = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        is_chunked = getattr(self.config, "attention_chunk_size", None)
        if is_chunked or not (is_attention_only and supports_custom_attention(self.model)):
            return None
        return [getattr(layer, "sliding_window", None) for layer in layers]

    def verify_attention_operators(self) -> None:
        verify_attention_operators(self.device, self.dtype, get_head_dim(self.config))

    def build_probe_sequences(self, count: int, length: int) -> list[PromptCompletion]:
        """Return `count` random completions of one prompt, each of at most `length` tokens with the prompt."""
        vocabulary_size = min(len(self.head.projection.weight), 1000)
        length = max(3, min(length, self.context_length or length))
        rows = [tuple(row) for row in np.random.default_rng(0).integers(vocabulary_size, size=(count, length)).tolist()]
        return [PromptCompletion(rows[0][: length // 3], row[length // 3 :]) for row in rows]

    @torch.no_grad()
    def measure_error(self, token_log_probs: Tensor, sequence: PromptCompletion) -> float:
        """Return the mean error of `token_log_probs` relative to the model's own forward pass, at temperature 1."""
        ids, prompt_length = torch.tensor([sequence.prompt + sequence.completion], device=self.device), len(sequence[0])
        with self.autocast():
            logits = self.model(input_ids=ids, use_cache=False).logits[0, prompt_length - 1 : -1].float()
        expected = (logits / self.head.temperature).log_softmax(-1).gather(1, ids[0, prompt_length:, None])[:, 0]
        return float((token_log_probs.to(self.device) - expected).abs().mean().nan_to_num(1e9)) * self.head.temperature
