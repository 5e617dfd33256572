"""Descriptors, scratch memory, clusters and the other parts of a launch."""

import contextvars

import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from support import assert_close, assert_equal, xla
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def negate(x, out):
    corner = [tl.program_id(0) * 16, tl.program_id(1) * 16]
    source = tl.make_tensor_descriptor(x, [64, 64], [64, 1], [16, 16])
    tl.make_tensor_descriptor(out, [64, 64], [64, 1], [16, 16]).store(corner, -source.load(corner))


@triton.jit
def matmul(a, b, out, K, TILE: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K, 64):
        total = tl.dot(a.load([row, k]), b.load([column, k]).T, total)
    out.store([row, column], total.to(tl.float16))


# Enough launches for one of XLA's command buffers, and enough for a batch.
MANY = [6, 16]


def check_matmul(tile, repeats=1, **options):
    a, b = torch.randint(-2, 3, (2, 256, 128)).half()
    outputs = [torch.empty(256, 256, dtype=torch.float16, device="xla") for _ in range(repeats)]
    for scale, out in enumerate(outputs, start=1):
        inputs = [TensorDescriptor.from_tensor(t, [tile, 64]) for t in (xla(a) * scale, xla(b))]
        result = TensorDescriptor.from_tensor(out, [tile, tile])
        matmul[(256 // tile, 256 // tile)](*inputs, result, 128, tile, **options)
    torch_xla.sync()
    for scale, out in enumerate(outputs, start=1):
        assert_equal(out, scale * a.float() @ b.float().T)
    return outputs


@pytest.mark.parametrize("with_allocator", [False, True])
def test_descriptors_made_on_the_device(with_allocator):
    def negate_twice():
        if with_allocator:
            triton.set_allocator(lambda size, alignment, stream: torch.empty(size, device="cuda"))
        x = torch.randn(64, 64)
        once, twice = torch.empty(64, 64, device="xla"), torch.empty(64, 64, device="xla")
        negate[(4, 4)](xla(x), once)
        negate[(4, 4)](once, twice)
        torch_xla.sync()
        assert_equal(once, -x)
        assert_equal(twice, x)

    contextvars.copy_context().run(negate_twice)


@pytest.mark.parametrize("repeats", MANY)
def test_descriptors_made_on_the_host_follow_their_buffers(repeats):
    held = []  # So that no address comes round again.
    for _ in range(3):
        held += check_matmul(128, repeats=repeats)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_descriptor_of_a_slice_with_nan_padding(dtype):
    @triton.jit
    def corner(x, out):
        at = tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(out + at, x.load([0, 0]))

    x = torch.randn(9, 8).to(dtype)
    out = torch.empty(8, 16, dtype=dtype, device="xla")
    corner[(1,)](TensorDescriptor.from_tensor(xla(x)[4:], [8, 16], padding="nan"), out)
    expected = torch.nn.functional.pad(x[4:], (0, 8, 0, 3), value=float("nan"))
    assert_close(out, expected, equal_nan=True)


def test_a_misaligned_descriptor_is_refused():
    x = torch.zeros(64 * 64 + 1, dtype=torch.float16, device="xla")
    with pytest.raises(AssertionError, match="16-byte aligned"):
        TensorDescriptor.from_tensor(x[1:].view(64, 64), [64, 64])
    shifted = TensorDescriptor.from_tensor(x[:-1].view(64, 64), [64, 64])
    shifted.base = x[1:].view(64, 64)
    with pytest.raises(ValueError, match="'matmul': argument 'a' must start on a 16-byte boundary"):
        matmul[(1, 1)](shifted, shifted, shifted, 64, 64)


@pytest.mark.hopper
@pytest.mark.parametrize("repeats", [1, *MANY])
def test_clusters(repeats):
    held = []
    for _ in range(2):
        held += check_matmul(128, num_ctas=2, repeats=repeats)


@pytest.mark.hopper
def test_warp_specialization():
    @triton.jit
    def specialized(a, b, out, M, N, K):
        left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [128, 64])
        right = tl.make_tensor_descriptor(b, [N, K], [K, 1], [128, 64])
        result = tl.make_tensor_descriptor(out, [M, N], [N, 1], [128, 128])
        row, column = tl.program_id(0) * 128, tl.program_id(1) * 128
        total = tl.zeros((128, 128), tl.float32)
        for k in tl.range(tl.cdiv(K, 64), warp_specialize=True):
            total = tl.dot(left.load([row, k * 64]), right.load([column, k * 64]).T, total)
        result.store([row, column], total.to(tl.float16))

    a, b = torch.randint(-2, 3, (2, 256, 256)).half()
    out = torch.empty(256, 256, dtype=torch.float16, device="xla")
    compiled = specialized[(2, 2)](xla(a), xla(b), out, 256, 256, 256, num_warps=4, num_stages=2)
    assert compiled.metadata.num_warps > 4
    assert_equal(out, a.float() @ b.float().T)


@triton.jit
def sum_after_a_grid_barrier(x, arrived, out):
    program, programs = tl.program_id(0), tl.num_programs(0)
    tl.store(x + program, tl.load(x + program) * 2)
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < programs:
        pass
    tl.store(out + program, tl.sum(tl.load(x + tl.arange(0, 16), volatile=True)))


@pytest.mark.gpu
@pytest.mark.parametrize("repeats", MANY)
def test_cooperative_launch(repeats):
    x = torch.randint(1, 9, (16,))
    on_device, out = xla(x), torch.empty(16, dtype=torch.int64, device="xla")
    for _ in range(repeats):
        arrived = torch.zeros(1, dtype=torch.int32, device="xla")
        sum_after_a_grid_barrier[(16,)](on_device, arrived, out, launch_cooperative_grid=True)
    assert out.tolist() == [2**repeats * x.sum()] * 16
    with pytest.raises(ValueError, match="is cooperative with 100000 blocks, but only"):
        sum_after_a_grid_barrier[(100_000,)](on_device, arrived, out, launch_cooperative_grid=True)


@pytest.mark.hopper
def test_programmatic_dependent_launch():
    @triton.jit
    def increment(x, amount):
        index = tl.program_id(0) * 256 + tl.arange(0, 256)
        gdc_wait()
        value = tl.load(x + index)
        gdc_launch_dependents()
        tl.store(x + index, value + amount)

    x = torch.randint(1, 99, (1 << 16,))
    on_device = xla(x)
    for amount in range(2, 12):
        increment[(256,)](on_device, amount, launch_pdl=True)
    assert_equal(on_device, x + sum(range(2, 12)))


# Newer Tritons renamed it.
async_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)


@gluon.jit
def gluon_scale(source, out, factor):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    start = gl.program_id(0) * 128
    staged = gl.allocate_shared_memory(gl.float32, [128], source.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    mbarrier.expect(barrier, 512)
    async_load(source, [start], barrier, staged)
    mbarrier.wait(barrier, 0)
    gl.store(out + start + gl.arange(0, 128, layout), staged.load(layout) * factor)


def launch_gluon(x, out, factor):
    layout = gl.NVMMASharedLayout.get_default_for([128], gl.float32)
    gluon_scale[(4,)](GluonDescriptor.from_tensor(xla(x), [128], layout), out, factor)


@pytest.mark.hopper
def test_gluon():
    x = torch.randn(512)
    for factor in 32, 3:
        out = torch.zeros(513, device="xla")
        launch_gluon(x, out[1:].detach(), factor)
        assert_equal(out[1:], x * factor)


@pytest.mark.host
def test_gluon_needs_the_gpu():
    with pytest.raises(NotImplementedError, match=r"'gluon_scale'.* needs the GPU back end"):
        launch_gluon(torch.randn(512), torch.empty(512, device="xla"), 2)
