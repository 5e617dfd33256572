import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from support import add, assert_equal, fill, pending_hlo, xla

from torch_xla_triton import triton_call


@triton.jit
def consume(x, doubled, total):
    index = tl.program_id(0)
    value = tl.load(x + index)
    tl.store(x + index, 0)
    tl.store(doubled + index, value * 2)
    tl.atomic_add(total, value.to(tl.int32))


def test_one_output_like_an_input():
    x, y = torch.randn(2, 50)
    on_device = xla(x)
    out = triton_call(on_device, xla(y), kernel=add, grid=4, out=on_device, n=50, BLOCK=16)
    assert "output_to_operand_aliasing" not in pending_hlo(out)
    assert_equal(out, x + y)


def test_several_outputs_and_a_written_input():
    x = torch.randint(1, 9, (6,)).float()
    on_device = xla(x)
    out = [x, torch.empty((), dtype=torch.int32, device="meta")]
    doubled, total = triton_call(
        on_device, kernel=consume, grid=lambda meta: 6, out=out, zeroed_outputs=[1]
    )
    torch_xla.sync()
    assert_equal(on_device, x)
    assert_equal(doubled, 2 * x)
    assert total.dtype == torch.int32 and total.item() == x.sum()


def test_no_inputs():
    out = triton_call(kernel=fill, grid=(1,), out=torch.empty(3), value=2.5, n=3, BLOCK=4)
    assert out.tolist() == [2.5] * 3


def test_a_gradient_raises():
    x = torch.randn(4, device="xla", requires_grad=True)
    out = triton_call(x, x, kernel=add, grid=1, out=x, n=4, BLOCK=4)
    with pytest.raises(RuntimeError, match="triton_call of Triton kernel 'add' has no gradient"):
        (out + x).sum().backward()


def test_bad_outputs():
    with pytest.raises(TypeError, match="'fill': each of `out` needs a shape and a dtype"):
        triton_call(kernel=fill, grid=1, out=(3,), value=1, n=3, BLOCK=4)
    with pytest.raises(ValueError, match="'fill': zeroed_outputs"):
        triton_call(
            kernel=fill, grid=1, out=torch.empty(3), zeroed_outputs=[1], value=1, n=3, BLOCK=4
        )
