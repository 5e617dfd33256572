"""Launches under torch.compile(backend="openxla", fullgraph=True)."""

from typing import NamedTuple

import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from integration_kernels import (
    SQUARES,
    double_2d,
    double_into,
    elementwise,
    leaves,
    square_backward,
    square_forward,
    store_then_scale,
)
from kernels import (
    add,
    affine,
    assert_close,
    assert_equal,
    block_of,
    copy,
    counter,
    fill,
    over,
    xla,
)
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton import triton_call
from torch_xla_triton.hlo.custom_call import CustomCall
from torch_xla_triton.ops import flash_attention

pytestmark = pytest.mark.filterwarnings("ignore:.*first valid config")


@pytest.fixture(autouse=True)
def fresh_compiler(clean_graph):
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="openxla", fullgraph=True, **options)


@pytest.fixture
def lowered_calls(monkeypatch):
    """Every custom call that is put into an XLA graph."""
    calls, lower = [], CustomCall.__call__
    monkeypatch.setattr(
        CustomCall, "__call__", lambda call, inputs: calls.append(call) or lower(call, inputs)
    )
    return calls


def test_second_call_launches_nothing_from_python(lowered_calls):
    @compiled
    def step(x, y):
        out = torch.empty_like(x)
        over(add, x, x.sin(), y, out)
        return out * 3

    for is_first in (True, False):
        x, y = torch.randn(2, 300)
        launches = counter("TritonLaunches")
        lowered_calls.clear()
        assert_close(step(xla(x), xla(y)), (x.sin() + y) * 3)
        assert bool(lowered_calls) == is_first
    assert counter("TritonLaunches") == launches


@pytest.mark.parametrize("dynamic", [False, True])
def test_sizes_and_scalars_change(dynamic):
    def step(x, scale, shift):
        out = torch.empty_like(x)
        over(affine, x, x, out, scale, shift, block=16)
        return out

    step = compiled(step, dynamic=dynamic)
    for n, scale, shift in [(20, 0.5, 3), (40, 0.5, 3), (40, 0.25, 7)]:
        x = torch.randn(n)
        assert_close(step(xla(x), scale, shift), x * scale + shift)


@triton.jit
def two_results(x, first, second, N: tl.constexpr):
    index = tl.arange(0, N)
    tl.store(first + index, tl.load(x + index) + 1)
    tl.store(second + index, tl.load(x + index) * 3)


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


def test_written_graph_input_that_is_not_contiguous_is_refused():
    # On CUDA, the kernel would write to a copy.
    step = compiled(lambda x: over(fill, x, x.contiguous(), 7.0))
    x = xla(torch.randn(4, 4))
    step(x)
    with pytest.raises(NotImplementedError, match=r"'fill': argument 'out' writes.*not contiguous"):
        step(x.t())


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
def test_written_graph_inputs_that_share_memory_are_refused(separate_at_first):
    @compiled
    def step(left, right):
        store_then_scale[(1,)](left, right, 4)

    if separate_at_first:
        step(xla(torch.randn(4)), xla(torch.randn(4)))
    base = torch.randn(8)
    on_xla = xla(base)
    with pytest.raises(Exception, match=r"'store_then_scale': argument 'q' writes.*right.*left"):
        step(on_xla[:4], on_xla[2:6])
    assert_equal(on_xla, base)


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


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


@triton.jit
def negate(value):
    return -value


@triton.jit
def combine(pair, outputs, sizes, bias, FUNCTION: tl.constexpr, DTYPE: tl.constexpr):
    index, inside = block_of(sizes[0], 8)
    value = FUNCTION(tl.load(pair.first + index, inside) - tl.load(pair.second + index, inside))
    if bias is not None:
        value += bias
    tl.store(outputs[0] + index, value.to(DTYPE), inside)
    tl.store(outputs[1][0] + index, value * outputs[1][1], inside)


def test_tuples_functions_and_dtypes_as_arguments():
    @compiled
    def step(x, y):
        rounded, scaled = torch.empty_like(x), torch.empty_like(x)
        outputs = rounded, (scaled, 3.0)
        combine[(1,)](Pair(x, y), outputs, x.shape, None, FUNCTION=negate, DTYPE=tl.float16)
        return rounded, scaled

    x, y = torch.randn(2, 6)
    rounded, scaled = step(xla(x), xla(y))
    assert_equal(rounded, (y - x).half())
    assert_close(scaled, (y - x) * 3)


@triton.jit
def negate_tile(source, target):
    target.store([0, 0], -source.load([0, 0]))


@pytest.mark.parametrize("torch_knows_descriptors", [False, True])
def test_host_descriptors(torch_knows_descriptors, monkeypatch):
    # It does in a CUDA build.
    monkeypatch.setattr(
        "torch.utils._triton.has_triton_tensor_descriptor_host_tma",
        lambda: torch_knows_descriptors,
    )

    @compiled
    def step(x):
        out = x.new_empty(8, 16)
        source = TensorDescriptor.from_tensor(x[:4, 16:], [8, 16], padding="nan")
        negate_tile[(1,)](source, TensorDescriptor(out, [8, 16], [16, 1], [8, 16]))
        return out

    x = torch.randn(8, 32)
    expected = torch.cat([-x[:4, 16:], torch.full((4, 16), torch.nan)])
    assert_close(step(xla(x)), expected, equal_nan=True)


@triton.jit
def accumulate(x, total, used, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    index, inside = block_of(n, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + index, inside, other=0)))
    tl.store(used, BLOCK + EVEN)


def autotune(pre_hook=None, **options):
    configs = [triton.Config({"BLOCK": block}, pre_hook=pre_hook) for block in (64, 16)]
    return triton.autotune(configs, key=["n"], reset_to_zero=["total"], **options)


def heuristic():
    return triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})


def summing(kernel, initial=0.0, **options):
    def step(x):
        total, used = x.new_full([1], initial), x.new_empty(1)
        n = x.numel()
        kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, total, used, n, **options)
        return total, used

    return step


def only_last(configs, args, **kwargs):
    return configs[-1:]


TUNED = {
    "autotune": lambda: summing(autotune()(accumulate), EVEN=True),
    "heuristics": lambda: summing(heuristic()(accumulate), BLOCK=16, num_stages=2),
    "heuristics_inside": lambda: summing(autotune()(heuristic()(accumulate))),
    "heuristics_outside": lambda: summing(heuristic()(autotune()(accumulate))),
    "pruned": lambda: summing(
        autotune(prune_configs_by={"early_config_prune": only_last})(accumulate), EVEN=True
    ),
    "config_hook": lambda: summing(
        autotune(lambda args: args["total"].zero_())(accumulate), initial=7.0, EVEN=True
    ),
}


@pytest.mark.parametrize("make", TUNED.values(), ids=TUNED)
def test_tuned_kernels_run_once(make):
    step = compiled(make())
    for _ in range(2):
        x = torch.randint(1, 9, [100]).float()
        total, used = step(xla(x))
        assert_equal(total, [x.sum()])
        assert used.item() in (17, 65)


def test_config_tuned_beforehand_is_used():
    kernel = autotune()(heuristic()(accumulate))
    step, x = summing(kernel), torch.randint(1, 9, [100]).float()
    step(xla(x))
    (key,) = kernel.cache
    kernel.cache[key] = kernel.configs[1]
    total, used = compiled(step)(xla(x))
    assert_equal(total, [x.sum()])
    assert_equal(used, [17])


@pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)
def test_forward_and_backward(square, lowered_calls):
    def loss(x, weight, square):
        return square(square(x @ weight).t()).sum()

    step = compiled(loss)
    for _ in range(2):
        values = torch.randn(4, 6) / 2, torch.randn(6, 8) / 2
        on_xla, on_cpu = leaves(*values), leaves(*values, device="cpu")
        lowered_calls.clear()
        result, expected = step(*on_xla, square), loss(*on_cpu, torch.square)
        result.backward()
        expected.backward()
        assert_close(result, expected, rtol=1e-2, atol=1e-2)
        for actual, reference in zip(on_xla, on_cpu, strict=True):
            assert_close(actual.grad, reference.grad, rtol=2e-2, atol=2e-2)
    assert not lowered_calls


class DoubleByStrides(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double_into(x, x.new_empty(x.shape))

    @staticmethod
    def backward(ctx, gradient):
        return double_into(gradient, gradient.new_empty(gradient.shape))


def test_gradient_with_other_strides_than_its_output():
    @compiled
    def step(x, weight):
        return (DoubleByStrides.apply(x).t() * weight).sum() + DoubleByStrides.apply(x).sum()

    (x,), weight = leaves(torch.randn(4, 8)), torch.randn(8, 4)
    step(x, xla(weight)).backward()
    assert_close(x.grad, 2 * weight.t() + 2)


class SquareReusingGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return elementwise(square_forward, x)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        over(square_backward, gradient, *ctx.saved_tensors, gradient, gradient)
        return gradient


def test_backward_that_overwrites_its_gradient():
    values, weight = torch.randn(2, 8)
    (x,) = leaves(values)
    (compiled(lambda x: SquareReusingGradient.apply(x))(x) * xla(weight)).sum().backward()
    assert_close(x.grad, 2 * values * weight)


def test_triton_call_keeps_strides_and_inputs():
    @compiled
    def step(x):
        view = x[::2, 4:]
        doubled = triton_call(
            view,
            kernel=double_2d,
            grid=1,
            out=view,
            x_row=view.stride(0),
            x_column=view.stride(1),
            out_row=4,
            out_column=1,
            R=4,
            C=4,
        )
        row = x[1]
        return doubled, triton_call(row, row, kernel=two_results, grid=1, out=row, N=8)

    x = torch.randn(8, 8)
    on_xla = xla(x)
    doubled, tripled = step(on_xla)
    assert_close(doubled, 2 * x[::2, 4:])
    assert_close(tripled, 3 * x[1])
    assert_equal(on_xla, x)


def test_triton_call_with_tuning_and_a_grid_function():
    kernel = heuristic()(autotune()(accumulate))

    @compiled
    def step(x):
        return triton_call(
            x,
            kernel=kernel,
            grid=lambda meta: triton.cdiv(100, meta["BLOCK"]),
            out=[x[:1], x[:1]],
            zeroed_outputs=[0],
            n=100,
        )[0]

    x = torch.randint(1, 9, [100]).float()
    assert_equal(step(xla(x)), [x.sum()])


def test_gradient_through_triton_call_raises_in_backward():
    @compiled
    def step(x):
        return x + triton_call(x, kernel=square_forward, grid=1, out=x, n=8, BLOCK=8)

    values = torch.randn(8)
    result = step(*leaves(values))
    assert_close(result, values + values**2)
    with pytest.raises(RuntimeError, match="'square_forward' has no gradient"):
        result.sum().backward()


def test_flash_attention():
    values = [torch.randn(1, 1, 20, 64).half() for _ in range(3)]
    on_xla, on_cpu = leaves(*values), leaves(*(v.float() for v in values), device="cpu")
    weight = torch.randn(1, 1, 20, 64).half()
    result = compiled(flash_attention)(*on_xla, is_causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(*on_cpu, is_causal=True)
    result.backward(xla(weight))
    expected.backward(weight.float())
    assert_close(result, expected, rtol=1e-2, atol=1e-2)
    for actual, reference in zip(on_xla, on_cpu, strict=True):
        assert_close(actual.grad, reference.grad, rtol=1e-2, atol=1e-2)


def test_another_back_end_is_right_or_refuses():
    step = torch.compile(lambda x, view: double_into(view(x), x.new_empty(4, 4)), backend="eager")
    x = torch.randn(4, 4)
    assert_close(step(xla(x), lambda t: t), 2 * x)
    with pytest.raises(NotImplementedError, match=r"'double_2d' was captured with .* \(1, 4\)"):
        step(xla(x), lambda t: t.t())


def test_graph_break_cannot_part_a_view_from_its_strides():
    def grid(meta):
        torch._dynamo.graph_break()
        return (1,)

    def step(x, transposed):
        view, out = x.t() if transposed else x, torch.empty(4, 4, device=x.device)
        double_2d[grid](view, out, *view.stride(), 4, 1, 4, 4)
        return out

    x = torch.randn(4, 4)
    assert_close(torch.compile(step, backend="openxla")(xla(x), False), 2 * x)
    torch.compiler.reset()
    with pytest.raises(Exception, match="'double_2d' takes a strided view"):
        torch.compile(step, backend="openxla")(xla(x), True)


def test_errors_name_the_kernel_and_argument():
    with pytest.raises(Exception, match="'add': argument 'y' is on cpu"):
        compiled(lambda x, y: over(add, x, x, y, x))(xla(torch.randn(4)), torch.randn(4))


def test_launch_with_no_input():
    @compiled
    def step():
        out = torch.empty(5, device=device)
        over(fill, out, out, 7.0)
        return out

    device = torch_xla.device()
    assert_equal(step(), [7] * 5)
