"""PyTorch's default device and dtype, and the choice among attention's back ends."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_equal, counter
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_xla_triton import nodes
from torch_xla_triton.nodes import loops


def test_our_own_constants_stay_off_the_default_device(size):
    x = torch.randn(size)
    with torch.device("xla"):
        [doubled] = loops.repeat(3, lambda x: [x * torch.full((), 2.0)], [x.to("xla")])
    assert_equal(doubled, x * 8)


def test_a_node_follows_the_default_dtype():
    halve, x = nodes.as_node(lambda x: x / 2), torch.arange(5)
    assert halve(x.to("xla")).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        actual = halve(x.to("xla"))
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual.dtype == torch.float64
    assert_equal(actual, x / 2)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_function_follows_attentions_back_ends():
    x = torch.randn(1, 1, 16, 16).half()
    attend = torch.compile(lambda x: F.scaled_dot_product_attention(x, x, x))
    both = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    for context, is_math in (
        (sdpa_kernel(both), False),
        (sdpa_kernel(both, set_priority=True), True),
    ):
        before = counter("TritonAttentionFallbacks")
        with context:
            actual = attend(x.to("xla"))
        assert (counter("TritonAttentionFallbacks") > before) == is_math
        assert_close(actual, F.scaled_dot_product_attention(*[x.float()] * 3), atol=5e-3, rtol=0)


def test_attention_with_no_back_end():
    x = torch.randn(1, 1, 16, 16).to("xla")
    with sdpa_kernel([]), pytest.raises(RuntimeError, match="No available kernel"):
        F.scaled_dot_product_attention(x, x, x)
