"""Every use of a private torch API. Importing this module fails if one of them has changed."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

_FLASH_ARGUMENTS = "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal scale window_size_left"
_OPERATOR_ARGUMENTS = {
    "aten._flash_attention_forward": f"{_FLASH_ARGUMENTS} return_debug_mask seqused_k",
    "aten._flash_attention_backward": f"{_FLASH_ARGUMENTS} grad_out out logsumexp rng_state unused",
}
HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
if HAS_ONEDNN:
    _OPERATOR_ARGUMENTS["mkldnn._linear_pointwise"] = "X W B attr scalars algorithm"
    _OPERATOR_ARGUMENTS["mkldnn._reorder_linear_weight"] = "self batch_size"


def check_operators(operator_arguments: dict[str, str]) -> None:
    """Raise `ImportError` unless each operator exists and takes the arguments listed for it."""
    for name, expected in operator_arguments.items():
        namespace, operator_name = name.split(".")
        operator = getattr(getattr(torch.ops, namespace), operator_name, None)
        actual = {argument.name for argument in operator.default._schema.arguments} if operator else set()
        if missing := sorted(set(expected.split()) - actual):
            raise ImportError(
                f"torch {torch.__version__} is not supported: torch.ops.{name} is missing or takes no {missing[0]!r}; "
                "install the version in constraints.txt"
            )


check_operators(_OPERATOR_ARGUMENTS)


def compute_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def reorder_onednn_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


def run_flash_forward(**arguments: Any) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp. `varlen_attn` wraps this operator, but in torch 2.11 lacks `seqused_k`."""
    return torch.ops.aten._flash_attention_forward(**arguments, dropout_p=0.0, return_debug_mask=False)[:2]


def run_flash_backward(**arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, the key and the value."""
    # Only dropout reads the generator state.
    state = arguments["query"].new_zeros(2, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward(**arguments, dropout_p=0.0, rng_state=state, unused=state)


def configure_compiler(max_graph_count: int) -> AbstractContextManager[Any]:
    """Make `torch.compile(dynamic=True)` treat floats as constants, and sizes that happen to be equal as unrelated.

    `patch` raises `AttributeError` for an option that no longer exists.
    """
    from torch._dynamo import config as dynamo_config
    from torch.fx.experimental import _config as shape_config

    stack = ExitStack()
    stack.enter_context(dynamo_config.patch(specialize_float=True, recompile_limit=max_graph_count))
    stack.enter_context(shape_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
    return stack
