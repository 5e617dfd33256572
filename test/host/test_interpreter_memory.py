"""Atomics, block pointers and tensor descriptors."""

import pytest
import torch
import triton
import triton.language as tl
from interpreter_launch import assert_equal, launch, random
from triton.tools.tensor_descriptor import TensorDescriptor

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_atomics_on_repeated_addresses(dtype):
    @triton.jit
    def kernel(totals, seen):
        i = tl.arange(0, 8)
        tl.store(seen + i, tl.atomic_add(totals + i % 2, i + 1, mask=i < 7), i < 7)

    totals, seen = torch.tensor([10, 20], dtype=dtype), torch.zeros(8, dtype=dtype)
    launch(kernel, totals, seen)
    assert totals.tolist() == [26, 32]
    assert seen.tolist() == [10, 20, 11, 22, 14, 26, 19, 0]


def test_float_extremes_under_a_lock():
    @triton.jit
    def kernel(x, out, lock):
        value = tl.load(x + tl.program_id(0))
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.atomic_max(out, value)
        tl.atomic_min(out + 1, value)
        tl.atomic_xchg(lock, 0)

    x, out = random(16), torch.tensor([-9.0, 9.0])
    launch(kernel, x, out, torch.zeros(1, dtype=torch.int32), grid=(16,))
    assert_equal(out, [x.max(), x.min()])


def test_one_load_from_two_buffers_into_booleans():
    @triton.jit
    def kernel(x, y, out):
        i = tl.arange(0, 8)
        tl.store(out + i, tl.load(tl.where(i % 2 == 0, x + i, y + i)) > 0)

    x, y, out = random(8), random(8, seed=1), torch.zeros(8, dtype=torch.bool)
    launch(kernel, x, y, out)
    assert torch.equal(out, torch.where(torch.arange(8) % 2 == 0, x, y) > 0)


@pytest.mark.skipif(TRITON >= (3, 9), reason="Triton 3.9 removed block pointers")
def test_block_pointers_pad_and_advance():
    @triton.jit
    def kernel(x, out):
        source = tl.make_block_ptr(x, (6,), (1,), (0,), (4,), (0,))
        target = tl.make_block_ptr(out, (7,), (1,), (0,), (4,), (0,))
        for _ in range(2):
            block = tl.load(source, boundary_check=(0,), padding_option="nan")
            tl.store(target, block, boundary_check=(0,))
            source, target = tl.advance(source, (4,)), tl.advance(target, (4,))

    x, out = random(6, dtype=torch.bfloat16), torch.zeros(8, dtype=torch.bfloat16)
    launch(kernel, x, out)
    assert_equal(out, [*x, float("nan"), 0])


def test_host_and_device_descriptors():
    @triton.jit
    def kernel(source, out):
        target = tl.make_tensor_descriptor(out, [source.shape[0] + 1, 16], [16, 1], [8, 8])
        offsets = [tl.program_id(0) * 8, tl.program_id(1) * 8]
        target.store(offsets, -source.load(offsets))

    x, out = random(12, 16, dtype=torch.bfloat16), torch.ones(14, 16, dtype=torch.bfloat16)
    launch(kernel, TensorDescriptor.from_tensor(x, [8, 8], "nan"), out, grid=(2, 2))
    assert_equal(out[:12], -x)
    assert out[12].isnan().all()
    assert (out[13] == 1).all()


@pytest.mark.parametrize(("dtype", "expected"), [(torch.int32, 7), (torch.uint32, -3)])
def test_descriptor_atomics(dtype, expected):
    @triton.jit
    def kernel(target):
        target.atomic_add([0, 0], tl.full([8, 8], 2, target.dtype))
        target.atomic_max([0, 0], tl.full([8, 8], 7, target.dtype))

    x = torch.full((6, 8), -5, dtype=torch.int32)
    launch(kernel, TensorDescriptor.from_tensor(x.view(dtype), [8, 8]))
    assert (x == expected).all()
