"""Resizes a base model's embeddings for an SFT adapter that was trained with added tokens."""

import torch
from transformers import PreTrainedModel

from mchf_llm.modeling.architecture import get_module_name
from mchf_llm.modeling.loading import read_adapter_shapes
from mchf_llm.policy.checkpoint import Checkpoint


def resize_for_adapter(model: PreTrainedModel, adapter: Checkpoint) -> None:
    """New rows get the mean of the existing rows, until the adapter's weights replace them.

    transformers would sample them, and a row that the adapter has not saved would differ in each process and resume.
    """
    previous_size = len(model.get_input_embeddings().weight)
    size = _find_saved_size(model, adapter) or _count_tokens(adapter, previous_size)
    if size == previous_size:
        return
    previous_shapes = {name: weight.shape for name, weight in model.named_parameters()}
    model.resize_token_embeddings(size, mean_resizing=False)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.shape != (shape := previous_shapes.get(name, weight.shape)):
                weight[shape[0] :] = weight[: shape[0]].mean(0)


def _find_saved_size(model: PreTrainedModel, adapter: Checkpoint) -> int | None:
    """Return the row count of the embeddings in the adapter's file. It may be padded, or less than the base model's."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    layer_names = {get_module_name(model, layer).rpartition(".")[2] for layer in layers}
    for key, shape in read_adapter_shapes(adapter.name, adapter.revision).items():
        if key.endswith(".weight") and "lora_" not in key and len(shape) == 2 and layer_names & set(key.split(".")):
            return shape[0]
    return None


def _count_tokens(adapter: Checkpoint, embedding_count: int) -> int:
    """Return the size of the adapter's tokenizer if it has tokens beyond `embedding_count`, or else that count."""
    if adapter.provenance or not adapter.base or not adapter.has_tokenizer:
        return embedding_count
    token_count = len(adapter.load_tokenizer())
    # A base tokenizer may itself exceed the embeddings: that of the text-only Gemma 3 has an image token.
    if token_count <= embedding_count or (
        adapter.base.has_tokenizer and token_count <= len(adapter.base.load_tokenizer())
    ):
        return embedding_count
    return token_count
