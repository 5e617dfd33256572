"""Functions that launch kernels on a `[3, length, 8]` tensor, each with its value on the CPU."""

import math

import torch
import triton
import triton.language as tl
from integration_kernels import SQUARES
from support import add, affine, block_of, fill, over, row_sum
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton import triton_call


@triton.jit
def note_grid(out):
    x, y = tl.program_id(0), tl.program_id(1)
    tl.atomic_add(out, 1.0)
    tl.atomic_max(out + 1, x + 0.0)
    tl.atomic_max(out + 2, y + 0.0)
    tl.store(out + 3, tl.num_programs(0) * 1000.0 + tl.num_programs(1) + tl.num_programs(2) / 4)


@triton.jit
def strided_sums(x, out, strides, sizes, COLUMNS: tl.constexpr):
    """Adds up the second dimension. Each program takes every `num_programs`-th example."""
    columns = tl.arange(0, COLUMNS)
    for example in range(tl.program_id(0), sizes[0], tl.num_programs(0)):
        total = tl.zeros([COLUMNS], tl.float32)
        for row in range(sizes[1]):
            total += tl.load(x + example * strides[0] + row * strides[1] + columns * strides[2])
        tl.store(out + example * COLUMNS + columns, total)


@triton.jit
def reverse(x, out, n, BLOCK: tl.constexpr):
    index, inside = block_of(n, BLOCK)
    tl.store(out + index, tl.load(x + n - 1 - index, inside), inside)


@triton.jit
def split_sum(x, out, n, per_program, wide: tl.int64):
    start = tl.program_id(0) * per_program
    total = 0.0
    for i in range(start, tl.minimum(start + per_program, n)):
        total += tl.load(x + i)
    tl.store(out + tl.program_id(0), total + (wide >> 32))


@triton.jit
def last_rows(source, out, length):
    rows = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None]
    tile = source.load([2 * length + tl.program_id(0) * 4, 0])
    tl.store(out + rows * 8 + tl.arange(0, 8), tile, rows < length)


@triton.jit(noinline=True)
def _width():
    return tl.num_programs(0)


@triton.jit
def note_width(out):
    tl.store(out, _width())


@triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 512)], key=["n"])
@triton.jit
def tuned_double(x, out, n, BLOCK: tl.constexpr):
    index, inside = block_of(n, BLOCK)
    tl.store(out + index, 2 * tl.load(x + index, inside), inside)


def _grid(x):
    out = x.new_zeros(4)
    note_grid[(x.shape[1] // 2, x.shape[1] % 3 + 1)](out)
    return out


def _grid_on_cpu(x):
    wide, tall = x.shape[1] // 2, x.shape[1] % 3 + 1
    return torch.tensor([wide * tall, wide - 1, tall - 1, wide * 1000 + tall + 0.25])


def _memory(x):
    out = torch.empty_like(x)
    over(reverse, x, x.exp(), out)
    return out


def _strides(x):
    turned, out = (x * 2).transpose(0, 1).contiguous().transpose(0, 1), x.new_empty(3, 8)
    strided_sums[(2,)](turned, out, turned.stride(), (3, x.shape[1]), 8)
    return out


def _in_place(x):
    y = x + 1
    over(affine, y, y, y, 1 / x.shape[1], x.shape[1])
    return y


def _no_input(x):
    out = torch.empty(x.shape[1], 5, device=x.device)
    over(fill, out, out, x.shape[1] + 0.5)
    return out


def _parts(x):
    row, out = x[0, :, 0].contiguous(), x.new_empty(4)
    split_sum[(4,)](row, out, len(row), math.ceil(len(row) / 4), len(row) * 2**32)
    return out


def _parts_on_cpu(x):
    row, each = x[0, :, 0], math.ceil(x.shape[1] / 4)
    return torch.stack([row[i * each : (i + 1) * each].sum() + len(row) for i in range(4)])


def _tuned(x):
    out = torch.empty_like(x)
    tuned_double[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, out, x.numel())
    return out


def _fixed_offset(x):
    rows, out = (x * 2).view(-1, 8), x.new_empty(3 * x.shape[1])
    row_sum[(len(rows),)](rows[:, 3:], out, 8, 5, BLOCK=8)
    return out


def _changing_offset(x):
    """In `y`, the offsets need not be multiples of 16 bytes."""
    y, out = x[..., :5] * 2, x.new_zeros(2, x.shape[1], 5)
    over(add, out[1], y[1], y[2], out[1])
    return out


def _block_from_size(x):
    rows, out = x.transpose(1, 2).contiguous(), x.new_empty(3, 8)
    length = x.shape[1]
    row_sum[(24,)](rows, out, length, length, BLOCK=16 if length <= 16 else 64)
    return out


def _beside_its_copy(x):
    y = x.clone()
    over(add, x, x, y, y)
    return y


def _triton_call(x):
    n = x.numel()
    return triton_call(x * 2, kernel=reverse, grid=triton.cdiv(n, 64), out=x, n=n, BLOCK=64)


def _descriptor(x):
    out = torch.empty_like(x[0])
    source = TensorDescriptor.from_tensor(x.view(-1, 8) * 2, [4, 8])
    last_rows[(triton.cdiv(len(out), 4),)](source, out, len(out))
    return out


CASES = {
    "grid": (_grid, _grid_on_cpu),
    "memory": (_memory, lambda x: x.exp().flip(0, 1, 2)),
    "strides": (_strides, lambda x: 2 * x.sum(1)),
    "in_place": (_in_place, lambda x: (x + 1) / x.shape[1] + x.shape[1]),
    "no_input": (_no_input, lambda x: torch.full((x.shape[1], 5), x.shape[1] + 0.5)),
    "parts": (_parts, _parts_on_cpu),
    "tuned": (_tuned, lambda x: 2 * x),
    "fixed_offset": (_fixed_offset, lambda x: 2 * x[..., 3:].sum(2).flatten()),
    "changing_offset": (
        _changing_offset,
        lambda x: torch.stack([0 * x[0], 2 * (x[1] + x[2])])[..., :5],
    ),
    "block_from_size": (_block_from_size, lambda x: x.sum(1)),
    "beside_its_copy": (_beside_its_copy, lambda x: 2 * x),
    "triton_call": (_triton_call, lambda x: 2 * x.flip(0, 1, 2)),
    "descriptor": (_descriptor, lambda x: 2 * x[2]),
    "triton_op": (SQUARES["triton_op"], torch.square),
}
