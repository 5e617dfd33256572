"""Launches inside torch.library.triton_op and custom_op."""

import pytest
import torch
from integration_kernels import SQUARES, double_into, leaves, store_then_scale
from support import affine, assert_close, assert_equal, over, xla
from torch.library import custom_op, triton_op, wrap_triton


@triton_op("integration::scale_", mutates_args={"x"})
def traced_scale_(x: torch.Tensor, scale: float) -> None:
    dense = x.contiguous()
    over(wrap_triton(affine), x, dense, dense, scale, 0.0)
    if dense is not x:
        x.copy_(dense)


@custom_op("integration::opaque_scale_", mutates_args={"x"})
def opaque_scale_(x: torch.Tensor, scale: float) -> None:
    traced_scale_(x, scale)


@custom_op("integration::store_then_scale_", mutates_args={"p", "q"})
def store_then_scale_(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    store_then_scale[(1,)](p, q, 4)
    return p + 1


store_then_scale_.register_fake(lambda p, q: torch.empty_like(p))


@custom_op("integration::double_twice", mutates_args=(), device_types="xla")
def double_twice(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(4, 8)
    double_into(x, out[:, :4])
    double_into(x.t(), out[:, 4:])
    return out


double_twice.register_fake(lambda x: x.new_empty(4, 8))


def under_inference_mode(function):
    return torch.inference_mode()(function)


def under_compile(function):
    torch.compiler.reset()
    return torch.compile(function, backend="openxla", fullgraph=True)


@pytest.fixture(params=[lambda f: f, under_inference_mode, under_compile], ids=lambda f: f.__name__)
def mode(request, clean_graph):
    return request.param


@pytest.mark.parametrize("name", ["triton_op", "custom_op"])
def test_forward_and_backward(name):
    values, weight = torch.randn(2, 4, 6)
    (x,) = leaves(values)
    result = SQUARES[name](x.t())
    result.backward(xla(weight).t())
    assert_close(result, values.t() ** 2)
    assert_close(x.grad, 2 * values * weight)


def test_body_writes_through_views(mode):
    x = torch.randn(4, 4)
    assert_close(mode(lambda x: double_twice(x * 1))(xla(x)), 2 * torch.cat([x, x.t()], 1))


@pytest.mark.parametrize("scale_", [traced_scale_, torch.ops.integration.opaque_scale_], ids=str)
def test_mutated_arguments(scale_, mode):
    def step(x, scale_):
        y = x + 1
        scale_(y[1:3], 2.0)
        scale_(y[:, 2:], 3.0)
        scale_(y[3], 7.0)
        scale_(x, 5.0)
        return y

    x = torch.randn(4, 4)
    on_xla = xla(x)
    assert_close(mode(step)(on_xla, scale_), step(x, torch.Tensor.mul_))
    assert_close(on_xla, x)


def test_one_tensor_mutated_as_two_arguments(mode):
    def step(x):
        y = x + 1
        return store_then_scale_(y, y), y

    result, y = mode(step)(xla(torch.randn(4)))
    assert_equal(y, [20] * 4)
    assert_equal(result, [21] * 4)


def test_compiled_mutation_of_a_strided_view():
    def step(x):
        y = x + 1
        opaque_scale_(y[1:3, :2], 2.0)
        return y

    x = torch.randn(4, 4)
    actual = under_compile(step)(xla(x))
    assert_close(actual, step(xla(x)))
    assert_close(actual[1, :2], 2 * (x[1, :2] + 1))


_library = torch.library.Library("integration_library", "DEF")


@pytest.mark.parametrize("key", ["CompositeExplicitAutograd", "CompositeImplicitAutograd", "XLA"])
def test_views_and_launches_work_in_an_operator_of_a_library(key):
    def spread(x):
        out = x.new_zeros(4, 16)
        out[:, 8::2] = x
        double_into(x, out[:, :4])
        return out

    def double(x, out):
        double_into(x, out)

    _library.define(f"spread_{key}(Tensor x) -> Tensor")
    _library.impl(f"spread_{key}", spread, key)
    _library.define(f"double_{key}(Tensor x, Tensor(a!) out) -> ()")
    _library.impl(f"double_{key}", double, key)

    x, expected = torch.randn(4, 4), torch.zeros(4, 16)
    out = getattr(torch.ops.integration_library, f"spread_{key}")(xla(x))
    getattr(torch.ops.integration_library, f"double_{key}")(xla(-x), out[:, 4:8])
    expected[:, :4], expected[:, 4:8], expected[:, 8::2] = 2 * x, -2 * x, x
    assert_equal(out, expected)


def test_operators_that_were_defined_before_init(run_program):
    process = run_program("""
        import torch, torch_xla_triton

        def spread(x):
            out = x.new_zeros(4)
            out[::2] = x
            return out

        library = torch.library.Library("early", "DEF")
        for key in ("CompositeExplicitAutograd", "XLA"):
            library.define(f"{key}(Tensor x) -> Tensor")
            library.impl(key, spread, key)
        torch_xla_triton.init()
        for operator in (torch.ops.early.CompositeExplicitAutograd, torch.ops.early.XLA):
            print(operator(torch.tensor([1, 2], device="xla")).tolist())
    """)
    assert process.stdout == "[1, 0, 2, 0]\n" * 2


@custom_op("integration::by_columns", mutates_args=())
def by_columns(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape[::-1]).t().copy_(x * x.stride(0))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_arguments_and_results_keep_their_strides(mode):
    x = torch.randn(4, 6)
    with mode():
        out = by_columns(xla(x)[:, :3])
    assert out.stride() == (1, 4)
    assert_equal(out, x[:, :3] * 6)
