"""`gelu(approximate="tanh")`, against the CPU's."""

import pytest
import torch
from support import assert_close, assert_equal
from torch.nn import functional as F


def gelu(x):
    return F.gelu(x, approximate="tanh")


def with_gradients(function, x):
    x = x.detach().requires_grad_()
    result = function(x)
    (first,) = torch.autograd.grad(result, x, x.detach().cos(), create_graph=True)
    return result, first, *torch.autograd.grad(first.sum(), x)


def test_the_negative_tail_is_as_exact_as_float32_allows():
    x = -3 - 2 * torch.rand(5000)
    # The part that `1 + tanh` is multiplied by, times the spacing of float32 just below 1.
    last_place = 0.5 * x.abs() * 2**-24
    error = (gelu(x.to("xla")).cpu() - gelu(x.double())).abs()
    assert (error / last_place).max() < 0.6


def test_a_bfloat16_gradient_rounds_as_the_formula_with_tanh_does():
    """Liger's tests need the two to agree in the last bit, where the slope is large."""
    x = torch.linspace(0, 6, 2000).bfloat16().unique()
    x, grad = torch.meshgrid(x, (1 + torch.arange(128) / 128).bfloat16(), indexing="ij")
    x, grad = x.contiguous(), grad.contiguous()
    backward = torch.ops.aten.gelu_backward
    expected = backward(grad.float(), x.float(), approximate="tanh").bfloat16()
    assert_equal(backward(grad.to("xla"), x.to("xla"), approximate="tanh"), expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA tensors as its reference")
def test_bfloat16_gives_cudas_bits():
    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    x = x[x.abs() < 1e4]
    assert_equal(gelu(x.to("xla")), gelu(x.cuda()).cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (0, 3), (40, 50)])
def test_values_and_gradients(shape, dtype):
    x = 3 * torch.randn(shape, dtype=dtype).t()
    actual, expected = with_gradients(gelu, x.to("xla")), with_gradients(gelu, x)
    for tensor, reference in zip(actual, expected, strict=True):
        assert tensor.dtype == dtype
        assert_close(tensor, reference, rtol=1e-5, atol=2e-5)


def test_extreme_values():
    x = torch.tensor([torch.inf, 1e13, 50, 1e-30, 0, -50, -1e13])
    assert_equal(gelu(x.to("xla")), gelu(x))
    assert gelu(torch.tensor(torch.nan, device="xla")).isnan()


@pytest.mark.parametrize("transform", [torch.compile, torch.vmap, torch.inference_mode()])
def test_under_transforms(transform, fresh_compiler):
    x = 3 * torch.randn(4, 50)
    assert_close(transform(gelu)(x.to("xla")), gelu(x), rtol=1e-5, atol=1e-6)
