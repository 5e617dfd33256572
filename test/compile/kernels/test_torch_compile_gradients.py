"""Backward passes through launches under torch.compile."""

import pytest
import torch
from integration_kernels import (
    SQUARES,
    Square,
    compiled,
    double_into,
    leaves,
    square_backward,
    square_forward,
)
from support import (
    assert_close,
    over,
    xla,
)

from torch_xla_triton import triton_call
from torch_xla_triton.ops import flash_attention

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)
def test_forward_and_backward(square, lowered_calls):
    def loss(x, weight, square):
        return square(square(x @ weight).t()).sum()

    step = compiled(loss)
    for _ in range(2):
        values = torch.randn(4, 6) / 2, torch.randn(6, 8) / 2
        on_xla, on_cpu = leaves(*values), leaves(*values, device="cpu")
        lowered_calls.clear()
        result, expected = step(*on_xla, square), loss(*on_cpu, torch.square)
        result.backward()
        expected.backward()
        assert_close(result, expected, rtol=1e-2, atol=1e-2)
        for actual, reference in zip(on_xla, on_cpu, strict=True):
            assert_close(actual.grad, reference.grad, rtol=2e-2, atol=2e-2)
    assert not lowered_calls


class DoubleByStrides(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double_into(x, x.new_empty(x.shape))

    @staticmethod
    def backward(ctx, gradient):
        return double_into(gradient, gradient.new_empty(gradient.shape))


def test_gradient_with_other_strides_than_its_output():
    @compiled
    def step(x, weight):
        return (DoubleByStrides.apply(x).t() * weight).sum() + DoubleByStrides.apply(x).sum()

    (x,), weight = leaves(torch.randn(4, 8)), torch.randn(8, 4)
    step(x, xla(weight)).backward()
    assert_close(x.grad, 2 * weight.t() + 2)


class SquareReusingGradient(Square):
    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        over(square_backward, gradient, *ctx.saved_tensors, gradient, gradient)
        return gradient


def test_backward_that_overwrites_its_gradient():
    values, weight = torch.randn(2, 8)
    (x,) = leaves(values)
    (compiled(lambda x: SquareReusingGradient.apply(x))(x) * xla(weight)).sum().backward()
    assert_close(x.grad, 2 * values * weight)


def test_gradient_through_triton_call_raises_in_backward():
    @compiled
    def step(x):
        return x + triton_call(x, kernel=square_forward, grid=1, out=x, n=8, BLOCK=8)

    values = torch.randn(8)
    result = step(*leaves(values))
    assert_close(result, values + values**2)
    with pytest.raises(RuntimeError, match="'square_forward' has no gradient"):
        result.sum().backward()


def test_flash_attention():
    values = [torch.randn(1, 1, 20, 64).half() for _ in range(3)]
    on_xla, on_cpu = leaves(*values), leaves(*(v.float() for v in values), device="cpu")
    weight = torch.randn(1, 1, 20, 64).half()
    result = compiled(flash_attention)(*on_xla, is_causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(*on_cpu, is_causal=True)
    result.backward(xla(weight))
    expected.backward(weight.float())
    assert_close(result, expected, rtol=1e-2, atol=1e-2)
    for actual, reference in zip(on_xla, on_cpu, strict=True):
        assert_close(actual.grad, reference.grad, rtol=1e-2, atol=1e-2)
