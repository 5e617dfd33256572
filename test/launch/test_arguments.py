"""Arguments bind and specialize as on CUDA."""

import collections
import math
import threading

import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from support import (
    add,
    affine,
    assert_close,
    assert_equal,
    copy,
    counter,
    fill,
    over,
    pending_hlo,
    stored,
    xla,
)

Strides = collections.namedtuple("Strides", ["row", "column"])


def digits_source(out, a, b):
    tl.store(out, 10 * a + b)


def test_a_float_is_fp32_unless_annotated():
    @triton.jit
    def plain(out, value):
        tl.store(out, value)

    @triton.jit
    def double(out, value: tl.float64):
        tl.store(out, value)

    x = xla([2.0, 4.0])
    over(affine, x, x, x, 0.5, 0)
    assert_equal(x, [1, 2])
    assert stored(plain, 0.1) == torch.tensor(0.1).item()
    assert stored(double, 0.1) == 0.1
    assert stored(plain, 1e60) == math.inf
    assert [math.copysign(1, stored(plain, zero)) for zero in (0.0, -0.0)] == [1, -1]


def test_annotated_scalars_of_every_width():
    @triton.jit
    def widths(
        out, a: tl.int8, b: tl.int16, c: tl.uint32, d: tl.int64, e: tl.float16, f: tl.bfloat16, g
    ):
        tl.store(out, a)
        tl.store(out + 1, b)
        tl.store(out + 2, c)
        tl.store(out + 3, d)
        tl.store(out + 4, e)
        tl.store(out + 5, f)
        tl.store(out + 6, g)

    # The second launch gives every one of them at run time.
    for values in (
        [7, -300, 2**32 - 3, -(2**40) - 1, 1.5, -2.5, True],
        [9, 5, 3, 7, -0.25, 3.0, False],
    ):
        out = torch.empty(7, dtype=torch.float64, device="xla")
        widths[(1,)](out, *values)
        assert out.tolist() == values


def test_none_and_a_tensor_in_one_graph():
    @triton.jit
    def biased(x, bias, out):
        index = tl.arange(0, 2)
        value = tl.load(x + index)
        if bias is not None:
            value += tl.load(bias + index)
        tl.store(out + index, value)

    x = xla([1.0, 2.0])
    without, with_bias = torch.empty_like(x), torch.empty_like(x)
    biased[(1,)](x, None, without)
    biased[(1,)](x, xla([10.0, 10.0]), with_bias)
    torch_xla.sync()
    assert (without.tolist(), with_bias.tolist()) == ([1, 2], [11, 12])


@pytest.mark.parametrize("unspecialized", [None, ["a", "b"], [1, 2]])
def test_integers_that_triton_specializes(unspecialized):
    digits = triton.jit(digits_source, do_not_specialize=unspecialized)
    for a, b in (1, 2), (2, 1), (1, 1), (1.0, 2), (1, True), (1, 2**31), (16, 32):
        assert stored(digits, a, b) == 10 * a + b


def test_keywords_defaults_and_callable_grids():
    @triton.jit
    def offset(out, n, start=5, STEP: tl.constexpr = 3, BLOCK: tl.constexpr = 4):
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + index, start + STEP * index, index < n)

    def grid(meta):
        return (triton.cdiv(meta["out"].numel(), meta["BLOCK"]),)

    for kwargs in {}, {}, {"start": 7}, {"BLOCK": 2, "STEP": 2}, {"STEP": 2, "BLOCK": 2}:
        out = torch.empty(10, dtype=torch.int32, device="xla")
        offset[grid](n=10, out=out, **kwargs)
        assert_equal(out, kwargs.get("start", 5) + kwargs.get("STEP", 3) * torch.arange(10))


def test_repeats_tell_apart_which_arguments_are_one_tensor():
    a, b = torch.randn(2, 29)
    x, y = xla(a), xla(b)
    for _ in range(3):
        results = [torch.empty_like(x), torch.empty_like(x), x.clone(), y.clone(), y.clone()]
        apart, twice, first, second, viewed = results
        over(add, x, x, y, apart)
        over(add, x, x, x, twice)
        over(add, x, first, y, first)
        over(add, x, x, second, second)
        over(add, x, viewed.view(-1), viewed, viewed)
        assert_equal(torch.stack(results), torch.stack([a + b, 2 * a, a + b, a + b, 2 * b]))


def test_a_callable_grid_is_asked_on_every_launch():
    sizes = iter([1, 1, 3, 1])
    for expected in 4, 4, 12, 4:
        out = torch.zeros(16, device="xla")
        fill[lambda meta: (next(sizes),)](out, 1.0, 16, BLOCK=4)
        assert out.sum().item() == expected


@pytest.mark.parametrize("warps", [1, 4, 8])
def test_warps(warps):
    @triton.jit
    def total(out, x):
        tl.store(out, tl.sum(tl.load(x + tl.arange(0, 1024))))

    assert stored(total, torch.ones(1024, device="xla"), num_warps=warps) == 1024


@pytest.mark.gpu
def test_compiler_options_reach_the_binary():
    @triton.jit
    def residue(out, a, c):
        value = tl.load(a)
        tl.store(out, value * value - tl.load(c))

    a, c = xla([1 + 2**-12]), xla([1 + 2**-11])
    assert stored(residue, a, c, enable_fp_fusion=False) == 0
    assert stored(residue, a, c, enable_fp_fusion=True) == 2**-24


@triton.jit
def doubled(value):
    return value * 2


@triton.jit
def negated(value):
    return -value


@pytest.mark.parametrize("pack", [tuple, Strides._make])
def test_tuples_and_constexprs_of_every_kind(pack):
    @triton.jit
    def transform(pair, strides, DTYPE: tl.constexpr, FUNCTION: tl.constexpr, MODE: tl.constexpr):
        at = tl.program_id(0) * strides[0] + tl.program_id(1) * strides[1]
        value = tl.load(pair[0] + at).to(DTYPE)
        if MODE == 'apply "it"\n':
            value = FUNCTION(value)
        tl.store(pair[1][0] + at, value)

    x = torch.randn(2, 3)
    half = x.half().float()
    for function, mode, expected in (
        (doubled, "", half),
        (doubled, 'apply "it"\n', 2 * half),
        (negated, 'apply "it"\n', -half),
    ):
        out = torch.empty(2, 3, device="xla")
        transform[(2, 3)]((xla(x), (out, None)), pack(out.stride()), tl.float16, function, mode)
        assert_equal(out, expected)


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "float8_e4m3fn",
        "float8_e5m2",
    ],
)
def test_every_dtype(name):
    dtype = getattr(torch, name)
    x = (torch.rand(37) * 100).to(dtype) if name != "bool" else torch.rand(37) < 0.5
    out, again = (
        torch.empty(37, dtype=dtype, device="xla"),
        torch.empty(40, dtype=dtype, device="xla"),
    )
    over(copy, x, xla(x), out)
    over(copy, x, out, again)
    over(copy, x, out, again[3:])
    assert out.dtype == dtype
    assert torch.equal(again.cpu()[3:].view(torch.uint8), x.view(torch.uint8))


def test_outputs_of_operators_that_xla_computes_in_another_type():
    x = torch.randn(16)
    operators = [
        lambda t: t.argsort(),
        lambda t: t.topk(4).indices,
        lambda t: t.view(4, 4).argmax(1),
        lambda t: t.view(4, 4).max(1).indices,
        lambda t: (t > 0).sum()[None],
        lambda t: (t > 0).to(torch.int8),
        lambda t: (t > 0).int().cumsum(0),
        lambda t: t.bfloat16() * 2.5,
        lambda t: t.half().sum()[None],
        lambda t: t.long() / 2,
        lambda t: t.int() + 0.5,
        lambda t: t.long().sin(),
        lambda t: torch.where(t > 0, 1, 0),
        lambda t: torch.where(t > 0, t.bfloat16(), 0.0),
        lambda t: torch.arange(5, device=t.device),
        lambda t: torch.nn.functional.max_pool2d(t.view(1, 4, 4), 2, return_indices=True)[1],
    ]
    for operator in operators:
        value = operator(xla(x))
        out = torch.empty_like(value)
        over(copy, value, value, out)
        assert_equal(out, value)


def test_reinterpret():
    bits = torch.randn(9).view(torch.int32)
    on_device = xla(bits)
    as_float = triton.reinterpret(on_device, tl.float32)
    over(affine, bits, as_float, as_float, 2.0, 0.0)
    assert_equal(on_device, (bits.view(torch.float32) * 2).view(torch.int32))


def test_parameters_may_have_any_name():
    @triton.jit
    def größe(kernel, out, name, args, kwargs, function, parameters: tl.constexpr):
        tl.store(out, tl.load(kernel) + name + args + kwargs + function + parameters)

    größe._repr = lambda _: "size"  # PTX takes only ASCII.
    for _ in range(2):
        out = torch.empty(1, device="xla")
        größe[(1,)](kernel=xla([0.5]), out=out, name=2, args=3, kwargs=4, function=5, parameters=6)
        assert out.item() == 20.5


def test_warmup_then_the_compiled_kernel():
    launches = counter("TritonLaunches")
    compiled = add.warmup(torch.float32, torch.float32, torch.float32, 64, BLOCK=64, grid=(1,))
    assert counter("TritonLaunches") == launches
    x = torch.randn(65)
    out = torch.zeros(65, device="xla")
    # Compiled for aligned pointers, and given one that is not.
    compiled[(1, 1, 1)](xla(x)[1:], xla(x), out, 64, 64)
    assert_equal(out[:64], x[1:] + x[:64])
    assert compiled.n_regs > 0


def test_a_wrapper_that_caches_compiled_kernels():
    cache = {}

    def launch(x, out):
        key = x.dtype, x.data_ptr() % 16, triton.runtime.driver.active.get_current_device()
        if key not in cache:
            cache[key] = copy.run(x, out, 32, BLOCK=32, grid=(1,), warmup=False)
        else:
            cache[key][(1, 1, 1)](x, out, 32, 32)

    for _ in range(3):
        x, out = torch.randn(32), torch.empty(32, device="xla")
        launch(xla(x), out)
        assert_equal(out, x)
    assert len(cache) == 1


def test_hooks_and_the_check_of_globals_run_on_every_launch(monkeypatch):
    kernel = triton.jit(digits_source)
    seen = []
    stored(kernel, 3, 4)
    kernel.add_pre_run_hook(lambda out, a, b, **options: seen.append(a))
    assert [stored(kernel, 3, 4), stored(kernel, 3, 4)] == [34, 34]
    assert seen == [3, 3]

    assert [stored(uses_a_global), stored(uses_a_global)] == [3, 3]
    monkeypatch.setitem(globals(), "CONSTANT", tl.constexpr(4))
    with pytest.raises(RuntimeError, match="CONSTANT has changed"):
        stored(uses_a_global)


CONSTANT = tl.constexpr(3)


@triton.jit
def uses_a_global(out):
    tl.store(out, CONSTANT)


def test_an_empty_grid_or_tensor_launches_nothing():
    x = xla([1.0, 2.0])
    fill[(0,)](x, 7.0, 2, BLOCK=2)
    fill[(1, 0)](x, 7.0, 2, BLOCK=2)
    nothing = torch.empty(0, 3, device="xla")
    fill[(1,)](nothing, 7.0, 0, BLOCK=2)
    assert "custom-call" not in pending_hlo(x, nothing)
    assert_equal(x, [1, 2])


def test_an_empty_tensor_beside_others_is_a_null_pointer():
    @triton.jit
    def ignore(out, unused):
        tl.store(out, 4)

    for _ in range(2):
        assert stored(ignore, torch.empty(0, device="xla")) == 4


def test_from_a_new_thread():
    x, out = torch.randn(10), torch.empty(10, device="xla")
    thread = threading.Thread(target=over, args=(copy, x, xla(x), out))
    thread.start()
    thread.join()
    assert_equal(out, x)


@pytest.mark.host
def test_each_device_runs_its_own_launches():
    for device in "xla:0", "xla:1", "xla:0":
        x, out = torch.randn(10), torch.empty(10, device=device)
        over(affine, x, x.to(device), out, 2.0, 1.5)
        assert out.device == torch.device(device)
        assert_close(out, 2 * x + 1.5)
    with pytest.raises(ValueError, match="'copy': argument 'out' is on xla:0, but 'x' is on xla:1"):
        over(copy, x, x.to("xla:1"), out)
