"""Scalars that change from step to step stop recompiling the graph."""

import torch
import torch_xla
import triton
import triton.language as tl
from support import affine, assert_close, assert_equal, compilations, over, pending_hlo, xla


@triton.jit
def head(x, out, count, scale):
    index = tl.arange(0, 128)
    tl.store(out + index, tl.load(x + index, index < count, other=0) * scale)


def test_a_changing_int_and_float_settle(clean_graph):
    x = torch.randn(128)
    on_device = xla(x)
    compiled = [compilations()]
    # Triton compiles one kernel for 1, one for multiples of 16 and one for the rest.
    for step, count in enumerate([32, 48, 7, 1, 1, *range(2, 40), 1, 64, 32]):
        out = torch.empty_like(on_device)
        head[(1,)](on_device, out, count, 0.25 * step)
        torch_xla.sync()
        assert_equal(out, x * (torch.arange(128) < count) * 0.25 * step)
        compiled.append(compilations())
    assert compiled[-1] == compiled[6] <= compiled[0] + 5


def test_independent_scalars_do_not_multiply_the_graphs(clean_graph):
    inputs = [torch.randn(128 + extra) for extra in range(1, 5)]
    on_device = list(map(xla, inputs))
    for step in range(24):
        counts = [16 * (step % 5 + 1) + (step >> position & 1) for position in range(4)]
        if step < 2:
            counts = [16 + step] * 4
        outputs = [torch.empty(128, device="xla") for _ in inputs]
        for x, out, count in zip(on_device, outputs, counts, strict=True):
            head[(1,)](x, out, count, 2.0)
        torch_xla.sync()
        for x, out, count in zip(inputs, outputs, counts, strict=True):
            assert_equal(out, x[:128] * (torch.arange(128) < count) * 2)
        if step == 1:
            settled = compilations()
    assert compilations() == settled


def test_several_values_in_one_graph():
    x = torch.randn(11)
    on_device, expected = xla(x), x
    for shift in 0.0, 1.0, -3.5, 0.0, float("inf"):
        over(affine, x, on_device, on_device, 0.5, shift)
        expected = expected * 0.5 + shift
        assert_close(on_device, expected)


def test_a_scalar_that_never_changes_stays_in_the_launch():
    x = torch.ones(23, device="xla")
    for _ in range(3):
        over(affine, x, x, x, 1.5, float("nan"))
    assert "s32[" not in pending_hlo(x)


def test_a_changing_seed_gives_the_numbers_of_a_constant_one():
    @triton.jit
    def noise(out, seed):
        tl.store(out + tl.arange(0, 32), tl.rand(seed, tl.arange(0, 32)))

    def draw(seed):
        out = torch.empty(32, device="xla")
        noise[(1,)](out, seed)
        return out.cpu()

    first, other, again = draw(123), draw(456), draw(123)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
