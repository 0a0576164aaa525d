"""Forward passes over many texts, in micro-batches of similar length to minimize padding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mchf_llm.modeling.lora import LinearLayers
from mchf_llm.preference.truncation import EncodedText

CPU_MICRO_BATCH_TOKENS = 768
GPU_MICRO_BATCH_TOKENS = 16_384

Forward = Callable[[Sequence[EncodedText]], Tensor]


def run_micro_batches(forward: Forward, texts: Sequence[EncodedText], device: torch.device) -> Tensor:
    """Apply `forward` to micro-batches of a bounded padded size, and return its rows in the order of `texts`."""
    max_tokens = CPU_MICRO_BATCH_TOKENS if device.type == "cpu" else GPU_MICRO_BATCH_TOKENS
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index].ids))
    outputs, start = [], 0
    while start < len(order):
        row_count = max(1, max_tokens // len(texts[order[start]].ids))
        outputs.append(forward([texts[index] for index in order[start : start + row_count]]))
        start += row_count
    return torch.cat(outputs)[torch.tensor(order).argsort()]


def collate_inputs(texts: Sequence[EncodedText], device: torch.device, pad_token_id: int = 0) -> dict[str, Tensor]:
    """Right-pad `texts`. The attention mask follows their lengths, so `pad_token_id` may also occur in a text."""
    width = max(len(text.ids) for text in texts)

    def pad_rows(rows: list[list[int]], value: int = 0) -> Tensor:
        return torch.tensor([row + [value] * (width - len(row)) for row in rows], device=device)

    inputs = {
        "input_ids": pad_rows([text.ids for text in texts], pad_token_id),
        "attention_mask": pad_rows([[1] * len(text.ids) for text in texts]),
    }
    if token_type_ids := [text.token_type_ids for text in texts if text.token_type_ids]:
        inputs["token_type_ids"] = pad_rows(token_type_ids)
    return inputs


def pool_hidden_states(backbone: PreTrainedModel, texts: Sequence[EncodedText]) -> Tensor:
    """Return the float32 mean hidden state of each span, with shape (texts, spans, hidden size)."""
    device = next(backbone.parameters()).device
    no_cache = {"use_cache": False} if getattr(backbone.config, "use_cache", False) else {}

    def pool_micro_batch(batch: Sequence[EncodedText]) -> Tensor:
        hidden = backbone(**collate_inputs(batch, device), **no_cache).last_hidden_state
        rows = zip(hidden, batch, strict=True)
        return torch.stack([torch.stack([row[a:b].float().mean(0) for a, b in text.spans]) for row, text in rows])

    with LinearLayers(backbone).patch_forwards():
        return run_micro_batches(pool_micro_batch, texts, device)
