"""Each operation that a kernel can take keeps its rounding and its special values."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_equal, counter, xla

from torch_xla_triton.fusion import rewriting
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import cross_entropy
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.custom_call import BUILT_IN, CustomCall

SPECIAL = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e30, -1e30, 88.5, -80.0]


def fused(function, *inputs, kernels=1):
    before, results = counter("TritonFusedKernels"), function(*map(xla, inputs))
    torch.xla.synchronize()
    assert counter("TritonFusedKernels") - before == kernels
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_elementwise_operations(dtype):
    def operations(x, y):
        results = [f(x) for f in (torch.neg, torch.abs, torch.exp, torch.log, torch.sqrt)]
        results += [f(x) for f in (torch.rsqrt, torch.tanh, torch.erf, torch.sigmoid, torch.relu)]
        results += [f(x) for f in (torch.sin, torch.cos, torch.log1p, torch.expm1)]
        results += [f(x, y) for f in (torch.maximum, torch.minimum, torch.div, torch.sub)]
        results += [x**3, x.clamp(-1, 0.5), x * (y > 0), x != y, (x <= y) ^ ~(x >= 0.3)]
        return *results, x.bfloat16().float(), x.half(), (x + y).amax(0)

    x, y = 3 * torch.randn(2, 50, 40)
    x[: len(SPECIAL), : len(SPECIAL)] = torch.tensor(SPECIAL)
    y[: len(SPECIAL), : len(SPECIAL)] = torch.tensor(SPECIAL)[:, None]
    x, y = x.to(dtype), y.to(dtype)
    found, expected = fused(operations, x, y), operations(x, y)
    for own, wanted in zip(found, expected, strict=True):
        assert_close(own, wanted, equal_nan=True)
    assert_equal(found[0].cpu()[0, :2].signbit(), torch.tensor([True, False]))


@pytest.mark.gpu
def test_subnormal_numbers():
    def operations(x):
        return x.sqrt(), x.rsqrt(), x.log(), (x.log() + 1).exp(), x * 0.5, x.sum(0)

    x = (torch.rand(50, 40) + 0.5) * 1e-39
    for own, wanted in zip(fused(operations, x), operations(x), strict=True):
        assert_close(own, wanted, rtol=1e-4, atol=0)


def test_integers_wrap_and_shift():
    def operations(bits):
        mixed = ((bits * 1_000_003 + 77) >> 5 ^ bits << 3) & ~bits | 8
        return mixed, (mixed.long() * mixed).float().amin(0), mixed.to(torch.int8)

    bits = torch.randint(-(2**31), 2**31, (50, 40), dtype=torch.int32)
    for own, wanted in zip(fused(operations, bits), operations(bits), strict=True):
        assert_equal(own, wanted)


@pytest.mark.parametrize("dimension", [0, 1])
def test_a_reduction_keeps_nans_and_ignores_what_lies_past_the_array(dimension):
    def reductions(x):
        return x - x.amax(dimension, True), x.abs() - x.abs().amin(dimension, True)

    x = -1 - torch.rand(53, 40)
    x[7, 9], x[20, 30] = torch.nan, -torch.inf
    for own, wanted in zip(fused(reductions, x), reductions(x), strict=True):
        assert_close(own, wanted, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_cast_to_float8_and_its_transpose_are_one_kernel(dtype):
    def in_rows(matrix):
        array = Array(tuple(matrix.shape), matrix.dtype)
        call = CustomCall("LayoutConstraint", "rows", (array,), (array,), "", api_version=BUILT_IN)
        return call([matrix])[0]

    def casts(x):
        return (x.float() * 2).to(dtype)

    def both(x):
        return casts(x), as_node(lambda own: in_rows(own.t()))(casts(x)), x.amax(0)

    x = (torch.randn(70, 48) * torch.randn(70, 48).mul(6).exp()).bfloat16()
    x[1, :6] = torch.tensor([231, 232, -233, 30592, -30720, 30848])
    x[0, : len(SPECIAL)] = torch.tensor(SPECIAL)
    cast, turned, _ = fused(both, x)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    assert_close(cast.cpu().float(), casts(x).float(), **exact)
    assert_close(turned.cpu().float(), casts(x).float().T, **exact)


def test_cross_entropy_reads_a_vocabulary_once(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_MANY_CLASSES", 256)
    logits, targets = 4 * torch.randn(7, 384), torch.randint(128, 256, (7,))
    logits[1, :128], logits[2, 256:], logits[3, 5] = -torch.inf, -1e9, torch.nan
    logits[4], logits[5, 9] = -torch.inf, torch.inf

    def losses(logits, targets):
        return F.cross_entropy(logits.float(), targets, reduction="none")

    found = fused(losses, logits.bfloat16(), targets)
    assert_close(found, losses(logits.bfloat16(), targets), equal_nan=True)


@pytest.mark.parametrize("function", [torch.tanh, torch.sigmoid, F.gelu, lambda x: x * x + x / 3])
def test_the_greatest_element_equals_the_maximum_wherever_each_is_computed(function):
    def matches(x):
        y = function(x)
        return (y == y.amax(0)).any(0)

    assert fused(matches, torch.randn(50, 48)).all()


def test_an_array_that_is_read_later_is_not_overwritten():
    def products(x, weight):
        first, second = x @ weight, x @ weight.T
        return first.softmax(1) @ weight + first, second.softmax(1), x.softmax(1)

    x, weight = torch.randn(60, 32), torch.randn(32, 32)
    for own, wanted in zip(fused(products, x, weight, kernels=3), products(x, weight), strict=True):
        assert_close(own, wanted, rtol=1e-4, atol=1e-4)


def test_a_long_chain_compiles_a_bounded_number_of_kernels(monkeypatch):
    def balance(x):
        for step in range(6):
            x = x / (x.sum(1, True) + step)
            x = x / x.sum(0, True)
        return x

    monkeypatch.setattr(rewriting, "_MOST_KERNELS", 2)
    x = torch.rand(48, 40)
    assert_close(fused(balance, x, kernels=2), balance(x))


def test_a_kernel_that_reads_nothing_beside_an_empty_array():
    def sums(x):
        places = torch.arange(50 * 56, dtype=torch.int32, device=x.device).view(50, 56)
        return (places & 5).float().sum(0), x.T[:0].reshape(0, 8).exp().sum(1)

    x = torch.randn(64, 32)
    for own, wanted in zip(fused(torch.compile(sums), x), sums(x), strict=True):
        assert_equal(own, wanted)


def test_xla_does_the_work_if_triton_cannot_write_its_cache(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    x = torch.randn(30, 104)
    assert_close(fused(lambda x: x.softmax(1), x, kernels=0), x.softmax(1))
    assert "TRITON_CACHE_DIR" in caplog.text


def test_a_thread_that_outlives_the_main_one(run_program):
    program = """
        import threading, torch, torch_xla_triton
        from torch_xla_triton.fusion import roles

        torch_xla_triton.init()
        import torch_xla.debug.metrics as metrics

        def work():
            threading.main_thread().join()
            found = on_xla.softmax(1).cpu()
            print(torch.allclose(found, x.softmax(1)), metrics.counter_value("TritonFusedKernels"))

        roles.LEAST_ELEMENTS, x = 1500, torch.randn(50, 40)
        on_xla = x.to("xla")
        threading.Thread(target=work).start()
    """
    assert run_program(program).stdout == "True 1\n"


@pytest.mark.parametrize("setting", ["off", " FALSE "])
def test_it_can_be_turned_off(setting, monkeypatch):
    monkeypatch.setenv("TORCH_XLA_TRITON_FUSION", setting)
    x = torch.randn(50 + len(setting), 56)
    assert_close(fused(lambda x: x.softmax(1), x, kernels=0), x.softmax(1))
