"""Evenly spaced numbers have the length and values that they have on other devices."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

BOUNDS = [(0, 1, 0.1), (1, 1.3, 0.1), (0, 10, 0.01), (2.1, -2.9, -1.0), (3.5,), (-1, 2), (2.0, 2.0)]


@pytest.mark.parametrize(
    "dtype", [None, torch.float64, torch.bfloat16, torch.int32, torch.uint8, torch.int64]
)
def test_against_the_cpu(dtype):
    # PyTorch's own kernel divides by zero for the others.
    for bounds in BOUNDS[3:] if dtype is torch.int64 else BOUNDS:
        actual = torch.arange(*bounds, dtype=dtype, device="xla")
        torch.testing.assert_close(actual.cpu(), torch.arange(*bounds, dtype=dtype))


def test_into_a_tensor_and_compiled(fresh_compiler):
    x, expected = torch.randn(10), torch.arange(0, 1, 0.1)
    out = torch.arange(0, 1, 0.1, out=torch.empty(10, device="xla"))
    torch.testing.assert_close(out.cpu(), expected)
    shift = torch.compile(lambda x: x + torch.arange(0, 1, 0.1, device=x.device))
    torch.testing.assert_close(shift(x.to("xla")).cpu(), x + expected)


@pytest.mark.parametrize(
    ("bounds", "dtype"),
    [((0, math.inf), None), ((0, 1, 0.0), None), ((1, 0, 0.5), None), ((0, 3, 0.5), torch.int64)],
)
def test_a_range_with_no_end_is_refused(bounds, dtype):
    with pytest.raises(RuntimeError, match=r"arange cannot go from|unsupported range"):
        torch.arange(*bounds, dtype=dtype, device="xla")


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_linspace_between_fractions(dtype):
    """No inner point is a whole number, where rounding would decide an integer result."""
    actual = torch.linspace(4.3, -4.6, 50, dtype=dtype, device="xla")
    torch.testing.assert_close(actual.cpu(), torch.linspace(4.3, -4.6, 50, dtype=dtype))


LINES = list(itertools.product((0, -7.5, 3), (10, 99.1, -30, 999), (4, 11, 28, 100)))


def lines(dtype, device):
    return torch.cat([torch.linspace(*line, dtype=dtype, device=device) for line in LINES]).cpu()


def with_one_rounding(start, end, steps):
    """The float32 points of CUDA's kernel, which counts from the nearer end."""
    start, end = np.float32(start), np.float32(end)
    step = Fraction(float((end - start) / np.float32(steps - 1)))
    for index in range(steps):
        bound, distance = (start, index) if index < steps // 2 else (end, index - steps + 1)
        yield float(Fraction(float(bound)) + step * distance)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("dtype", "cast"), [(torch.float32, float), (torch.int64, int)])
def test_linspace_rounds_each_point_once(dtype, cast, is_compiled, fresh_compiler):
    points = [
        point for a, b, steps in LINES for point in with_one_rounding(cast(a), cast(b), steps)
    ]
    actual = (torch.compile(lines) if is_compiled else lines)(dtype, "xla")
    assert torch.equal(actual, torch.tensor(points).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_linspace_in_16_bits(dtype):
    assert torch.equal(lines(dtype, "xla"), lines(dtype, "cpu"))


def test_linspace_refuses_an_end_that_its_dtype_cannot_hold():
    with pytest.raises(RuntimeError, match="overflow"):
        torch.linspace(0, 300, 3, dtype=torch.uint8, device="xla")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch and a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int32])
def test_linspace_against_cuda(dtype):
    assert torch.equal(lines(dtype, "xla"), lines(dtype, "cuda"))


@pytest.mark.parametrize("count", [0, 1, 7, 8])
def test_frequencies(count):
    actual = torch.fft.fftfreq(count, 0.1, device="xla")
    torch.testing.assert_close(actual.cpu(), torch.fft.fftfreq(count, 0.1))


@pytest.mark.parametrize("arguments", [(9,), (8, False), (9, True, 3.0)])
def test_kaiser_window(arguments):
    actual = torch.kaiser_window(*arguments, device="xla")
    assert actual.device.type == "xla"
    assert torch.equal(actual.cpu(), torch.kaiser_window(*arguments))
