"""The kernels that every contestant runs."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < n) + tl.load(y + index, index < n), index < n)


@triton.jit
def add_in_place(x, y, n, BLOCK: tl.constexpr):
    add(x, y, x, n, BLOCK)


@triton.jit
def softmax(x, out, COLUMNS: tl.constexpr):
    at = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(x + at)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights))


@triton.jit
def matmul(a, b, out, SIZE: tl.constexpr):
    # Eight row tiles at a time, so that they share columns of `b` in the L2 cache.
    rows = (tl.program_id(2) * 8 + tl.program_id(0)) * 128 + tl.arange(0, 128)[:, None]
    columns = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    total = tl.zeros((128, 256), tl.float32)
    for start in range(0, SIZE, 64):
        k = start + tl.arange(0, 64)
        total = tl.dot(
            tl.load(a + rows * SIZE + k[None, :]), tl.load(b + k[:, None] * SIZE + columns), total
        )
    tl.store(out + rows * SIZE + columns, total)
