"""The special functions, and the operators on a float's bits, beside the CPU's."""

import math

import pytest
import torch
from torch import special
from torch_xla.debug import metrics

pytestmark = pytest.mark.usefixtures("clean_graph")

EDGES = [0.0, -0.0, 1, 2, -1, -2, 0.5, -0.5, 10, 1 + 1e-7, 2 - 1e-7, math.inf, -math.inf, math.nan]


def spread(low, high, count=2000):
    """Evenly in their logarithm."""
    return 10 ** torch.empty(count, dtype=torch.float64).uniform_(low, high)


def line():
    sizes = torch.cat([spread(-30, 30), spread(-3, 3)])
    return torch.cat([sizes, -sizes[sizes < 1000], torch.tensor(EDGES, dtype=torch.float64)])


def with_edges(first, second):
    edges = torch.tensor(EDGES, dtype=torch.float64)
    pairs = torch.cartesian_prod(edges, edges).T
    return torch.cat([first, pairs[0]]), torch.cat([second, pairs[1]])


def tails():
    shapes = spread(-6, 5, 4000)  # For larger ones, the CPU stops its series too early.
    near = (shapes + 4 * shapes.sqrt() * torch.randn_like(shapes)).abs()
    return with_edges(shapes, torch.cat([near[:2000], spread(-6, 3)]))


def gamma_samples():
    shapes = spread(-2, 3)
    return shapes, torch._standard_gamma(shapes)


def beta_samples():
    a, b = spread(-1, 3), spread(-1, 3)
    return torch.distributions.Beta(a, b).sample(), a, a + b


def probabilities():
    return [torch.cat([spread(-300, 0), 1 - spread(-9, 0), line()])]


# The function, its arguments, and the relative error of the CPU's own float64 kernel.
FUNCTIONS = {
    "lgamma": (torch.lgamma, lambda: [line()], 1e-11),
    "digamma": (torch.digamma, lambda: [line()], 1e-9),
    "trigamma": (lambda x: x.polygamma(1), lambda: [line()], 1e-8),
    "polygamma": (lambda x: x.polygamma(3), lambda: [line()], 1e-11),
    "zeta": (special.zeta, lambda: with_edges(1 + spread(-3, 1), spread(-3, 5)), 1e-11),
    "igamma": (torch.igamma, tails, 1e-8),
    "igammac": (torch.igammac, tails, 1e-8),
    "erfcx": (special.erfcx, lambda: [line()], 1e-12),
    "ndtri": (
        special.ndtri,
        probabilities,
        1e-12,
    ),
    "i0": (torch.i0, lambda: [line()], 1e-12),
    "i1": (special.i1, lambda: [line()], 1e-12),
    "i0e": (special.i0e, lambda: [line()], 1e-12),
    "i1e": (special.i1e, lambda: [line()], 1e-12),
    "hypot": (torch.hypot, lambda: with_edges(spread(-300, 300), spread(-300, 300)), 1e-15),
    "gamma gradient": (torch._standard_gamma_grad, gamma_samples, 1e-7),
    "beta gradient": (torch._dirichlet_grad, beta_samples, 1e-7),
}


def on_device(function, *args):
    before = metrics.counter_value("TritonCpuTrips")
    result = function(*(arg.to("xla") for arg in args))
    assert metrics.counter_value("TritonCpuTrips") == before
    return result.cpu() if torch.is_tensor(result) else [each.cpu() for each in result]


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float64,
        *(pytest.param(each, marks=pytest.mark.sweep) for each in (torch.float32, torch.bfloat16)),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_to_the_last_digits(name, dtype):
    function, arguments, error = FUNCTIONS[name]
    limits = torch.finfo(dtype)
    # XLA may take a subnormal number for zero.
    args = [x.masked_fill(x.abs().lt(limits.tiny) & (x != 0), 1).to(dtype) for x in arguments()]
    if name in ("polygamma", "zeta"):  # At an infinity, the CPU gives NaN and we give the limit.
        args = [x.masked_fill(x == math.inf, 1) for x in args]
    if name == "trigamma":  # At a pole, the CPU gives what its rounding of pi leaves, not infinity.
        args = [x[(x > 0) | (x - x.round()).abs().gt(1e-3)] for x in args]
    expected = function(*(arg.double() for arg in args)).to(dtype)
    torch.testing.assert_close(
        on_device(function, *args),
        expected,
        rtol=max(error, limits.eps),
        atol=limits.tiny * 1e3,
        equal_nan=True,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_operators_on_bits_are_exact(dtype):
    def results(x, y):
        return x.nextafter(y), x.copysign(y), x.signbit(), *x.frexp(), x.copysign(-2)

    limits = torch.finfo(dtype)
    extremes = torch.tensor([limits.max, limits.tiny, -limits.tiny / 8], dtype=torch.float64)
    x, y = (each.to(dtype) for each in with_edges(extremes.repeat(3), line()[:9] - 1))
    for actual, expected in zip(on_device(results, x, y), results(x, y), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()


def test_divisors_and_multiples():
    def results(x, y):
        return x.gcd(y), (x % 999).lcm(y % 99), x.to(torch.uint8).gcd(y.to(torch.uint8))

    x, y = torch.randint(-(1 << 40), 1 << 40, (2, 50)) * torch.randint(0, 9, (2, 50))
    x[0], y[0] = 4660046610375530309, 7540113804746346429  # The last Fibonacci numbers.
    torch.testing.assert_close(on_device(results, x, y), list(results(x, y)))
