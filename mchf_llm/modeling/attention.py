"""Running a model's own layers with an attention function that the caller supplies."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig

from mchf_llm.modeling.transformers_internals import select_attention

ATTENTION_NAME = "mchf_layout"

# `attend(module, query, key, value, **options)` maps (batch, heads, tokens, dim) to (batch, tokens, heads, dim).
Attend = Callable[..., Tensor]


def _call_attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: list[Attend] | Attend, **options: Any
) -> tuple[Tensor, None]:
    # A compiled layer gets its own function alone: reading `layer_idx` would compile one graph per layer.
    layer_attend = attend[module.layer_idx] if isinstance(attend, list) else attend
    return layer_attend(module, query, key, value, **options), None


def use_custom_attention(config: PreTrainedConfig) -> AbstractContextManager[None]:
    """Inside this context, the model that owns `config` takes `attend`: a list with one `Attend` per layer."""
    AttentionInterface.register(ATTENTION_NAME, _call_attend)
    return select_attention(config, ATTENTION_NAME)
