"""Kernels, differentiable functions made of them, and helpers for the integration tests."""

import torch
import triton
import triton.language as tl
from support import block_of


@triton.jit
def square_forward(x, out, n, BLOCK: tl.constexpr):
    index, inside = block_of(n, BLOCK)
    value = tl.load(x + index, inside)
    tl.store(out + index, value * value, inside)


@triton.jit
def square_backward(x, gradient, out, n, BLOCK: tl.constexpr):
    index, inside = block_of(n, BLOCK)
    tl.store(
        out + index, 2 * tl.load(x + index, inside) * tl.load(gradient + index, inside), inside
    )


@triton.jit
def double_2d(x, out, x_row, x_column, out_row, out_column, R: tl.constexpr, C: tl.constexpr):
    row, column = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    value = tl.load(x + row * x_row + column * x_column)
    tl.store(out + row * out_row + column * out_column, 2 * value)


@triton.jit
def store_then_scale(p, q, N: tl.constexpr):
    """Gives 20 only if `p` and `q` are one memory."""
    index = tl.arange(0, N)
    tl.store(p + index, 5.0)
    tl.debug_barrier()
    tl.store(q + index, tl.load(q + index) * 4)


@triton.jit
def two_results(x, first, second, N: tl.constexpr):
    index = tl.arange(0, N)
    tl.store(first + index, tl.load(x + index) + 1)
    tl.store(second + index, tl.load(x + index) * 3)


def elementwise(kernel, *inputs):
    inputs = [tensor.contiguous() for tensor in inputs]
    out = torch.empty_like(inputs[0])
    n = out.numel()
    kernel[(triton.cdiv(n, 64),)](*inputs, out, n, BLOCK=64)
    return out


def double_into(x, out):
    double_2d[(1,)](x, out, *x.stride(), *out.stride(), *x.shape)
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return elementwise(square_forward, x)

    @staticmethod
    def backward(ctx, gradient):
        return elementwise(square_backward, *ctx.saved_tensors, gradient)


def _square_operators(define, name, wrap):
    @define(f"integration::{name}_backward", mutates_args=())
    def backward(x: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        return elementwise(wrap(square_backward), x, gradient)

    @define(f"integration::{name}", mutates_args=())
    def forward(x: torch.Tensor) -> torch.Tensor:
        return elementwise(wrap(square_forward), x)

    if define is torch.library.custom_op:
        forward.register_fake(lambda x: x.new_empty(x.shape))
        backward.register_fake(lambda x, gradient: x.new_empty(x.shape))
    forward.register_autograd(
        lambda ctx, gradient: backward(*ctx.saved_tensors, gradient),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return forward


SQUARES = {
    "function": Square.apply,
    "triton_op": _square_operators(torch.library.triton_op, "square", torch.library.wrap_triton),
    "custom_op": _square_operators(torch.library.custom_op, "opaque_square", lambda k: k),
}


def leaves(*tensors, device="xla"):
    return [tensor.detach().to(device).requires_grad_() for tensor in tensors]


def compiled(function, **options):
    return torch.compile(function, backend="openxla", fullgraph=True, **options)
