"""Copies and DLPack between XLA tensors and CUDA's. On the host back end, CPU tensors stand in."""

import gc
import itertools
import operator
import weakref

import numpy as np
import pytest
import torch
import torch_xla
from support import affine, assert_equal, downloads, xla
from torch_xla.utils import dlpack

import torch_xla_triton
from torch_xla_triton.runtime import backend

OTHER = "cuda" if backend.current().on_gpu else "cpu"
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.complex64]
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.t(),
    "misaligned": lambda x: x.view(-1)[3:10],
    "columns": lambda x: x[1:, 1::2],
    "element": lambda x: x[2, 3],
}
address = torch_xla._XLAC._unsafe_buffer_pointer
pytestmark = pytest.mark.skipif(
    OTHER == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA build of torch"
)


def keep_stream_busy():
    if OTHER == "cuda":
        torch.cuda._sleep(200_000_000)


def check_copies():
    for dtype in [*DTYPES, torch.float8_e4m3fn]:
        x = torch.randn(5, 6).clamp(min=0).to(dtype)
        before = downloads()
        back = x.to(OTHER).to("xla").to(OTHER)
        assert downloads() == before
        assert (back.device.type, back.dtype) == (OTHER, dtype)
        assert torch.equal(back.cpu().view(torch.uint8), x.view(torch.uint8))

    x = torch.randn(4, 6)
    for view in [*VIEWS.values(), lambda x: x[:0], lambda x: x[:1].expand(3, 6)]:
        assert_equal(view(xla(x) * 2).to(OTHER, torch.float64), view(x * 2).double())
        assert_equal(view(x.to(OTHER)).to("xla", torch.float16), view(x).half())

    source = x.to(OTHER, copy=True)
    keep_stream_busy()
    copied = source.mul_(2).to("xla")
    source.zero_()
    back = copied.to(OTHER)
    affine[(1,)](copied, copied, 1.0, 1.0, 24, BLOCK=32)
    torch_xla.sync()
    assert_equal(back, 2 * x)
    assert_equal(copied.to(OTHER), 2 * x + 1)

    source[:, ::2].copy_(xla(x[0, :3]))
    copied[1:].copy_(source[0])
    assert_equal(source[:, ::2], x[0, :3].expand(4, 3))
    assert_equal(copied, torch.cat([2 * x[:1] + 1, source[:1].cpu().expand(3, 6)]))

    leaf = x.to(OTHER, copy=True).requires_grad_()
    (leaf.to("xla").square().to(OTHER) * 3).sum().backward()
    assert_equal(leaf.grad, 6 * x)

    for _ in range(300):  # XLA's threads clean up after each, and must not need the GIL to.
        leaf.detach().to("xla")

    layer = torch.nn.Linear(6, 2)
    weight = layer.weight.detach().clone()
    assert_equal(layer.to(OTHER).to("xla").to(OTHER).weight.detach(), weight)
    pooled = torch.nn.functional.max_pool1d(xla(x), 2, return_indices=True)[1]
    assert_equal(pooled.to(OTHER), torch.nn.functional.max_pool1d(x, 2, return_indices=True)[1])
    with torch.inference_mode():
        assert_equal(x.to(OTHER).to("xla").add_(1).to(OTHER), x + 1)

    transposed = x.to(OTHER).t().to("xla")
    assert transposed.stride() == (1, 6)
    assert transposed.to(OTHER).stride() == (1, 6)
    check_operators_with_numbers()


def check_operators_with_numbers():
    """PyTorch casts some numbers with the operator that copies."""
    names = [
        "and_",
        "or_",
        "xor",
        "lshift",
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "eq",
        "lt",
    ]
    x = torch.randint(1, 5, (6,))
    for name, values, number in itertools.product(
        names, [x > 0, x.int(), x.float()], [True, 3, 0.5]
    ):
        function = getattr(operator, name)
        try:
            expected = function(values, number)
        except (RuntimeError, TypeError):
            continue
        torch.testing.assert_close(function(xla(values), number).cpu(), expected)
    assert_equal(xla(x > 2) | False, x > 2)


@pytest.mark.gpu
def test_copies_stay_on_the_device():
    check_copies()


@pytest.mark.host
def test_copies_with_cpu_tensors_for_cudas(run_program):
    run_program(
        """
        import sys, torch, torch_xla_triton
        torch.cuda._lazy_call = lambda install: install()
        torch_xla_triton.init()
        sys.path.append(f"{sys.path[1]}/device")
        import test_exchange
        test_exchange.check_copies()
        """
    )


@pytest.mark.gpu
def test_a_compiled_function_gets_and_gives_cuda_tensors(fresh_compiler):
    x = torch.randn(8, device="cuda")
    function = torch.compile(lambda x: (x.to("xla") * 2).to("cuda") + 1, backend="xla_triton")
    assert_equal(function(x), 2 * x.cpu() + 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_round_trip_keeps_the_address(dtype):
    x = torch.randn(3, 4).clamp(min=0).to(dtype)
    first = xla(x)
    capsule = dlpack.to_dlpack(first)
    second = dlpack.from_dlpack(capsule)
    assert address(first) == address(second) == torch.from_dlpack(first).data_ptr()
    assert_equal(second, x)
    with pytest.raises(RuntimeError, match="consumed only once"):
        dlpack.from_dlpack(capsule)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("owner", ["xla", OTHER])
def test_each_side_sees_the_others_writes_after_a_sync(owner, view):
    expected = torch.randn(4, 6)
    whole = expected.to(owner, copy=True)
    if owner == "xla":
        on_xla, other = view(whole), torch.from_dlpack(view(whole))
    else:
        on_xla, other = dlpack.from_dlpack(view(whole)), view(whole)
    assert (on_xla.device.type, other.device.type) == ("xla", OTHER)

    for side in other, on_xla, on_xla, other:
        keep_stream_busy()
        before = on_xla + 0 if side is on_xla else other.clone()
        side.mul_(2)
        torch_xla.sync()
        assert_equal(before, view(expected))
        view(expected).mul_(2)
        assert_equal(on_xla, view(expected))
        assert_equal(other, view(expected))
        assert_equal(whole, expected)


def test_a_result_that_is_not_row_major():
    x = torch.randn(2, 3, 4)
    on_xla = xla(x).permute(2, 0, 1) * 2
    expected = x.permute(2, 0, 1) * 2
    other = torch.from_dlpack(on_xla[1:])
    assert other.stride() == expected.stride()
    for side in other, on_xla[1:]:
        side.add_(1)
        expected[1:] += 1
        torch_xla.sync()
        assert_equal(on_xla, expected)
        assert_equal(other, expected[1:])


def test_what_came_before_the_sharing_keeps_its_values():
    x = torch.randn(8)
    on_xla = xla(x)
    pending, clone = on_xla * 2, on_xla.clone()
    dlpack.from_xla_cuda_to_cuda(on_xla).zero_()
    torch_xla.sync()
    assert_equal(on_xla, torch.zeros(8))
    assert_equal(pending, 2 * x)
    assert_equal(clone, x)


def test_the_streams_are_ordered():
    x = torch.randn(1 << 16)
    other = x.to(OTHER, copy=True)
    keep_stream_busy()
    on_xla = dlpack.from_dlpack(other.mul_(2))
    assert_equal(on_xla, 2 * x)
    result = on_xla.sort().values
    torch_xla.sync()
    other.zero_()
    assert_equal(result, 2 * x.sort().values)
    assert_equal(torch.from_dlpack(result.cumsum(0)), result.cumsum(0).cpu())


def test_a_kernels_write_arrives_even_if_its_tensor_is_gone():
    other = torch.randn(8, device=OTHER)
    expected = other.cpu() * 2 + 1
    on_xla = dlpack.from_dlpack(other)
    affine[(1,)](on_xla, on_xla, 2.0, 1.0, 8, BLOCK=8)
    del on_xla
    torch_xla.sync()
    assert_equal(other, expected)


def test_sharing_again_shows_the_writes_so_far():
    x = torch.randn(8)
    on_xla = xla(x)
    first = torch.from_dlpack(on_xla)
    second = torch.from_dlpack(on_xla.mul_(2))
    assert first.data_ptr() == second.data_ptr()
    assert_equal(second, 2 * x)
    assert torch.from_dlpack(on_xla, copy=True).data_ptr() != first.data_ptr()


def test_replay_does_not_give_shared_memory_away():
    other = torch.zeros(8, device=OTHER)
    total = dlpack.from_dlpack(other)
    step = torch_xla_triton.replay(lambda x: total.add_(x).sum())
    x = torch.randn(8).round()
    for count in range(1, 6):
        step(xla(x))
        torch_xla.sync()
        assert_equal(other, count * x)


def test_memory_lives_as_long_as_either_side_needs_it():
    x = torch.randn(64)
    other = x.to(OTHER, copy=True)
    block = weakref.ref(other.untyped_storage())
    doubled = dlpack.from_dlpack(other) * 2
    lent = torch.from_dlpack(xla(x) * 3)
    del other
    gc.collect()
    assert block() is not None
    litter = [(xla(x) * n, torch.zeros(64, device=OTHER)) for n in range(8)]
    for _ in range(3):
        torch_xla.sync()
        torch_xla.core.xla_model.wait_device_ops()
    assert_equal(doubled, 2 * x)
    assert_equal(lent, 3 * x)
    assert block() is None and litter


@pytest.mark.host
def test_numpy():
    array = np.random.default_rng(0).normal(size=(3, 4))
    assert np.array_equal(np.from_dlpack(dlpack.from_dlpack(array) * 2), 2 * array)


def test_empty_tensors_and_refusals():
    assert dlpack.from_dlpack(dlpack.to_dlpack(torch.ones(0, 3, device="xla"))).shape == (0, 3)
    with pytest.raises(TypeError, match="Expected an XLA tensor, but got cpu"):
        dlpack.to_dlpack(torch.ones(2))
    with pytest.raises(BufferError, match="require gradient"):
        torch.from_dlpack(torch.ones(2, device="xla", requires_grad=True))
    if OTHER == "cuda":
        with pytest.raises(BufferError, match="on cpu, since XLA is on cuda:0"):
            dlpack.from_dlpack(torch.ones(2))
