"""What is proved of a kernel's addresses, against those that the interpreter sees it use."""

import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from host.interpreter_launch import Launch
from kernel.random_kernels import kernel_for

from torch_xla_triton.host import interpreter
from torch_xla_triton.kernel.footprint import accesses
from torch_xla_triton.kernel.footprint.sums import Programs
from torch_xla_triton.kernel.footprint.ttir import Unproved

# Of the first argument, in the interpreter. The others are far above it.
ADDRESS = 1 << 44
NEEDS_BLOCK_POINTERS = pytest.mark.skipif(
    tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9), reason="Triton 3.9 removed them"
)


class Recorder:
    """Memory that holds small random numbers, and notes the bytes written."""

    def __init__(self, seed):
        self.rng, self.changes, self.written = np.random.default_rng(seed), 0, []

    def read(self, addresses, dtype):
        return self.rng.integers(-3, 12, addresses.size).astype(dtype)

    def write(self, addresses, values):
        offsets = addresses.astype(np.int64) - ADDRESS
        self.changes += 1
        self.written += [*offsets.tolist(), *(offsets + values.itemsize - 1).tolist()]


def compiled_with(kernel, scalars):
    return Launch(kernel, torch.zeros(1), torch.zeros(1, dtype=torch.int32), *scalars).compiled


def check_bounds(compiled, grid, scalars, part, monkeypatch):
    """Nothing tighter than the truth is proved. Returns whether the truth itself is."""
    memory = Recorder(0)
    monkeypatch.setattr(interpreter, "Memory", lambda regions: memory)
    leaves = [ADDRESS, 2 * ADDRESS, *(np.int32(each).tobytes() for each in scalars)]
    interpreter.interpret(compiled, grid, leaves, [], part)
    programs = Programs([(ids[0], ids[-1]) for ids in part])
    found = [each for each in accesses.find(compiled.asm["ttir"], grid, scalars) if each.writes]

    def is_proved(start, stop):
        return all(each.stays_within(programs, start, stop) for each in found)

    if not memory.written:
        return False
    start, stop = min(memory.written), max(memory.written) + 1
    assert not is_proved(start + 1, ADDRESS) and not is_proved(-ADDRESS, stop - 1)
    return is_proved(start, stop)


@triton.jit
def masked_row(x, table, stride, n, _):
    columns = tl.arange(0, 16)
    tl.store(x + tl.program_id(0).to(tl.int64) * stride + columns, 1.0, columns < n)


@triton.jit
def tiles_in_a_loop(x, table, stride, n, _):
    lanes = tl.arange(0, 4)
    pointers = x + (tl.program_id(0) * 4 + lanes[:, None]) * stride + lanes[None, :]
    for k in range(tl.cdiv(n, 4)):
        tl.store(pointers, 1.0, lanes[None, :] < n - k * 4)
        pointers += 4


@triton.jit
def rows_in_a_loop(x, table, stride, each, rows):
    program = tl.program_id(0)
    for row in range(program * each, min((program + 1) * each, rows)):
        tl.store(x + row * stride, 1.0)


@triton.jit
def grouped_tiles(x, table, rows, columns, group):
    """The order of Triton's tutorial on matrix products."""
    program = tl.program_id(0)
    first = program // (group * columns) * group
    size = min(rows - first, group)
    within = program % (group * columns)
    tl.store(x + (first + within % size) * columns + within // size, 1.0)


@triton.jit
def block_pointer(x, table, stride, n, rows):
    block = tl.make_block_ptr(x, (rows, n), (stride, 1), (tl.program_id(0) * 2, 0), (2, 8), (1, 0))
    tl.store(block, tl.zeros((2, 8), tl.float32), boundary_check=(0, 1))


@triton.jit
def returns_early(x, table, stride, n, _):
    if tl.program_id(1) >= n:
        return
    tl.store(x + tl.program_id(0) * stride + tl.program_id(1), 1.0)


@pytest.mark.parametrize(
    ("kernel", "scalars"),
    [
        (masked_row, (12, 10, 0)),
        (tiles_in_a_loop, (10, 10, 0)),
        (rows_in_a_loop, (7, 3, 24)),
        (grouped_tiles, (4, 2, 2)),
        pytest.param(block_pointer, (5, 5, 16), marks=NEEDS_BLOCK_POINTERS),
        (returns_early, (2, 2, 0)),
    ],
)
def test_common_kernels_are_bounded_exactly(kernel, scalars, monkeypatch):
    compiled = compiled_with(kernel, scalars)
    for ids in range(4), range(4, 8):
        assert check_bounds(compiled, (8, 3, 1), scalars, [ids, range(3), range(1)], monkeypatch)


def test_a_scalar_that_may_change_bounds_nothing():
    text = compiled_with(masked_row, (12, 10, 0)).asm["ttir"]
    programs = Programs([(0, 1), (0, 0), (0, 0)])
    for scalars, expected in ((12, 10, None), True), ((None, 10, 0), False), ((12, None, 0), False):
        [store] = accesses.find(text, (8, 1, 1), scalars)
        assert store.stays_within(programs, 0, 4 * 24) is expected


@triton.jit
def through_an_integer(x, table):
    tl.store((x.to(tl.int64) ^ 4).to(tl.pointer_type(tl.float32)), 1.0)


@triton.jit
def either_argument(x, table):
    tl.store(x.to(table.dtype) if tl.program_id(0) else table, 1)


@triton.jit(noinline=True)
def store_one(x):
    tl.store(x, 1.0)


@triton.jit
def not_inlined(x, table):
    store_one(x)


@triton.jit
def assembly(x, table):
    address = tl.load(table).to(tl.int64)
    text: tl.constexpr = "ld.global.f32 $0, [$1];"
    tl.store(x, tl.inline_asm_elementwise(text, "=f,l", [address], tl.float32, True, 1))


@pytest.mark.parametrize("kernel", [through_an_integer, either_argument, not_inlined, assembly])
def test_nothing_is_proved_where_a_pointer_is_lost(kernel):
    with pytest.raises(Unproved):
        accesses.find(compiled_with(kernel, ()).asm["ttir"], (2, 1, 1), ())


@pytest.mark.sweep
@pytest.mark.parametrize(
    "seeds",
    [range(n, n + 50) for n in range(0, 600, 50)],
    ids=lambda seeds: seeds.start,
)
def test_random_kernels(seeds, tmp_path, monkeypatch):
    exact = 0
    for seed in seeds:
        kernel, source = kernel_for(seed, tmp_path)
        compiled, rng = compiled_with(kernel, (2, 2, 2)), random.Random(seed)
        for _ in range(8):
            scalars = rng.randint(1, 6), rng.randint(1, 9), rng.randint(-2, 14)
            grid = rng.randint(1, 8), rng.randint(1, 2), 1
            first = rng.randrange(grid[0])
            part = [range(first, min(first + rng.randint(1, 3), grid[0])), range(grid[1]), range(1)]
            try:
                exact += check_bounds(compiled, grid, scalars, part, monkeypatch)
            except AssertionError:
                pytest.fail(f"seed {seed}: grid {grid}, part {part}, scalars {scalars}\n{source}")
    assert exact, "no bound was tight, so a wrong one could hide"
