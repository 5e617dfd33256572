"""Kernels that take tables of pointers."""

import torch
import triton
import triton.language as tl

FLOATS = tl.constexpr(tl.pointer_type(tl.float32))


def table_of(tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device=tensors[0].device)


@triton.jit
def gather(table, out, N: tl.constexpr):
    """out[i] = the first N elements at table[i], or zeros for a null pointer."""
    row, index = tl.program_id(0), tl.arange(0, N)
    address = tl.load(table + row)
    values = tl.load(address.to(FLOATS) + index, address != 0, other=0)
    tl.store(out + row * N + index, values)


def gathered(table, n=4):
    out = torch.empty(len(table), n, device=table.device)
    gather[(len(table),)](table, out, n)
    return out


@triton.jit
def accumulate(targets, sources, scale, N: tl.constexpr):
    """targets[i] += scale * sources[i]"""
    target = tl.load(targets + tl.program_id(0)).to(FLOATS) + tl.arange(0, N)
    source = tl.load(sources + tl.program_id(0)).to(FLOATS) + tl.arange(0, N)
    tl.store(target, tl.load(target) + scale * tl.load(source))


@triton.jit
def products(problems, BLOCK: tl.constexpr):
    """A row of `problems` is: the addresses of a, b and c; m, n and k; the strides of a and b."""
    row = problems + tl.program_id(0) * 10
    a, b, c = tl.load(row).to(FLOATS), tl.load(row + 1).to(FLOATS), tl.load(row + 2).to(FLOATS)
    m, n, k = tl.load(row + 3), tl.load(row + 4), tl.load(row + 5)
    a_down, a_across = tl.load(row + 6), tl.load(row + 7)
    b_down, b_across = tl.load(row + 8), tl.load(row + 9)
    down, across = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    for top in range(0, m, BLOCK):
        for left in range(0, n, BLOCK):
            i, j, total = top + down, left + across, tl.zeros((BLOCK, BLOCK), tl.float32)
            for at in range(0, k, BLOCK):
                column, line = at + across, at + down
                x = tl.load(a + i * a_down + column * a_across, (i < m) & (column < k), 0)
                y = tl.load(b + line * b_down + j * b_across, (line < k) & (j < n), 0)
                total += tl.dot(x, y, input_precision="ieee")
            tl.store(c + i * n + j, total, (i < m) & (j < n))


def grouped_matmul(lefts, rights, kernel=products, **options):
    results = [a.new_empty(len(a), b.shape[1]) for a, b in zip(lefts, rights, strict=True)]
    rows = [
        [a.data_ptr(), b.data_ptr(), c.data_ptr(), *c.shape, len(b), *a.stride(), *b.stride()]
        for a, b, c in zip(lefts, rights, results, strict=True)
    ]
    kernel[(len(rows),)](torch.tensor(rows, device=lefts[0].device), **options)
    return results


@triton.jit
def momentum(weights, gradients, velocities, sizes, rate, BLOCK: tl.constexpr):
    which = tl.program_id(0)
    weight, gradient = tl.load(weights + which).to(FLOATS), tl.load(gradients + which).to(FLOATS)
    velocity, size = tl.load(velocities + which).to(FLOATS), tl.load(sizes + which)
    for start in range(0, size, BLOCK):
        index = start + tl.arange(0, BLOCK)
        inside = index < size
        moved = 0.9 * tl.load(velocity + index, inside) + tl.load(gradient + index, inside)
        tl.store(velocity + index, moved, inside)
        tl.store(weight + index, tl.load(weight + index, inside) - rate * moved, inside)


class Momentum:
    """SGD with a momentum of 0.9, in one launch. Only the gradients' table is new in each step."""

    def __init__(self, parameters):
        self.parameters = list(parameters)
        self.velocities = [torch.zeros_like(each) for each in self.parameters]
        self.tables = table_of(self.parameters), table_of(self.velocities)
        self.sizes = torch.tensor([each.numel() for each in self.parameters], device="xla")

    def step(self, rate):
        gradients = table_of([each.grad for each in self.parameters])
        weights, velocities = self.tables
        momentum[(len(weights),)](weights, gradients, velocities, self.sizes, rate, BLOCK=64)
        for each in self.parameters:
            each.grad = None


@triton.jit
def append(pages, lengths, new, PAGES: tl.constexpr, ROWS: tl.constexpr, N: tl.constexpr):
    """Writes each sequence's new row after those that its pages hold."""
    sequence, index = tl.program_id(0), tl.arange(0, N)
    length = tl.load(lengths + sequence)
    page = tl.load(pages + sequence * PAGES + length // ROWS)
    row = (page + length % ROWS * N * 4).to(FLOATS)
    tl.store(row + index, tl.load(new + sequence * N + index))


@triton.jit
def sum_rows(pages, lengths, out, PAGES: tl.constexpr, ROWS: tl.constexpr, N: tl.constexpr):
    sequence, row, index = tl.program_id(0), tl.arange(0, PAGES * ROWS), tl.arange(0, N)
    inside = row < tl.load(lengths + sequence)
    page = tl.load(pages + sequence * PAGES + row // ROWS, inside, other=0).to(FLOATS)
    values = tl.load((page + row % ROWS * N)[:, None] + index, inside[:, None], other=0)
    tl.store(out + sequence * N + index, tl.sum(values, 0))
