"""Views, aliases and written inputs under torch.compile."""

import pytest
import torch
from integration_kernels import (
    compiled,
    double_into,
    store_then_scale,
    two_results,
)
from support import (
    add,
    affine,
    assert_close,
    assert_equal,
    copy,
    fill,
    over,
    xla,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize(("make", "operands"), [("empty_like", 1), ("zeros_like", 3)])
def test_two_outputs_are_separate_and_empty_ones_are_not_filled(make, operands, lowered_calls):
    @compiled
    def step(x):
        first, second = getattr(torch, make)(x), getattr(torch, make)(x)
        two_results[(1,)](x, first, second, 8)
        return first, second

    x = torch.randn(8)
    first, second = step(xla(x))
    assert_close(first, x + 1)
    assert_close(second, x * 3)
    assert {len(call.operands) for call in lowered_calls} == {operands}


def test_two_launches_fill_halves_of_one_empty_tensor():
    @compiled
    def step(x):
        out = x.new_empty(16)
        over(affine, x, x, out[:8], 2.0, 0.0)
        over(affine, x, x, out[8:], 3.0, 0.0)
        return out

    x = torch.randn(8)
    assert_close(step(xla(x)), torch.cat([2 * x, 3 * x]))


def test_one_tensor_passed_twice():
    @compiled
    def step(p, q):
        inner = p + 1
        store_then_scale[(1,)](inner, inner, 4)
        store_then_scale[(1,)](p, q, 4)
        return inner

    x = xla(torch.randn(4))
    assert_equal(step(x, x), [20] * 4)
    assert_equal(x, [20] * 4)


def test_slices_of_one_base():
    @compiled
    def step(x, base):
        two_results[(1,)](x, base[1:5], base[5:].detach(), 4)
        store_then_scale[(1,)](base[9:], base.view(2, -1)[1, 3:], 2)

    x, base = torch.randn(4), torch.randn(12)
    on_xla = xla(base)
    step(xla(x), on_xla)
    assert_close(on_xla, torch.cat([base[:1], x + 1, x * 3, torch.full([2], 20), base[11:]]))


VIEWS = {
    "transposed": lambda t: t[:4, :4].t(),
    "detached_steps": lambda t: t[1::2, ::2].detach(),
    "of_a_transposed_result": lambda t: (t.t() * 1)[2:6, 4:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_views_are_read_and_written(view):
    def step(x, y, double_into):
        target = view(y)
        double_into(view(x), target)
        return target + 1

    x, y = torch.randn(2, 8, 8)
    y_on_xla = xla(y)
    result = compiled(step)(xla(x), y_on_xla, double_into)
    assert_close(result, step(x, y, lambda source, target: target.copy_(2 * source)))
    assert_close(y_on_xla, y)


def test_view_as_another_dtype_is_read_but_not_written():
    @compiled
    def step(x, is_written):
        bits, other = (x + 1).view(torch.int32), x.new_zeros(x.shape, dtype=torch.int32)
        over(copy, x, *((other, bits) if is_written else (bits, other)))
        return bits.sum(), other

    x = torch.randn(3, 4)
    assert_equal(step(xla(x), False)[1], (x + 1).view(torch.int32))
    with pytest.raises(Exception, match=r"'copy': argument 'out' is written.*another dtype"):
        step(xla(x), True)


def test_writes_by_kernels_and_by_operators_interleave():
    def step(x, double_into):
        y = x + 1
        row = y[1].add_(1)
        double_into(y[:2], y[2:])
        y[3].mul_(3)
        double_into(y.t()[:2], y.t()[:2])
        return torch.cat([y, row[None], double_into(row.expand(2, 4), x.new_empty(2, 4))])

    x = torch.randn(4, 4)
    expected = step(x, lambda source, target: target.copy_(2 * source))
    assert_close(compiled(step)(xla(x), double_into), expected)


def test_graph_inputs_that_are_views():
    x, y = torch.randn(2, 8, 8)
    y_on_xla = xla(y)
    compiled(double_into)(xla(x)[4:, 2:6].t(), y_on_xla[2:4].view(4, 4))
    y[2:4] = 2 * x[4:, 2:6].t().reshape(2, 8)
    assert_close(y_on_xla, y)


@pytest.mark.parametrize("view", [lambda t: t, torch.t, lambda t: t[:, :2], lambda t: t[1:3]])
def test_a_write_to_the_contiguous_form_of_an_input(view):
    x = torch.randn(4, 4)
    on_xla = xla(x)
    compiled(lambda x: over(fill, x, x.contiguous(), 7.0))(view(on_xla))
    view(x).contiguous().fill_(7)
    assert_equal(on_xla, x)


@pytest.mark.parametrize("backend", ["xla_triton", "openxla"])
def test_a_kernel_reaches_the_rest_of_an_inputs_base(backend):
    step = torch.compile(lambda x: fill[(1,)](x, 1.0, 8, BLOCK=8), backend=backend, fullgraph=True)
    base = torch.zeros(12, device="xla")
    step(base[:5])
    assert base.tolist() == [1] * 8 + [0] * 4
    step(base.zero_()[3:8])
    assert base.tolist() == [0] * 3 + [1] * 8 + [0]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.mT * 2,
        lambda t: (t + 1).permute(2, 0, 1),
        lambda t: (t + 1)[:, 1:, ::2],
        lambda t: t.sum(0, keepdim=True).expand(2, -1, -1),
    ],
)
def test_results_have_cudas_strides(function, dynamic):
    step = torch.compile(function, dynamic=dynamic)
    for shape in (2, 3, 4), (3, 5, 6):
        x = torch.randn(shape)
        result, expected = step(xla(x)), function(x)
        if dynamic and shape != (2, 3, 4):  # In a bucket, a result has no gaps and no repeats.
            expected = expected.clone()
        assert result.stride() == expected.stride()
        assert_close(result, expected)


def test_graph_inputs_may_share_memory_that_is_only_read():
    @compiled
    def step(x, y):
        out = torch.empty_like(x)
        over(add, x, x, y, out)
        return out

    base = torch.randn(12)
    on_xla = xla(base)
    assert_close(step(on_xla[:8], on_xla[4:]), base[:8] + base[4:])


@pytest.mark.parametrize("separate_at_first", [False, True])
def test_written_graph_inputs_that_share_memory(separate_at_first):
    def step(left, right):
        store_then_scale[(1,)](left, right, 4)

    compiled_step = compiled(step)
    if separate_at_first:
        compiled_step(xla(torch.randn(4)), xla(torch.randn(4)))
    base = torch.randn(8)
    actual, expected = xla(base), xla(base)
    compiled_step(actual[:4], actual[2:6])
    step(expected[:4], expected[2:6])
    assert_equal(actual, expected)
    assert not torch.equal(actual.cpu(), base)


def test_graph_input_is_written_once_for_each_call():
    @compiled
    def step(x):
        before = x * 1
        over(affine, x, x, x, 2.0, 1.0)
        return before

    x = torch.randn(8)
    parameter = torch.nn.Parameter(xla(x))
    with torch.no_grad():
        view = parameter[2:]
        for _ in range(3):
            assert_close(step(parameter), x)
            x = 2 * x + 1
        assert_close(view, x[2:])


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("backend", ["xla_triton", "openxla"])
def test_channels_stay_last_through_a_convolution(backend):
    def step(image, weight):
        return torch.conv2d(image, weight).relu()

    inputs = torch.randn(2, 5, 5, 3).permute(0, 3, 1, 2), torch.randn(4, 3, 2, 2)
    result, expected = torch.compile(step, backend=backend)(*map(xla, inputs)), step(*inputs)
    assert result.stride() == expected.stride() == (64, 1, 16, 4)
    assert_close(result, expected, atol=1e-4, rtol=1e-4)
