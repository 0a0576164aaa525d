"""Attention over variable-length segments: FlashAttention on a GPU, and a reference implementation elsewhere.

Tensors have the shape (tokens, heads, dim). The operators are opaque to `torch.compile`.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mchf_llm.modeling.torch_internals import run_flash_backward, run_flash_forward


class Segments(NamedTuple):
    """The queries `query_offsets[i]:query_offsets[i + 1]` attend to `key_lengths[i]` keys from `key_offsets[i]` on.

    All three tensors are int32, and both offset tensors have one more entry than there are segments.
    """

    query_offsets: Tensor
    key_offsets: Tensor
    key_lengths: Tensor
    max_query_length: int
    max_key_length: int


def compute_reference_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of shape (heads, tokens).

    With `window`, attention is causal, and a segment's last query is aligned with its last key.
    """
    tokens = torch.arange(len(query), device=query.device, dtype=torch.int32)
    segment = torch.searchsorted(segments.query_offsets[:-1], tokens, right=True) - 1
    key_positions = torch.arange(segments.max_key_length, device=query.device)
    key_indices = (segments.key_offsets[segment, None] + key_positions).clamp(0, len(key) - 1)
    key_lengths = segments.key_lengths[segment, None]
    is_visible = key_positions < key_lengths
    if window:
        distances = (tokens - segments.query_offsets[segment + 1])[:, None] + key_lengths - key_positions
        is_visible = is_visible & (distances >= 0) & (distances < window)

    # Each query gets a copy of its keys. Padding the segments instead would repeat a decode step's queries 16 times.
    keys, values = (
        part.float().index_select(0, key_indices.flatten()).unflatten(0, key_indices.shape)[:, :, :, None]
        for part in (key, value)
    )
    queries = query.float().unflatten(1, (key.shape[1], -1))[:, None]
    scores = (queries * keys).sum(-1) * (scale or query.shape[2] ** -0.5)
    scores = scores.masked_fill(~is_visible[:, :, None, None], torch.finfo(scores.dtype).min)
    outputs = (scores.softmax(1)[..., None] * values).sum(1).flatten(1, 2)
    return outputs.to(query.dtype), scores.logsumexp(1).flatten(1).T.contiguous()


def supports_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype.itemsize == 2


def _build_flash_arguments(segments: Segments, scale: float | None, window: int | None) -> dict[str, Any]:
    is_sliding = window is not None and window < segments.max_key_length
    return {
        "cum_seq_q": segments.query_offsets,
        "cum_seq_k": segments.key_offsets,
        # At 1, the kernel regroups the heads, which changes the shape of the log-sum-exp.
        "max_q": max(2, segments.max_query_length),
        "max_k": segments.max_key_length,
        "scale": scale,
        "is_causal": window is not None,
        **({"window_size_left": window - 1, "window_size_right": 0} if window and is_sliding else {}),
    }


def _run_forward(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor]:
    if not supports_flash_attention(query.device, query.dtype):
        with torch.autocast(query.device.type, enabled=False):
            return compute_reference_attention(query, key, value, segments, scale, window)
    arguments = _build_flash_arguments(segments, scale, window)
    return run_flash_forward(
        query=query.contiguous(), key=key, value=value, seqused_k=segments.key_lengths, **arguments
    )


def _allocate_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@torch.library.custom_op("mchf::attend_ranges", mutates_args=())
def attend_ranges(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    key_lengths: Tensor,
    max_query_length: int,
    max_key_length: int,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Non-causal attention over `Segments` whose key ranges may overlap and come in any order. Not differentiable.

    The results for a query that has no key, or lies after the last segment, are undefined.
    """
    segments = Segments(query_offsets, key_offsets, key_lengths, max_query_length, max_key_length)
    return _run_forward(query, key, value, segments, scale, None)


@torch.library.custom_op("mchf::attend_paths", mutates_args=())
def attend_paths(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_indices: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_query_length: int,
    max_key_length: int,
    scale: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """Causal attention over consecutive segments of `key[key_indices]`.

    The backward pass gathers the keys again, so the copies of a shared prefix are not kept in memory.
    """
    segments = Segments(query_offsets, key_offsets, key_offsets.diff(), max_query_length, max_key_length)
    keys, values = key.index_select(0, key_indices), value.index_select(0, key_indices)
    return _run_forward(query, keys, values, segments, scale, window or max_key_length)


@torch.library.custom_op("mchf::attend_paths_backward", mutates_args=())
def _compute_path_gradients(
    output_gradient: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_indices: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_query_length: int,
    max_key_length: int,
    scale: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    segments = Segments(query_offsets, key_offsets, key_offsets.diff(), max_query_length, max_key_length)
    keys, values = key.index_select(0, key_indices), value.index_select(0, key_indices)
    window = window or max_key_length
    if supports_flash_attention(query.device, query.dtype):
        saved = {"query": query.contiguous(), "key": keys, "value": values, "out": output, "logsumexp": log_sum_exp}
        arguments = _build_flash_arguments(segments, scale, window)
        gradients = run_flash_backward(grad_out=output_gradient.contiguous(), **saved, **arguments)
    else:
        forward = partial(_run_forward, segments=segments, scale=scale, window=window)
        gradients = torch.func.vjp(forward, query, keys, values, has_aux=True)[1](output_gradient)
    key_gradient, value_gradient = (
        part.new_zeros(part.shape, dtype=torch.float32).index_add_(0, key_indices, gradient.float()).to(part.dtype)
        for part, gradient in zip((key, value), gradients[1:], strict=True)
    )
    return gradients[0].contiguous(), key_gradient, value_gradient


def _save_path_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.options = inputs[6:]


def _backward_paths(ctx: Any, output_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_compute_path_gradients(output_gradient, *ctx.saved_tensors, *ctx.options), *[None] * 7


attend_ranges.register_fake(_allocate_outputs)
attend_paths.register_fake(_allocate_outputs)
attend_paths.register_autograd(_backward_paths, setup_context=_save_path_inputs)
_compute_path_gradients.register_fake(lambda *inputs: tuple(part.new_empty(part.shape) for part in inputs[3:6]))


def verify_attention_operators(device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    """Raise `AssertionError` if either operator, or a gradient, differs from the reference implementation.

    A whole-model probe in half precision is too noisy to notice a wrong mask, and this check is not.
    """
    generator = torch.Generator().manual_seed(0)
    tensors = (torch.randn(12, heads, head_dim, generator=generator) for heads in (4, 4, 2, 2))
    output_gradient, *inputs = (tensor.to(device, dtype) for tensor in tensors)
    query, key, value = inputs
    to_indices = partial(torch.tensor, dtype=torch.int32, device=device)
    assert_close = partial(torch.testing.assert_close, atol=0.05, rtol=0.05)

    segments = Segments(to_indices([0, 2, 2, 9, 12]), to_indices([7, 0, 1, 3, 0]), to_indices([5, 0, 3, 8]), 7, 8)
    expected = compute_reference_attention(query, key, value, segments, None, None)
    assert_close(attend_ranges(query, key, value, *segments, None), expected)

    paths = to_indices([*range(7), *range(4), *range(7, 12)])
    segments = Segments(to_indices([0, 7, 12]), to_indices([0, 7, 16]), to_indices([7, 9]), 7, 9)
    for window in (3, 9):
        with torch.enable_grad():
            query, key, value = leaves = [tensor.clone().requires_grad_() for tensor in inputs]
            outputs = [
                attend_paths(query, key, value, paths, *segments[:2], *segments[3:], None, window)[0],
                compute_reference_attention(query, key[paths], value[paths], segments, None, window)[0],
            ]
            assert_close(*((output, *torch.autograd.grad(output, leaves, output_gradient)) for output in outputs))
