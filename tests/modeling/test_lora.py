"""The faster linear layers agree with torch's own."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from mchf_llm.modeling.lora import LinearLayers


@given(shape=st.lists(st.integers(1, 5), min_size=1, max_size=3), has_bias=st.booleans(), is_trained=st.booleans())
def test_onednn_outputs_and_gradients_agree_with_torch(shape, has_bias, is_trained):
    torch.manual_seed(0)
    layer = torch.nn.Linear(300, 260, bias=has_bias).requires_grad_(is_trained)
    inputs = torch.randn(300, *shape).movedim(0, -1).requires_grad_()
    leaves, output_gradient = [inputs, *(layer.parameters() if is_trained else [])], torch.randn(*shape, 260)
    expected = layer(inputs)
    with LinearLayers(layer).patch_forwards():
        actual = layer(inputs)
    assert ("_OneDNNLinear" in actual.grad_fn.name()) == torch.backends.mkl.is_available()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    for actual_gradient, expected_gradient in zip(
        *(torch.autograd.grad(y, leaves, output_gradient) for y in (actual, expected)), strict=True
    ):
        torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=0)
