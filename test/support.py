"""Kernels and helpers that several test files use."""

import torch
import torch_xla
import torch_xla.debug.metrics as metrics
import triton
import triton.language as tl


@triton.jit
def block_of(n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return index, index < n


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    index, inside = block_of(n, BLOCK)
    tl.store(out + index, tl.load(x + index, inside) + tl.load(y + index, inside), inside)


@triton.jit
def copy(x, out, n, BLOCK: tl.constexpr):
    index, inside = block_of(n, BLOCK)
    tl.store(out + index, tl.load(x + index, inside), inside)


@triton.jit
def affine(x, out, scale, shift, n, BLOCK: tl.constexpr):
    """out = x * scale + shift. `x` and `out` may be one tensor."""
    index, inside = block_of(n, BLOCK)
    tl.store(out + index, tl.load(x + index, inside) * scale + shift, inside)


@triton.jit
def fill(out, value, n, BLOCK: tl.constexpr):
    index, inside = block_of(n, BLOCK)
    tl.store(out + index, value, inside)


@triton.jit
def row_sum(x, out, row_stride, columns, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + row, tl.sum(tl.load(x + row * row_stride + column, column < columns, other=0)))


def over(kernel, tensor, *args, block=256):
    """Launches `kernel(*args, n)` with one lane for each element of `tensor`."""
    n = tensor.numel()
    return kernel[(triton.cdiv(n, block),)](*args, n, BLOCK=block)


def stored(kernel, *args, dtype=torch.float64, **kwargs):
    out = torch.empty(1, dtype=dtype, device="xla")
    kernel[(1,)](out, *args, **kwargs)
    return out.item()


def xla(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to("xla")


def assert_close(actual, expected, **tolerances):
    actual = actual.detach().cpu()
    expected = torch.as_tensor(expected).detach().cpu().to(actual.dtype)
    torch.testing.assert_close(actual, expected, **tolerances)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def counter(name):
    return metrics.counter_value(name) or 0


def compilations():
    return (metrics.metric_data("CompileTime") or [0])[0]


def executions():
    torch_xla.core.xla_model.wait_device_ops()
    return (metrics.metric_data("ExecuteTime") or [0])[0]


def downloads():
    return (metrics.metric_data("TransferFromDeviceTime") or [0])[0]


def pending_hlo(*tensors):
    return torch_xla._XLAC._get_xla_tensors_hlo(list(tensors))
