"""The gradient of an exported `autograd.Function` is right, or asking for it raises."""

import io

import pytest
import torch
from support import affine, assert_close, over, xla


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        over(affine, x, x.detach(), out, 2.0, 0.0)
        return out, out.long()

    @staticmethod
    def backward(ctx, gradient, _):
        return 2 * gradient


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        over(affine, x, x, x, 2.0, 0.0)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class DoubleInPyTorch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


bound_early = Double.apply


def out_of_place(x):
    return bound_early(x)[0]


def in_place(x):
    y = x.clone()
    DoubleInPlace.apply(y)
    return y


class Model(torch.nn.Module):
    def __init__(self, double):
        super().__init__()
        self.double = double
        self.scale = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return (x + self.double(x)) * self.scale


def exported(double, strict, requires_grad=False, decomposed=False):
    example = xla(torch.randn(8)).requires_grad_(requires_grad)
    program = torch.export.export(Model(double).to("xla"), (example,), strict=strict)
    torch.export.save(program.run_decompositions() if decomposed else program, file := io.BytesIO())
    return torch.export.load(file).module()


@pytest.mark.parametrize(
    ("double", "strict", "requires_grad", "decomposed"),
    [
        (out_of_place, False, False, False),
        (out_of_place, False, True, True),
        (out_of_place, True, False, False),
        (out_of_place, True, True, False),
        (in_place, False, True, False),
        (in_place, True, False, False),
    ],
)
def test_a_function_that_launches(double, strict, requires_grad, decomposed):
    module, x = exported(double, strict, requires_grad, decomposed), torch.randn(8)
    module(xla(x)).sum().backward()
    assert_close(module.scale.grad, 3 * x)
    with pytest.raises(RuntimeError, match="has no gradient"):
        module(xla(x).requires_grad_()).sum().backward()


def test_a_function_of_pytorchs_operators_is_left_as_it_is():
    leaf = xla(torch.randn(8)).requires_grad_()
    exported(DoubleInPyTorch.apply, strict=False)(leaf).sum().backward()
    assert_close(leaf.grad, torch.full((8,), 3.0))
