"""Evenly spaced numbers have the length and values that they have on the CPU."""

import math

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
    with pytest.raises(RuntimeError, match="arange cannot go from"):
        torch.arange(*bounds, dtype=dtype, device="xla")


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_linspace_between_fractions(dtype):
    """No inner point is a whole number, where rounding would decide an integer result."""
    actual = torch.linspace(4.3, -4.6, 50, dtype=dtype, device="xla")
    torch.testing.assert_close(actual.cpu(), torch.linspace(4.3, -4.6, 50, dtype=dtype))


@pytest.mark.parametrize("count", [0, 1, 7, 8])
def test_frequencies(count):
    actual = torch.fft.fftfreq(count, 0.1, device="xla")
    torch.testing.assert_close(actual.cpu(), torch.fft.fftfreq(count, 0.1))
