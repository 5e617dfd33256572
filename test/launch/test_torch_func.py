"""`vmap` gives what a loop gives, and `grad` what autograd gives."""

from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from support import (
    add,
    affine,
    assert_close,
    assert_equal,
    counter,
    over,
    pending_hlo,
    row_sum,
    xla,
)
from torch.autograd import forward_ad
from torch.func import grad, jacrev, jvp, vmap
from torch.nn.functional import scaled_dot_product_attention
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton import ops, triton_call
from torch_xla_triton.launch import device


def add_like(x, y):
    out = torch.empty_like(x)
    over(add, x, x, y, out, block=4)
    return out


def add_into_empty(x, y):
    out = torch.empty(x.shape, device=x.device)
    over(add, x, x, y, out, block=4)
    return out


def add_into_view(x, y):
    out = torch.zeros(x.shape, device=x.device)
    over(add, x, x, y, out.view(1, -1), block=4)
    return out


def add_called(x, y):
    return triton_call(x, y, kernel=add, grid=2, out=x, n=x.numel(), BLOCK=4)


def launches_of(function, *args):
    before = counter("TritonLaunches")
    return function(*args), counter("TritonLaunches") - before


@pytest.mark.parametrize("function", [add_like, add_into_empty, add_into_view, add_called])
def test_one_launch_for_all_examples(function):
    x, y = torch.randn(2, 3, 7)
    for dims, a, b in [((0, 0), x, y), ((0, None), x, y[0]), ((1, 0), x.t().contiguous(), y)]:
        result, count = launches_of(vmap(function, dims), xla(a), xla(b))
        assert_equal(result, x + b)
        assert count == 1
    # Each tensor has a level that the other lacks.
    table = vmap(vmap(function, (None, 0)), (0, None))
    result, count = launches_of(table, xla(x), xla(y[:2]))
    assert_equal(result, x[:, None] + y[:2])
    assert count == 1


def test_no_examples():
    assert vmap(add_like)(*xla(torch.randn(2, 0, 7))).shape == (0, 7)


def test_triton_call_keeps_the_strides_of_its_inputs():
    def sums(x):
        part = x[:, 1:3]
        sizes = {"row_stride": part.stride(0), "columns": 2, "BLOCK": 2}
        return triton_call(part, kernel=row_sum, grid=2, out=x[:, 0], **sizes)

    x = torch.randn(3, 2, 5)
    assert_close(sums(xla(x)[1]), x[1, :, 1:3].sum(1))
    assert_close(vmap(sums)(xla(x)), x[..., 1:3].sum(2))


def test_in_place_on_a_view():
    x = torch.randn(3, 2, 6)
    on_xla = xla(x)
    vmap(lambda rows: affine[(1,)](rows[1], rows[1], 2.0, 1.0, 6, BLOCK=8) and rows)(on_xla)
    x[:, 1] = 2 * x[:, 1] + 1
    assert_equal(on_xla, x)


@triton.jit
def weigh(x, out, X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr):
    i, j, k = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tl.atomic_add(out, tl.load(x + (i * Y + j) * Z + k) * tl.num_programs(2))


@pytest.mark.parametrize("grid", [(2, 2, 2), (8, 1, 1)])
def test_a_kernel_that_asks_about_every_axis(grid):
    def total(x):
        out = torch.zeros((), device=x.device)
        weigh[grid](x, out, *grid)
        return out

    x = torch.randn(3, 8)
    result, count = launches_of(vmap(total), xla(x))
    assert_close(result, x.sum(1) * grid[2])
    assert count == 3


def test_more_examples_than_an_axis_holds(monkeypatch):
    monkeypatch.setattr(device, "MAX_BLOCKS", (2**31 - 1, 2, 2))
    x, y = torch.randn(2, 5, 7)
    result, count = launches_of(vmap(add_like), xla(x), xla(y))
    assert_equal(result, x + y)
    assert count == 3


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_kernel_that_is_told_a_stride(dim):
    def sums(x):
        x = x * 2
        out = x.new_empty(x.shape[0])
        row_sum[(x.shape[0],)](x, out, x.stride(0), x.shape[1], BLOCK=8)
        return out

    x = torch.randn(3, 5, 7)
    assert_close(vmap(sums, dim)(xla(x)), 2 * x.movedim(dim, 0).sum(2))


class Pair(NamedTuple):
    data: torch.Tensor
    factor: float


@triton.autotune([triton.Config({"BLOCK": size}) for size in (4, 8)], key=["n"])
@triton.jit(do_not_specialize=["n"])
def combine(pair, others, out, n: tl.int64, absent, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if tl.program_id(0) * BLOCK >= n or absent is not None:
        return
    first = tl.load(pair.data + index, index < n) * pair.factor
    tl.store(out + index, first + tl.load(others[1] + index, index < n), index < n)


def test_tuples_and_autotuning():
    def function(x, y):
        out = torch.empty_like(x)
        grid = lambda meta: (triton.cdiv(7, meta["BLOCK"]) + 1,)  # noqa: E731
        combine[grid](Pair(x, 3.0), (x, y), out, 7, absent=None)
        return out

    x, y = torch.randn(2, 3, 7)
    result, count = launches_of(vmap(function, (0, None)), xla(x), xla(y[0]))
    assert_close(result, 3 * x + y[0])
    assert count == 1


@triton.jit
def double_tile(tiles):
    tiles.store([0, 0], 2 * tiles.load([0, 0]))


def test_descriptors():
    def double(x):
        double_tile[(1,)](TensorDescriptor.from_tensor(x, [8, 16]))
        return x

    x = torch.randn(2, 8, 16)
    assert_equal(vmap(double)(xla(x)), 2 * x)


def test_compiled(fresh_compiler):
    x, y = torch.randn(2, 3, 7)
    for function in add_like, add_called:
        assert_equal(torch.compile(vmap(function), fullgraph=True)(xla(x), xla(y)), x + y)


def test_refusals():
    x, outer = xla(torch.randn(4, 4)), torch.zeros(4, device="xla")
    with pytest.raises(RuntimeError, match="'out' is written for every example of vmap"):
        vmap(lambda x: over(add, x, x, x, outer) and x)(x)
    assert_equal(outer, torch.zeros(4))
    with pytest.raises(NotImplementedError, match="'n' may or may not be one of their strides"):
        vmap(add_like, 1)(x, x)
    with pytest.raises(RuntimeError, match=r"'x' is differentiated by torch\.func"):
        grad(lambda x: add_like(x, x).sum())(x[0])
    with pytest.raises(RuntimeError, match=r"'x' is differentiated by torch\.func"):
        jvp(lambda x: add_like(x, x), (x[0],), (x[1],))
    for summed in (lambda x: add_called(x, x).sum(), lambda x: vmap(add_called)(x, x).sum()):
        with pytest.raises(RuntimeError, match="triton_call of Triton kernel 'add' has no grad"):
            grad(summed)(x[:2])


class Double(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return add_like(x, x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return add_into_empty(gradient.contiguous(), gradient.contiguous())


def test_gradients_through_a_function_that_launches_both_ways():
    x = torch.randn(3, 7)
    assert_close(vmap(grad(lambda x: Double.apply(x).square().sum()))(xla(x)), 8 * x)
    assert_equal(jacrev(Double.apply)(xla(x[0])), 2 * torch.eye(7))
    with pytest.raises(RuntimeError, match=r"is differentiated by torch\.func"):
        grad(lambda x: grad(lambda x: Double.apply(x).square().sum())(x).sum())(xla(x[0]))


def plain_attention(query, key, value, bias=None, sinks=None):
    scores = query @ key.transpose(2, 3) * query.shape[3] ** -0.5 + (0 if bias is None else bias)
    if sinks is None:
        return scores.softmax(3) @ value
    extra = sinks[:, None, None].expand(*scores.shape[:3], 1)
    return torch.cat([scores, extra], 3).softmax(3)[..., :-1] @ value


def fused_attention(query, key, value, bias=None, sinks=None):
    return ops.flash_attention(query, key, value, bias, sinks=sinks)


@pytest.mark.parametrize(
    ("extras", "dims"),
    [
        ([], (0, 1, None)),
        pytest.param([(2, 2, 1, 8, 8)], (0, 0, 0, 0), marks=pytest.mark.sweep),
        pytest.param([(1, 1, 8, 8)], (0, 0, 0, None), marks=pytest.mark.sweep),
        pytest.param([(2, 8, 8), (2, 1)], (None, None, None, 0, 0), marks=pytest.mark.sweep),
    ],
)
def test_attention_and_its_gradients_for_each_example(extras, dims):
    shapes = [(2, 1, 8, 16) if dim is None else (2, 2, 1, 8, 16) for dim in dims[:3]]
    inputs = [torch.randn(shape).bfloat16() for shape in (*shapes, *extras)]
    weights, every = torch.randn(2, 1, 8, 16), tuple(range(len(inputs)))

    def results(attention, inputs, weights):
        def loss(*inputs):
            return ((output := attention(*inputs)) * weights).sum(), output

        gradients, output = vmap(grad(loss, every, has_aux=True), dims)(*inputs)
        outside = grad(lambda *inputs: (vmap(attention, dims)(*inputs) * weights).sum(), every)
        return output, *gradients, *outside(*inputs)

    expected = results(plain_attention, [tensor.float() for tensor in inputs], weights)
    actual = results(fused_attention, list(map(xla, inputs)), xla(weights))
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted, atol=4e-2, rtol=2e-2)


def test_attention_maps_in_one_launch_and_feeds_ordinary_autograd():
    x = torch.randn(3, 1, 1, 8, 16).bfloat16()
    on_xla, on_cpu = xla(x).requires_grad_(), x.float().requires_grad_()
    output = vmap(lambda x: ops.flash_attention(x, x, x, is_causal=True))(on_xla)
    assert pending_hlo(output).count("custom_call_target=") == 1
    output.square().sum().backward()
    scaled_dot_product_attention(on_cpu, on_cpu, on_cpu, is_causal=True).square().sum().backward()
    assert_close(on_xla.grad, on_cpu.grad, atol=0.15, rtol=3e-2)


def test_attention_refuses_forward_mode():
    x = xla(torch.randn(1, 1, 8, 16).bfloat16())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        ops.flash_attention(forward_ad.make_dual(x, x), x, x)


@pytest.mark.sweep
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_attention_with_dropout(randomness):
    x = xla(torch.randn(1, 1, 8, 16).bfloat16()).expand(2, -1, -1, -1, -1)
    dropped = vmap(lambda x: ops.flash_attention(x, x, x, dropout_p=0.5), randomness=randomness)
    first, second = dropped(x).cpu()
    assert torch.equal(first, second) == (randomness == "same")


def test_a_stride_in_bytes_of_interleaved_examples_is_refused():
    @triton.jit
    def gather(x, out, pitch):
        index = tl.arange(0, 4)
        tl.store(out + index, tl.load(x + index * (pitch // 4)))

    def one(x):
        out = x.new_empty(4)
        gather[(1,)](x, out, x.stride(0) * x.itemsize)
        return out

    x = torch.randn(4, 3)
    assert_equal(torch.vmap(one)(xla(x)[:3].repeat(1, 2)[:, :4]), x[:3].repeat(1, 2)[:, :4])
    with pytest.raises(NotImplementedError, match="'pitch' may be worked out from their strides"):
        torch.vmap(one, in_dims=1)(xla(x))
