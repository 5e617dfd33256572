"""Bad launches raise at once, name the kernel, and leave everything working."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from support import assert_equal, copy, over, xla
from triton.tools.tensor_descriptor import TensorDescriptor


@pytest.fixture
def x():
    """Four values, which afterwards must still be there for the next launch."""
    values = torch.randn(4)
    on_device = xla(values) * 2
    yield on_device
    out = torch.empty_like(on_device)
    over(copy, out, on_device, out)
    assert_equal(out, values * 2)


@pytest.mark.parametrize("grid", [(2**31,), (1, 65536), (1, 1, 65536), (-1,)])
def test_a_grid_out_of_range(x, grid):
    with pytest.raises(ValueError, match="'copy' has the grid"):
        copy[grid](x, x, 4, BLOCK=4)


@pytest.mark.parametrize("grid", [4, (1.0,), (1, 1, 1, 1), None])
def test_a_grid_that_is_none(x, grid):
    with pytest.raises(TypeError, match="'copy' needs a grid of one to three integers"):
        copy[grid](x, x, 4, BLOCK=4)


def test_a_cpu_tensor(x):
    with pytest.raises(ValueError, match="'copy': argument 'out' is on cpu"):
        over(copy, x, x, torch.empty(4))


def test_an_unsupported_dtype(x):
    with pytest.raises(TypeError, match=r"'copy': argument 'x' is torch\.complex64"):
        over(copy, x, xla([1j] * 4), x)


def test_a_retyping_variable_that_is_off(x, monkeypatch):
    monkeypatch.setenv("XLA_USE_BF16", " False")
    out = torch.empty_like(x)
    over(triton.jit(copy.fn), x, x, out)
    assert_equal(out, x)


def test_missing_unknown_and_unusable_arguments(x):
    with pytest.raises(TypeError, match=r"'copy'.* missing .*'BLOCK'"):
        copy[(1,)](x, x, 4)
    with pytest.raises(KeyError, match=r"(?s)colour.*'copy'"):
        copy[(1,)](x, x, 4, BLOCK=4, colour=1)
    with pytest.raises(TypeError, match=r"'copy': argument 'n': .*list"):
        copy[(1,)](x, x, [4], BLOCK=4)
    with pytest.raises(OverflowError, match="'copy': argument 'n'"):
        copy[(1,)](x, x, 2**70, BLOCK=4)


def test_bad_arguments_of_a_compiled_kernel(x):
    launch = copy.warmup(x, x, 4, BLOCK=4, grid=(1,))[(1, 1, 1)]
    with pytest.raises(TypeError, match="'copy' takes 4 arguments"):
        launch(x, x, 4)
    with pytest.raises(OverflowError, match="'copy': argument 'n' is no i32"):
        launch(x, x, 2**40, 4)
    with pytest.raises(TypeError, match="'copy': argument 'x' must be an XLA tensor"):
        launch(4096, x, 4, 4)


def test_a_false_static_assertion(x):
    @triton.jit
    def picky(x):
        tl.static_assert(x.dtype.element_ty == tl.float16, "halves only")

    with pytest.raises(triton.CompilationError) as raised:
        picky[(1,)](x)
    assert "Triton kernel 'picky' does not compile" in str(raised.value)
    assert "halves only" in str(raised.value)


def test_too_much_shared_memory(x):
    @triton.jit
    def greedy(x, K):
        at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        total = tl.zeros((64, 64), tl.float32)
        for k in range(K):
            tile = tl.load(x + at + k * 4096)
            total = tl.dot(tile, tile.T, total)
        tl.store(x + at, total)

    for _ in range(2):
        with pytest.raises(triton.OutOfResources, match=r"(?s)shared memory.*'greedy'"):
            greedy[(1,)](x.half(), 64, num_stages=40)


def test_too_many_parameters(x):
    @triton.jit
    def wide(x, descriptors):
        tl.store(x, 1)

    with pytest.raises(Exception, match=r"(?s)param.*'wide'"):
        wide[(1,)](x, (TensorDescriptor.from_tensor(x, [4]),) * 300)


@pytest.mark.host
def test_an_error_in_the_interpreter(x):
    x.cpu()  # A graph that fails while it runs loses all its results, and this would be one.
    out = torch.empty(4, device="xla")
    copy[(2,)](x, out, 8, BLOCK=4)
    with pytest.raises(RuntimeError, match=r"(?s)Triton kernel 'copy' failed.*bounds"):
        out.cpu()
    with pytest.raises(RuntimeError, match="Triton kernel 'copy' failed"):
        (x + 1).cpu()  # torch_xla reports a failed graph once more, at the next execution.


@pytest.mark.gpu
def test_out_of_memory(x):
    huge = torch.empty(1 << 38, device="xla")
    over(copy, x, x, huge)
    with pytest.raises(Exception, match=r"(?i)out of memory|RESOURCE_EXHAUSTED"):
        huge[:4].cpu()
    del huge
    with contextlib.suppress(Exception):
        x.cpu()  # torch_xla may report it once more.
