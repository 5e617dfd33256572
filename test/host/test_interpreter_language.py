"""Arguments, names, calls and control flow follow the compiler's rules."""

from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from interpreter_launch import Launch, assert_equal, launch, random
from triton.language.extra.libdevice import rsqrt

exp = tl.exp


class Strides(NamedTuple):
    row: int
    column: int


@triton.jit
def double(x):
    return x * 2


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def test_masked_add_over_a_grid():
    x, y, out = random(100), random(100, seed=1), torch.zeros(100)
    launch(add, x, y, out, 100, BLOCK=32, grid=(4,))
    assert_equal(out, x + y)


def test_nothing_is_patched():
    spaces = [tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction]
    x = random(100)
    prepared = Launch(add, x, x, torch.zeros(100), 100, BLOCK=32)
    before = [dict(globals()), *(dict(vars(space)) for space in spaces)]
    prepared.run()
    for old, new in zip(before, [globals(), *map(vars, spaces)], strict=True):
        assert old.keys() == new.keys()
        assert all(old[name] is new[name] for name in old)


def test_scalars_have_their_compiled_types():
    @triton.jit
    def kernel(out, real, big, flag):
        tl.store(out, real)
        tl.store(out + 1, big + 1)
        tl.store(out + 2, flag + flag)
        tl.store(out + 3, -7 // 2)
        seven = -7
        tl.store(out + 4, seven // 2)

    out = torch.zeros(5, dtype=torch.float64)
    launch(kernel, out, 0.1, 2**40, True)
    assert_equal(out, [torch.tensor(0.1).item(), 2**40 + 1, 0, -4, -3])


def test_tuples_and_constants():
    @triton.jit
    def kernel(tensors, strides, bias, F: tl.constexpr, DTYPE: tl.constexpr, MODE: tl.constexpr):
        x, out = tensors[0], tensors[1][0]
        i = tl.arange(0, 2)[:, None] * strides.row + tl.arange(0, 4)[None, :] * strides.column
        value = F(tl.load(x + i).to(DTYPE))
        if bias is not None:
            value += bias
        if MODE == "negate":
            value = -value
        tl.store(out + i, value)

    x, out = random(2, 4), torch.zeros(2, 4)
    launch(kernel, (x, (out, None)), Strides(4, 1), None, F=double, DTYPE=tl.float16, MODE="negate")
    assert_equal(out, -2 * x.half())


def test_closures_aliases_and_imported_libdevice():
    def make(helper):
        @triton.jit
        def kernel(x, out):
            i = tl.arange(0, 8)
            tl.store(out + i, helper(rsqrt(exp(tl.load(x + i)))))

        return kernel

    x, out = random(8), torch.zeros(8)
    launch(make(double), x, out)
    torch.testing.assert_close(out, 2 * x.exp().rsqrt())


def test_a_helper_redefined_after_the_first_launch_is_not_seen(monkeypatch):
    @triton.jit
    def kernel(x):
        tl.store(x, double(tl.load(x)))

    x = torch.ones(1)
    prepared = Launch(kernel, x)
    prepared.run()
    monkeypatch.setitem(globals(), "double", None)
    prepared.run()
    assert x.item() == 4


def test_loops():
    @triton.jit
    def kernel(out, n, step):
        total = 0
        for i in range(-n, 0):
            HALF: tl.constexpr = 2
            total += i // HALF + i.to(tl.int8)
        tl.store(out, total)
        digits = 0
        for i in tl.range(n, 0, -2, num_stages=2):
            digits = digits * 10 + i
        for i in tl.static_range(1, 3):
            digits = digits * 10 + tl.sum(tl.full([2 * i], 1, tl.int32))
        tl.store(out + 1, digits)
        trips = 0
        for _ in range(n, 0, step):
            trips += 1
        while trips < n:
            trips += 3
        tl.store(out + 2, trips)

    out = torch.zeros(3, dtype=torch.int32)
    launch(kernel, out, 5, -1)
    assert out.tolist() == [-6 - 15, 53124, 6]


@triton.jit
def sign_times_seven(x):
    if x < 0:
        return -7
    return 7


def test_early_returns_and_conditional_expressions():
    @triton.jit
    def kernel(out):
        program = tl.program_id(0) + 2 * tl.program_id(1)
        if program == 3:
            return
        tl.store(out + program, sign_times_seven(program - 1) // 2 + (100 if program == 2 else 0))

    out = torch.zeros(4, dtype=torch.int32)
    launch(kernel, out, grid=(2, 2))
    assert out.tolist() == [-3, 3, 103, 0]


@pytest.mark.filterwarnings("ignore:Logical operators")
def test_python_operators_on_blocks():
    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 16)
        value = tl.load(x + i)
        chosen = (value > 0 and value < 1) or not (value > -1)
        tl.store(out + i, tl.where(chosen, min(value, 0.5), max(value, 0.0)))

    x, out = random(16), torch.zeros(16)
    launch(kernel, x, out)
    chosen = (x > 0) & (x < 1) | (x <= -1)
    assert_equal(out, torch.where(chosen, x.clamp(max=0.5), x.clamp(min=0)))


def test_prints(capfd):
    @triton.jit
    def kernel(x):
        tl.static_print("while compiling")
        tl.device_print("value", tl.load(x + tl.arange(0, 2)))

    x = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    prepared = Launch(kernel, x)
    capfd.readouterr()
    prepared.run()
    assert capfd.readouterr().out.splitlines() == [
        "pid (0, 0, 0) idx (0) value: 1.500000",
        "pid (0, 0, 0) idx (1) value: -2.000000",
    ]


@tl.core._aggregate
class Window:
    base: tl.tensor
    size: tl.constexpr

    @tl.core.builtin
    def __init__(self, base, size, _semantic=None):
        self.base = base
        self.size = tl.constexpr(size)

    @triton.jit
    def total(self, scale=2):
        return tl.sum(tl.load(self.base + tl.arange(0, self.size))) * scale


@triton.constexpr_function
def squared(n):
    return n * n


def test_aggregates_constant_functions_and_comprehensions():
    @triton.jit
    def kernel(x, out, SIZES: tl.constexpr):
        window = Window(x, squared(SIZES[0]))
        first, second = [double(v) for v in (window.total(), window.total(scale=SIZES[1]))]
        tl.store(out, first)
        tl.store(out + 1, second)

    x, out = random(4), torch.zeros(2)
    launch(kernel, x, out, SIZES=(2, 3))
    torch.testing.assert_close(out, x.sum() * torch.tensor([4, 6]))
