"""Launches under torch.compile(backend="openxla", fullgraph=True)."""

from typing import NamedTuple

import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from integration_kernels import (
    compiled,
    double_2d,
    double_into,
    two_results,
)
from support import (
    add,
    affine,
    assert_close,
    assert_equal,
    block_of,
    counter,
    fill,
    over,
    xla,
)
from torch._dynamo.utils import counters
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton import triton_call
from torch_xla_triton.launch import autotune as autotuning
from torch_xla_triton.launch import trials

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore:.*first valid config"),
]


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


@pytest.mark.parametrize("name", ["heuristics_inside", "pruned", "config_hook"])
def test_tuned_kernels_at_changing_sizes(name):
    """A config that was pruned for one size may be invalid for another."""
    step, traced = compiled(TUNED[name](), dynamic=True), counters["stats"]["unique_graphs"]
    for n in (100, 101, 130):
        x = torch.randint(1, 9, [n]).float()
        total, used = step(xla(x))
        assert_equal(total, [x.sum()])
        assert used.item() % 2 == (n % 2 == 0 or name != "heuristics_inside")
    expected = {"heuristics_inside": 2, "pruned": 3, "config_hook": 1}[name]
    assert counters["stats"]["unique_graphs"] - traced == expected


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_config_is_timed_on_the_grid_that_its_function_gives(dynamic, monkeypatch):
    grids = []

    def take_longer_for_larger_blocks(trial, launch):
        grids.append(launch.grid[0])
        trial.milliseconds = 1 / launch.grid[0]

    # The host back end would stop at the first config that is valid.
    never = property(lambda _: False, lambda *_: None)
    monkeypatch.setattr(autotuning._Tuning, "has_valid_config", never, raising=False)
    monkeypatch.setattr(trials.Trial, "run", take_longer_for_larger_blocks)
    x = torch.randint(1, 9, [100]).float()
    total, used = compiled(TUNED["autotune"](), dynamic=dynamic)(xla(x))
    assert grids == [2, 7]
    assert_equal(total, [x.sum()])
    assert_equal(used, [17])


def test_config_tuned_beforehand_is_used():
    kernel = autotune()(heuristic()(accumulate))
    step, x = summing(kernel), torch.randint(1, 9, [100]).float()
    step(xla(x))
    (key,) = kernel.cache
    kernel.cache[key] = kernel.configs[1]
    total, used = compiled(step)(xla(x))
    assert_equal(total, [x.sum()])
    assert_equal(used, [17])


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


def test_another_back_end():
    step = torch.compile(lambda x, view: double_into(view(x), x.new_empty(4, 4)), backend="eager")
    x = torch.randn(4, 4)
    assert_close(step(xla(x), lambda t: t), 2 * x)
    assert_close(step(xla(x), lambda t: t.t()), 2 * x.t())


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
    assert_close(torch.compile(step, backend="openxla")(xla(x), True), 2 * x.t())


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
