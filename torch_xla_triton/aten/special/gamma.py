"""The logarithm of the gamma function, its derivatives, and the incomplete gamma functions."""

import math

import numpy as np
import torch

from torch_xla_triton.aten import special_values
from torch_xla_triton.aten.special.approximation import CAUSE, Tensor, in_float64, polynomial
from torch_xla_triton.dispatch import Stage, override

# The Bernoulli numbers by their even index.
_BERNOULLI = {
    2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6,
    16: -3617 / 510, 18: 43867 / 798,
}  # fmt: skip
# The asymptotic series are exact from here on. A recurrence leads there from smaller arguments.
_FAR = 10
_NEAR = 0.01
_HALF_LOG_TAU = math.log(math.tau) / 2
# An integral ends where its integrand has fallen by this power of e.
_DECAY = 40
_NODES = 48


def _beyond_stirling(x: Tensor) -> Tensor:
    return polynomial(1 / (x * x), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()]) / x


def _lgamma_near_one(offset: Tensor) -> Tensor:
    orders = torch.arange(2, 10, dtype=torch.float64, device="cpu")
    terms = (torch.special.zeta(orders, 1) / orders).tolist()
    return -offset * polynomial(-offset, [np.euler_gamma, *terms])


def _positive_lgamma(x: Tensor) -> Tensor:
    is_small = x < _FAR
    far, steps = torch.where(is_small, x + _FAR, x), math.prod(x + k for k in range(_FAR))
    stirling = (far - 0.5) * (far.log() - 1) + (_HALF_LOG_TAU - 0.5) + _beyond_stirling(far)
    # Around the zeros at 1 and 2, the difference would have no digits left.
    whole = x.round().clamp(1, 2)
    offset = x - whole
    near = _lgamma_near_one(offset) + torch.where(whole == 2, offset.log1p(), 0)
    result = torch.where(
        offset.abs() < _NEAR, near, stirling - torch.where(is_small, steps, 1).log()
    )
    return result.masked_fill(offset == 0, 0)


@override("lgamma", Stage.IMPLEMENT, cause=CAUSE, promote="float")
@in_float64
def _lgamma(x: Tensor) -> Tensor:
    positive, offset = _positive_lgamma(x.abs()), x - x.round()
    reflected = math.log(math.pi) - (offset * math.pi).sin().abs().log() - x.abs().log() - positive
    return torch.where(x < 0, reflected, positive).masked_fill(_is_pole(x), math.inf)


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.floor())


@override("digamma", Stage.IMPLEMENT, cause=CAUSE, promote="float")
@in_float64
def _digamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    far, steps = positive + _FAR, sum(1 / (positive + k) for k in range(1, _FAR))
    inverse = 1 / (far * far)
    series = inverse * polynomial(inverse, [b / k for k, b in _BERNOULLI.items()])
    result = far.log() - 0.5 / far - series - steps - 1 / positive
    reflected = result - math.pi / ((x - x.round()) * math.pi).tan()
    return torch.where(x < 0, reflected.masked_fill(_is_pole(x), math.nan), result)


def _positive_zeta(s: Tensor, q: Tensor) -> Tensor:
    """The first terms, and then the formula of Euler and Maclaurin."""
    far = q + _FAR
    factor, rest = s / (far * far), 1 / (s - 1) + 0.5 / far
    for k, bernoulli in _BERNOULLI.items():
        rest = rest + factor * (bernoulli / math.factorial(k))
        factor = factor * ((s + (k - 1)) / far) * ((s + k) / far)
    power = far ** (1 - s)
    return sum((q + k) ** -s for k in range(_FAR)) + torch.where(power == 0, 0, power * rest)


@override("special_zeta", Stage.IMPLEMENT, cause=CAUSE, promote="float")
@in_float64
def _zeta(s: Tensor, q: Tensor) -> Tensor:
    starts = torch.stack([torch.where(q < 0, q - q.floor(), q), q.ceil() - q, 1 - q])
    positive, from_nearest, from_beyond = _positive_zeta(s, starts)
    # The terms with a negative base are a difference of two such sums.
    negative = (from_nearest - from_beyond) * (1 - 2 * torch.fmod(s, 2))
    result = torch.where(q < 0, positive + negative.masked_fill(s != s.floor(), math.nan), positive)
    return result.masked_fill(_is_pole(q) | (s == 1), math.inf).masked_fill(s < 1, math.nan)


@override("polygamma", Stage.IMPLEMENT, cause=CAUSE, promote="float")
@in_float64
def _polygamma(order: int, x: Tensor) -> Tensor:
    if order < 0:
        raise RuntimeError("polygamma(n, x) does not support negative n.")
    if order == 0:
        return _digamma(x)
    factor = -math.prod(range(-order, 0), start=1.0)
    return _zeta(torch.full_like(x, order + 1), x) * factor


@override("polygamma_", Stage.REWRITE)
def _polygamma_in_place(x: Tensor, order: int) -> Tensor:
    """Functionalization refuses it, since `polygamma` takes its arguments in the other order."""
    special_values.require_floats("polygamma_", x)
    return x.copy_(x.clone().polygamma(order))


def _beyond_tangent(t: Tensor) -> Tensor:
    """exp(t) - 1 - t"""
    series = t * t * polynomial(t, [1 / math.factorial(k) for k in range(2, 9)])
    return torch.where(t.abs() < _NEAR, series, t.expm1() - t)


def _tails_by_series(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper one, for x up to 1."""
    log_first = a * x.log() - torch.where(a < _NEAR, _lgamma_near_one(a), _positive_lgamma(a + 1))
    terms = [a / (a + k) * (1 / math.factorial(k)) for k in range(1, 20)]
    first, others = log_first.exp(), -x * polynomial(-x, terms)
    return first * (1 + others), -log_first.expm1() - first * others


def _tail_by_quadrature(a: Tensor, x: Tensor) -> Tensor:
    """The tail that does not hold `a`, for x over 1. Its variable is x * exp(t).

    The usual series and continued fraction take more steps as `a` grows. This does not.
    """

    def exponent(t: Tensor, a: Tensor, x: Tensor) -> Tensor:
        return (a - x) * t - x * _beyond_tangent(t)

    # Where the exponent is -_DECAY: first for its parabola, then by Newton's method.
    gap = (x - a).abs()
    end = 2 * _DECAY / (gap + torch.hypot(gap, x.sqrt() * math.sqrt(2 * _DECAY)))
    end = torch.where(x > a, end.minimum(((_DECAY + a * end) / x).log1p()), -end)
    for _ in range(3):
        end = end - (exponent(end, a, x) + _DECAY) / (a - x - x * end.expm1())
    points, weights = (
        torch.from_numpy(each).to(x.device) for each in np.polynomial.legendre.leggauss(_NODES)
    )
    values = exponent(end[..., None] * ((points + 1) / 2), a[..., None], x[..., None]).exp()
    log_ratio = torch.where(x < a / 2, (x / a).log(), ((x - a) / a).log1p())
    log_scale = torch.where(
        a < _FAR,
        a * x.log() - x - _positive_lgamma(a),
        a.log() / 2 - _HALF_LOG_TAU - _beyond_stirling(a) - a * _beyond_tangent(log_ratio),
    )
    scale = log_scale.exp()
    return torch.where(scale == 0, 0, scale * (values * weights).sum(-1) * end.abs() / 2)


@in_float64
def _tail(a: Tensor, x: Tensor, is_upper: bool) -> Tensor:
    far = _tail_by_quadrature(a, x)
    far = torch.where((x > a) == is_upper, far, 1 - far)
    result = torch.where(x <= 1, _tails_by_series(a, x)[is_upper], far).clamp(0, 1)
    has_none, has_all = (x == 0) | a.isinf(), (a == 0) | x.isinf()
    result = result.masked_fill(has_none, int(is_upper)).masked_fill(has_all, int(not is_upper))
    is_undefined = (has_none & has_all) | (a < 0) | (x < 0) | ((a == 0) & x.isnan())
    return result.masked_fill(is_undefined, math.nan)


@override("igamma igammac", Stage.IMPLEMENT, cause=CAUSE, with_name=True, promote="common")
def _incomplete_gamma(name: str, a: Tensor, x: Tensor) -> Tensor:
    special_values.require_floats(name, a)
    return _tail(a, x, name == "igammac")
