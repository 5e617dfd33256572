"""The write analysis finds every write, and spares what is only read."""

import importlib.util
import random

import pytest
import torch
import triton
import triton.language as tl
from support import assert_equal, xla

from torch_xla_triton.kernel import access
from torch_xla_triton.kernel.compiled import Kernel


@triton.jit
def in_a_loop(out, steps):
    pointer = out + tl.arange(0, 16)
    for _ in range(steps):
        tl.store(pointer, 7)
        pointer += 16


@triton.jit(noinline=True)
def store_seven(pointer):
    tl.store(pointer, 7)


@triton.jit
def in_a_helper(out, steps):
    for index in range(steps * 16):
        store_seven(out + index)


@triton.jit
def in_assembly(out, steps):
    tl.inline_asm_elementwise(
        "st.global.b32 [$1], 7; mov.b32 $0, 0;",
        "=r,l",
        [out + tl.arange(0, 64)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def by_a_descriptor_atomic(out, steps):
    descriptor = tl.make_tensor_descriptor(out, [8, 8], [8, 1], [8, 8])
    descriptor.atomic_add([0, 0], tl.full((8, 8), 7, tl.int32))


@triton.jit
def through_an_integer(out, steps):
    address = out.to(tl.int64) + 4 * tl.arange(0, 64)
    tl.store(address.to(tl.pointer_type(tl.int32)), 7)


@pytest.mark.parametrize(
    "kernel",
    [
        in_a_loop,
        in_a_helper,
        through_an_integer,
        pytest.param(in_assembly, marks=pytest.mark.gpu),
        by_a_descriptor_atomic,
    ],
)
def test_indirect_writes(kernel):
    if (
        kernel is by_a_descriptor_atomic
        and triton.runtime.driver.active.get_current_target().arch < 90
    ):
        pytest.skip("needs compute capability 9.0")
    out = torch.zeros(64, dtype=torch.int32, device="xla")
    kernel[(1,)](out, 4)
    assert out.tolist() == [7] * 64


def test_pointers_carried_by_one_loop_are_told_apart():
    @triton.jit
    def stream(x, out, log, steps):
        for _ in range(steps):
            tl.store(out, tl.load(x))
            x += 1
            out += 1
        while tl.load(x) > 0:
            tl.store(log, 1)
            x += 1
            log += 1

    compiled = stream.warmup(torch.float32, torch.float32, torch.float32, 5, grid=(1,))
    assert Kernel.of(compiled).access == access.Access((False, True, True), False, False)


def test_a_failed_analysis_counts_everything_as_written(monkeypatch):
    @triton.jit
    def add_one(x, out):
        tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + 1)

    monkeypatch.setattr(access, "analyze", lambda compiled: 1 / 0)
    x = torch.randn(4)
    on_device, out = xla(x), torch.empty(4, device="xla")
    with pytest.warns(UserWarning, match="'add_one' could not be analysed"):
        add_one[(1,)](on_device, out)
    assert_equal(out, x + 1)
    assert_equal(on_device, x)


# Each moves pointers among the variables a, b and c, or writes through one. `k` is 3.
STATEMENTS = [
    "{x} = {y} + 1",
    "{x}, {y} = {y}, {x}",
    "{x} = tl.where(k > {n}, {y}, {z})",
    "if k > {n}:\n        {x} = {y}",
    "if k > {n}:\n        {x} = {y} + 1\n    else:\n        {x} = {z}",
    "for _ in range(k - {n} % 3):\n        {x}, {y} = {y}, {x} + 1",
    "for _ in range(k):\n        if k > {n}:\n            a, b, c = b, c, a",
    "i = 0\n    while i < k - {n} % 3:\n        {x}, {y} = {y}, {x}\n        i += 1",
    "{x} = choose({y}, {z}, k > {n})",
    "{x} = ({y}.to(tl.int64) + 4).to(tl.pointer_type(tl.int32))",
    "if k > {n} + 2:\n        return",
]
WRITES = [
    "tl.store({x}, tl.load({y}) + 1000)",
    "tl.store({x} + tl.arange(0, 2), 1000)",
    "tl.atomic_add({x}, 1000)",
    "tl.atomic_xchg({x}, 1000)",
    "poke({x})",
]
PRELUDE = """
import triton
import triton.language as tl

@triton.jit
def choose(first, second, condition):
    if condition:
        return first
    return second

@triton.jit(noinline=True)
def poke(pointer):
    tl.store(pointer, 1000)

@triton.jit
def kernel(a, b, c, k):
"""


@pytest.mark.parametrize("seed", range(25))
def test_no_write_of_a_random_kernel_is_missed(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    lines = [*rng.choices(STATEMENTS, k=4), rng.choice(WRITES)]
    lines.insert(rng.randrange(5), rng.choice(WRITES))
    body = ""
    for line in lines:
        x, y, z = rng.sample("abc", 3)
        body += f"    {line.format(x=x, y=y, z=z, n=rng.randrange(6))}\n"
    source = tmp_path / "generated.py"
    source.write_text(PRELUDE + body)

    def results():
        spec = importlib.util.spec_from_file_location("generated", source)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        tensors = [xla(torch.arange(64, dtype=torch.int32) + 100 * i) for i in range(3)]
        module.kernel[(1,)](*tensors, 3, num_warps=1)
        return torch.stack(tensors).cpu()

    analysed = results()
    # The reference writes everything back.
    monkeypatch.setattr(access, "analyze", lambda _: access.Access((True,) * 3, False, False))
    assert_equal(analysed, results())
