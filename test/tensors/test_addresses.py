"""`data_ptr()` tells storages and offsets apart, and leads back to the tensor."""

import pytest
import torch
import triton.language as tl
from support import assert_equal, copy, xla


class Pointer:
    def __init__(self, address, dtype):
        self.address, self.dtype = address, dtype

    def data_ptr(self):
        return self.address


def test_addresses():
    x, y = xla(torch.randn(4, 8)), torch.empty(4, 8, device="xla")
    assert abs(x.data_ptr() - y.data_ptr()) >= x.nbytes
    assert x.data_ptr() % 512 == 0 and x.data_ptr() == x.untyped_storage().data_ptr()
    assert x.view(-1)[4:].data_ptr() - x.data_ptr() == 16
    assert x.t()[3:].view(torch.int32)[1, 2:].data_ptr() - x.data_ptr() == 4 * (4 + 2 * 8)
    before = x.data_ptr()
    assert x.add_(1).detach().data_ptr() == before
    assert x[:0].data_ptr() == 0


@pytest.mark.parametrize("transposed", [False, True])
def test_a_kernel_takes_any_object_that_points_into_a_tensor(transposed):
    x = torch.randn(4, 8)
    source = xla(x).t() * 1 if transposed else xla(x)
    out = torch.zeros(8, device="xla")
    pointers = [Pointer(t.data_ptr() + 12, torch.float32) for t in (source, out)]
    copy[(1,)](*pointers, 4, BLOCK=4)
    assert_equal(out, [0, 0, 0, *x.flatten()[3:7], 0])


def test_a_pointer_of_one_of_tritons_types():
    x = torch.randn(4)
    source, out = xla(x), torch.empty(4, dtype=torch.int32, device="xla")
    copy[(1,)](Pointer(source.data_ptr(), tl.int32), out, 4, BLOCK=4)
    assert_equal(out, x.view(torch.int32))


def test_a_pointer_into_a_tensor_that_is_gone_is_refused():
    pointer = Pointer(xla(torch.randn(4)).data_ptr(), torch.float32)
    with pytest.raises(TypeError, match="'copy': argument 'x' must be an XLA tensor or point into"):
        copy[(1,)](pointer, torch.empty(4, device="xla"), 4, BLOCK=4)


def test_a_compiled_kernel_takes_a_bare_address():
    x = torch.randn(8)
    source, out = xla(x), torch.zeros(4, device="xla")
    compiled = copy[(1,)](source, out, 4, BLOCK=4)
    compiled[(1, 1, 1)](source[4:].data_ptr(), out, 4, 4)
    assert_equal(out, x[4:])
