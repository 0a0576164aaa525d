"""Merges an adapter into its base model without changing the model's outputs."""

import copy
from collections import Counter

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel


def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """PEFT merges in place, which would also add an update of `lm_head` to a tied `embed_tokens`, and vice versa."""
    for layer in list_tied_adapted_layers(model):
        layer.weight = copy.deepcopy(layer.get_parameter("weight"))
    merged = model.merge_and_unload()
    if merged.get_input_embeddings().weight is not merged.get_output_embeddings().weight:
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged


def list_tied_adapted_layers(model: PeftModel) -> list[nn.Module]:
    """Return the base layers that have an adapter, and share their weight with another layer."""
    use_counts = Counter(id(weight) for layer in model.modules() for weight in layer.parameters(recurse=False))
    layers = (layer.get_base_layer() for layer in model.modules() if isinstance(layer, BaseTunerLayer))
    return [layer for layer in layers if use_counts[id(getattr(layer, "weight", None))] > 1]
