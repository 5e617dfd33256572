"""Arithmetic, conversions and reductions give a GPU's results."""

import pytest
import torch
import triton
import triton.language as tl
from interpreter_launch import assert_equal, launch, random
from triton.language.extra import libdevice

NAN, INF = float("nan"), float("inf")


@triton.jit
def convert(x, out, ROUNDING: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


def converted(x, dtype, rounding=None):
    out = torch.zeros(len(x)).to(dtype)
    launch(convert, x, out, ROUNDING=rounding, N=len(x))
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_downcasts_round_to_nearest_even(dtype):
    x = torch.cat([random(128), random(64) / 200, 1 + torch.arange(64) / 256])
    assert_equal(converted(x, dtype), x.to(dtype))


def test_fp8_saturates():
    x = torch.tensor([1e6, -INF, NAN, 460])
    assert_equal(converted(x, torch.float8_e4m3fn), [448, -448, NAN, 448])


def test_rounding_toward_zero():
    x = random(256)
    truncated = (x.view(torch.int32) & -65536).view(torch.float32)
    assert_equal(converted(x, torch.bfloat16, "rtz"), truncated)


def test_float_to_integer_saturates():
    x = torch.tensor([3e9, -3e9, NAN, -2.7])
    assert converted(x, torch.int32).tolist() == [2**31 - 1, -(2**31), 0, -2]


def test_bfloat16_arithmetic_and_constants():
    @triton.jit
    def kernel(x, y, out):
        i = tl.arange(0, 64)
        a, b = tl.load(x + i), tl.load(y + i, i < 60, other=0.3)
        tl.store(out + i, tl.where(a < b, tl.abs(a + b), a * 1.5))

    x, y = random(64, dtype=torch.bfloat16), random(64, dtype=torch.bfloat16, seed=1)
    out = torch.zeros_like(x)
    launch(kernel, x, y, out)
    y[60:] = 0.3
    assert_equal(out, torch.where(x < y, (x + y).abs(), x * 1.5))


def test_unsigned_integers():
    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 2)
        u = tl.load(x + i).to(tl.uint32)
        tl.store(out + i, u // 7)
        tl.store(out + 2 + i, u % 7)
        tl.store(out + 4 + i, u >> 4)
        tl.store(out + 6 + i, u > 9)
        tl.store(out + 8 + i, tl.umulhi(u, u))
        tl.store(out + 10 + i, tl.max(u))
        tl.store(out + 12 + i, ~u)
        tl.store(out + 14 + i, u.to(tl.float64))

    out = torch.zeros(8, 2, dtype=torch.int64)
    launch(kernel, torch.tensor([-5, 8], dtype=torch.int32), out)
    assert out.T.tolist() == [
        [u // 7, u % 7, u >> 4, u > 9, u * u >> 32, 2**32 - 5, 2**32 - 1 - u, u]
        for u in (2**32 - 5, 8)
    ]


def test_nan_in_minimum_and_maximum():
    @triton.jit
    def kernel(x, out):
        value = tl.load(x)
        tl.store(out, tl.minimum(value, 1.0))
        tl.store(out + 1, tl.maximum(value, 1.0, propagate_nan=tl.PropagateNan.ALL))
        tl.store(out + 2, tl.clamp(value, 2.0, 3.0))
        tl.store(out + 3, tl.max(tl.load(x + tl.arange(0, 2))))

    out = torch.zeros(4)
    launch(kernel, torch.tensor([NAN, 5]), out)
    assert_equal(out, [1, NAN, 2, 5])


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 12), (torch.float64, 40)])
def test_fma_rounds_once(dtype, bits):
    @triton.jit
    def kernel(x):
        tl.store(x, tl.fma(tl.load(x), tl.load(x), tl.load(x + 1)))

    x = torch.tensor([1 + 2**-bits, -1 - 2 ** (1 - bits)], dtype=dtype)
    launch(kernel, x)
    assert x[0].item() == 2 ** (-2 * bits)


@triton.jit
def matmul(a, b, out, PRECISION: tl.constexpr):
    i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + i, tl.dot(tl.load(a + i), tl.load(b + i).T, input_precision=PRECISION))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8])
def test_dot_accumulates_in_32_bits(dtype):
    a, b = ((20 * random(32, 32, seed=seed)).to(dtype) for seed in (0, 1))
    out = torch.zeros(32, 32)
    launch(matmul, a, b, out, PRECISION=None)
    torch.testing.assert_close(out, a.float() @ b.float().T, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(("precision", "expected"), [(None, 1), ("ieee", 1 + 2**-12)])
def test_float32_dot_defaults_to_tf32(precision, expected):
    out = torch.zeros(32, 32)
    launch(matmul, torch.full((32, 32), 1 + 2**-12), torch.eye(32), out, PRECISION=precision)
    assert_equal(out, torch.full((32, 32), expected))


def test_standard_reductions_and_scans():
    @triton.jit
    def kernel(x, out):
        row = tl.arange(0, 8)
        i = row[:, None] * 8 + row[None, :]
        block = tl.load(x + i)
        tl.store(out + i, block - tl.sum(block, 1, keep_dims=True) + block.min())
        tl.store(out + 64 + i, tl.cumsum(block, 0, reverse=True))
        tl.store(out + 128 + i, tl.sort(block))
        tl.store(out + 192 + i, tl.argmax(block.to(tl.int32), 0)[None, :])
        tl.store(out + 256 + i, tl.histogram(tl.ravel(block * 3).to(tl.int32), 8)[None, :])

    x, out = random(8, 8), torch.zeros(5, 8, 8)
    launch(kernel, x, out)
    bins = (x * 3).long()
    torch.testing.assert_close(out[0], x - x.sum(1, keepdim=True) + x.min())
    torch.testing.assert_close(out[1], x.flip(0).cumsum(0).flip(0))
    assert_equal(out[2], x.sort().values)
    assert_equal(out[3, 0], x.int().argmax(0))
    assert_equal(out[4, 0], bins[bins >= 0].bincount(minlength=8)[:8])


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def larger_magnitude(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


def test_combine_functions_keep_their_order_and_may_branch():
    @triton.jit
    def kernel(x, y, out):
        i = tl.arange(0, 16)
        a, b = tl.load(x + i), tl.load(y + i)
        tl.store(out + i, tl.associative_scan((a, b), 0, compose)[1])
        tl.store(out + 16 + i, tl.reduce(a, 0, larger_magnitude))
        tl.store(out + 32 + i, tl.map_elementwise(larger_magnitude, a, b))

    x, y, out = random(16), random(16, seed=1), torch.zeros(3, 16)
    launch(kernel, x, y, out)
    state = 0
    recurrence = torch.stack([state := state * a + b for a, b in zip(x, y, strict=True)])
    torch.testing.assert_close(out[0], recurrence)
    assert_equal(out[1, 0], x[x.abs().argmax()])
    assert_equal(out[2], torch.where(x.abs() > y.abs(), x, y))


def test_random_numbers_are_philox():
    @triton.jit
    def kernel(out, seed):
        tl.store(out + tl.arange(0, 1), tl.randint(seed, tl.arange(0, 1)))

    out = torch.zeros(1, dtype=torch.int64)
    launch(kernel, out, 0)
    assert out.item() == 0x6627E8D5  # Random123's known answer for a zero key and counter.


def test_libdevice():
    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 32)
        v = tl.load(x + i)
        bits = libdevice.float_as_int(v)
        results = (
            libdevice.tanh(v),
            libdevice.fast_expf(v),
            libdevice.pow(v, 3),
            libdevice.erf(v),
            libdevice.erfinv(v / 8),
            libdevice.lgamma(v),
            libdevice.cospi(v),
            libdevice.round(tl.floor(v) + 0.5),
            libdevice.float2int_rd(v),
            libdevice.signbit(v),
            libdevice.clz(libdevice.brev(bits)) + 1 - libdevice.ffs(bits),
        )
        for row in tl.static_range(len(results)):
            tl.store(out + 32 * row + i, results[row])

    x, out = random(32), torch.ones(11, 32)
    launch(kernel, x, out)
    expected = [
        *(x.tanh(), x.exp(), x**3, x.erf(), (x / 8).erfinv(), x.lgamma(), (x * torch.pi).cos()),
        *(x.floor() + (x > 0), x.floor(), x < 0, 0 * x),
    ]
    torch.testing.assert_close(out, torch.stack(expected))
