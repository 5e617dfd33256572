"""The normal distribution's tails, and the modified Bessel functions of the first kind."""

import math

import torch
from torch import special

from torch_xla_triton.aten.special.approximation import (
    CAUSE,
    Tensor,
    fitted,
    in_float64,
    on_half_line,
)
from torch_xla_triton.dispatch import Stage, override

# Below this probability, `erfinv` of 2p - 1 would lose digits. No normal float64 is below e^-709.
_TAIL, _LOWEST_LOG = 0.1, -709


@override("special_erfcx", Stage.IMPLEMENT, cause=CAUSE, promote="float")
@in_float64
def _erfcx(x: Tensor) -> Tensor:
    positive = on_half_line(lambda x: special.erfcx(x) * (1 + x), x.abs()) / (1 + x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - positive, positive)


@override("special_ndtri", Stage.IMPLEMENT, cause=CAUSE, promote="float")
@in_float64
def _ndtri(p: Tensor) -> Tensor:
    def ratio(double_log: Tensor) -> Tensor:
        return special.ndtri((-double_log.exp()).exp()) / (double_log / 2).exp()

    tail = p.minimum(1 - p)
    size = -tail.log()
    lower = fitted(ratio, size.log(), math.log(-math.log(_TAIL)), math.log(-_LOWEST_LOG))
    lower = (lower * size.sqrt()).masked_fill(tail == 0, -math.inf)
    middle = (2 * p - 1).erfinv() * math.sqrt(2)
    return torch.where(tail < _TAIL, torch.where(p < 0.5, lower, -lower), middle)


@override("special_i0e", Stage.IMPLEMENT, cause=CAUSE, promote="float")
@in_float64
def _i0e(x: Tensor) -> Tensor:
    return on_half_line(lambda x: special.i0e(x) * (1 + x).sqrt(), x.abs()) / (1 + x.abs()).sqrt()


@override("special_i1e", Stage.IMPLEMENT, cause=CAUSE, promote="float")
@in_float64
def _i1e(x: Tensor) -> Tensor:
    def outline(x: Tensor) -> Tensor:
        return x / (1 + x.abs()) / (1 + x.abs()).sqrt()

    result = on_half_line(lambda x: special.i1e(x) / outline(x), x.abs()) * outline(x)
    return torch.where(x.isinf(), 1 / x, result).masked_fill(x == 0, 0)


@override("i0 special_modified_bessel_i0", Stage.IMPLEMENT, cause=CAUSE, promote="float")
@in_float64
def _i0(x: Tensor) -> Tensor:
    return _i0e(x) * x.abs().exp()


@override("special_i1 special_modified_bessel_i1", Stage.IMPLEMENT, cause=CAUSE, promote="float")
@in_float64
def _i1(x: Tensor) -> Tensor:
    return _i1e(x) * x.abs().exp()
