"""PyTorch's `flex_attention`, against attention with an explicit bias on the CPU."""

import pytest
import torch
from support import assert_close
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler", "full_precision"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]

LENGTH = 40


@pytest.mark.parametrize("is_compiled", [False, True])
def test_grouped_heads_with_a_mask_and_a_learned_bias(is_compiled):
    inputs = [torch.randn(2, heads, LENGTH, 16) for heads in (4, 2, 2)]
    inputs.append(torch.randn(2, 4, LENGTH, LENGTH))
    query, key, value, bias = on_xla = [t.to("xla").requires_grad_() for t in inputs]
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, LENGTH, LENGTH, "xla")
    attend = torch.compile(flex_attention, fullgraph=True) if is_compiled else flex_attention
    actual = attend(
        query, key, value, lambda s, b, h, q, k: (s + bias[b, h, q, k]) * 2, mask, enable_gqa=True
    )
    actual.sin().sum().backward()

    on_cpu = [t.requires_grad_() for t in inputs]
    masked = 2 * on_cpu[3] + torch.full((LENGTH, LENGTH), -torch.inf).triu(1)
    expected = F.scaled_dot_product_attention(*on_cpu[:3], masked, scale=0.5, enable_gqa=True)
    expected.sin().sum().backward()

    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    for tensor, reference in zip(on_xla, on_cpu, strict=True):
        assert_close(tensor.grad, reference.grad, atol=1e-3, rtol=1e-3)
