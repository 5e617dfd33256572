"""Reading views on the host."""

import pytest
import torch
import torch_xla
from support import affine, assert_close, assert_equal, compilations, fill, over, xla

VIEWS = {
    "row": lambda x: x[2],
    "column": lambda x: x[:, :, 1],
    "transposed": lambda x: x.transpose(0, 2)[1:],
    "stepped": lambda x: x[1::2, ::2],
    "expanded": lambda x: x[0, 1].expand(2, 6),
    "diagonal": lambda x: x.diagonal(1, 0, 2),
    "strided": lambda x: x.as_strided((3, 3), (7, 2), 5),
    "retyped": lambda x: x[1:3, 2, :, None].view(torch.int32),
}
BASES = {
    "row-major": lambda x: x * 2,
    "permuted": lambda x: x.view(6, 5, 4).permute(2, 1, 0) * 2,
    "part of another": lambda x: torch.cat([x, -x])[3:7],
}


@pytest.mark.parametrize("base", BASES)
def test_a_view_is_read_with_the_values_and_strides_that_it_has_elsewhere(base):
    x = torch.randn(4, 5, 6)
    expected, on_xla = BASES[base](x), BASES[base](xla(x))
    for view in VIEWS.values():
        copy, wanted = view(on_xla).cpu(), view(expected).to("cpu", copy=True)
        assert_equal(copy, wanted)
        assert copy.stride() == wanted.stride()
        assert copy.untyped_storage().nbytes() == wanted.untyped_storage().nbytes()


def test_a_loop_of_reads_compiles_once(clean_graph):
    x = torch.randn(20, 3)
    doubled, before = xla(x) * 2, compilations()
    assert [row.tolist() for row in doubled] == (x * 2).tolist()
    assert [value.item() for value in doubled[:, 1]] == (x[:, 1] * 2).tolist()
    assert compilations() - before <= 1


def test_a_read_follows_writes():
    x = torch.randn(8)
    on_xla = xla(x)
    element = on_xla[5]
    assert element.item() == x[5].item()
    on_xla[4:].neg_()
    assert element.item() == -x[5].item()
    fill[(1,)](on_xla[5:], 3.0, 2, BLOCK=2)
    assert element.item() == 3


def test_a_view_that_cuda_refuses_is_read_in_its_own_order():
    x = torch.randn(3, 4)
    assert_equal(xla(x).t().view(-1)[2:7].cpu(), x.t().reshape(-1)[2:7])


def test_numpy_waits_for_a_running_kernel():
    x = torch.randn(8)
    on_xla = xla(x)
    over(affine, on_xla, on_xla, on_xla, 2.0, 1.0)
    torch_xla.sync()
    assert_close(torch.from_numpy(on_xla.numpy(force=True)), 2 * x + 1)
