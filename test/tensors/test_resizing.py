"""`resize_`, `set_` and `out=` leave a tensor's other aliases as they are on the CPU."""

import pytest
import torch
from support import assert_equal, xla
from whole_programs import checking

pytestmark = pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")

START = "a, b = data(1, (4, 4)).to(device), data(2, (4, 4)).to(device).t() * 1; row = a[1]"


@pytest.mark.parametrize(
    "statements",
    [
        "a.set_(b); a.add_(1); row.mul_(2)",
        "a.set_(b[1:]); sync(); a.add_(1)",
        "a.set_(a); a.add_(1)",
        "a.set_(); row.add_(1)",
        "a.resize_as_(row); a.zero_()",
        "b.resize_(20); b[16:] = 1",
        "c = a.new_empty(0); d = c.detach(); c.resize_(3).fill_(2); del d",
        "c = a.new_empty(0); d = c.detach(); torch.add(a, a, out=c); see(0, d.shape); del d",
        "c = a.new_zeros(20); d = c[:]; torch.add(a, a, out=c); c.add_(1)",
        "torch.add(b[0], b[1], out=a[:2])",
        "c = a.new_zeros(2, 4).long(); d, e = torch.sort(b[0], out=(row, c[1])); d.add_(1)",
    ],
)
def test_aliases_keep_their_memory(statements):
    assert not checking.check([checking.Line(source) for source in (START, statements, "sync()")])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.resize_(9), "cannot grow from"),
        (lambda x: torch.cat([x + 1, x + 2], out=x[2:]), "cannot grow from"),
        (lambda x: x.set_(x.long()), "to a tensor of type float"),
        (lambda x: x.set_(x.untyped_storage()), "cannot be made from a storage"),
    ],
)
def test_a_refusal_loses_nothing(change, message):
    x = torch.randn(4)
    on_xla = xla(x)
    part = on_xla[1:]
    with pytest.raises(RuntimeError, match=message):
        change(on_xla)
    assert_equal(on_xla, x)
    assert_equal(part, x[1:])
