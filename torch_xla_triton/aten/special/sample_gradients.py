"""How a gamma or a beta sample moves with its parameter, which `rsample` needs.

These have no closed form. So that gradients are CUDA's, this takes the regions, expansions and
fitted coefficients that PyTorch has in ATen/native/Distributions.h.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.aten.special.approximation import CAUSE, Tensor, in_float64, polynomial
from torch_xla_triton.dispatch import Stage, override

# Each is a numerator and a denominator. Each level of nesting is one variable's powers.
_GAMMA_FIT = (
    ((0.16009398, -0.094634809, 0.025146376, -0.0030648343),
     (0.53487893, 0.1298071, 0.065735949, -0.0015649758),
     (0.040121004, -0.0065914022, -0.0026286047, -0.0013441777)),
    ((1, 0.32668115, 0.10406089, 0.0014179084),
     (0.16639465, 0.020070113, -0.0035938915, -0.00058392623),
     (0.017050642, -0.0021309326, 0.00085092367, -1.5247877e-07)),
)  # fmt: skip
_BETA_FIT = (
    (((1.003668233, -0.01061107488, -0.0657888334, 0.01201642863),
      (0.6336835991, -0.3557432599, 0.05486251648, -0.001465281033),
      (-0.03276231906, 0.004474107445, 0.002429354597, -0.0001557569013)),
     ((0.221950385, -0.3187676331, 0.01799915743, 0.01074823814),
      (-0.2951249643, 0.06219954479, 0.01535556598, 0.001550077057),
      (0.02155310298, 0.004170831599, 0.001292462449, 6.976601077e-05)),
     ((-0.05980841433, 0.008441916499, 0.01085618172, 0.002319392565),
      (0.02911413504, 0.01400243777, -0.002721828457, 0.000751041181),
      (0.005900514878, -0.001936558688, -9.495446725e-06, 5.385558597e-05))),
    (((1, -0.02924021934, -0.04438342661, 0.007285809825),
      (0.6357567472, -0.3473456711, 0.05454656494, -0.002407477521),
      (-0.03301322327, 0.004845219414, 0.00231480583, -0.0002307248149)),
     ((0.5925320577, -0.1757678135, 0.01505928619, 0.000564515273),
      (0.1014815858, -0.06589186703, 0.01272886114, -0.0007316646956),
      (-0.007258481865, 0.001096195486, 0.0003934994223, -4.12701925e-05)),
     ((0.06469649321, -0.0236701437, 0.002902096474, -5.896963079e-05),
      (0.001925008108, -0.002869809258, 0.0008000589141, -6.063713228e-05),
      (-0.0003477407336, 6.959756487e-05, 1.097287507e-05, -1.650964693e-06))),
)  # fmt: skip


def _rational(fit: Sequence[Any], *variables: Tensor) -> Tensor:
    def nested(table: Sequence[Any], first: Tensor, *others: Tensor) -> Tensor:
        return polynomial(first, [nested(row, *others) for row in table] if others else table)

    return nested(fit[0], *variables) / nested(fit[1], *variables)


def _without_nan(x: Tensor) -> Tensor:
    return x.masked_fill(x.isnan(), 0)


def _stirling(x: Tensor) -> Tensor:
    return polynomial(1 / x, [1, 1 / 12, 1 / 288])


@override("_standard_gamma_grad", Stage.IMPLEMENT, cause=CAUSE, layout="row_major")
@in_float64
def _gamma_gradient(a: Tensor, x: Tensor) -> Tensor:
    shift, term, series = a.digamma() - x.log(), torch.ones_like(x), torch.zeros_like(x)
    for k in range(6):
        series, term = series + term / (a + k) * (shift + 1 / (a + k)), term * -x / (k + 1)
    near_zero = _without_nan(x * x.exp() * series)

    log_ratio, gap = (x / a).log(), x - a
    at_mean = (1440 * a * a + 6 * x * (53 - 120 * x) - 65 * x * x / a + a * (107 + 3600 * x)) * (
        polynomial(a, [1, 24, 288]) / (1244160 * a**4)
    )
    root = (8 * a).sqrt()
    saddle = log_ratio * (gap.sign() * (gap - a * log_ratio) ** -1.5 - root / gap)
    saddle = (saddle - (2 / a).sqrt() * (a + x) / (gap * gap)) * _stirling(a) * -x / root
    large = torch.where(gap.abs() <= 0.1 * a, at_mean, saddle)
    others = _rational(_GAMMA_FIT, log_ratio, a.log()).exp()
    return torch.where(x < 0.8, near_zero, torch.where(a > 8, large, others))


def _beta_near_zero(x: Tensor, a: Tensor, b: Tensor, shift: Tensor) -> Tensor:
    shift, term, series = -shift - x.log(), torch.ones_like(x), torch.zeros_like(x)
    for k in range(11):
        series = series + term / (a + k) * (shift + 1 / (a + k))
        term = term * (k + 1 - b) * x / (k + 1)
    return _without_nan(x * (1 - x) ** -b * series)


def _beta_near_one(x: Tensor, a: Tensor, b: Tensor, shift: Tensor) -> Tensor:
    term, slope, series = torch.ones_like(x), torch.zeros_like(x), torch.zeros_like(x)
    for k in range(9):
        series, step = series + (slope + shift * term) / (b + k), (x - 1) / (k + 1)
        term, slope = term * (a - (k + 1)) * step, (slope * (a - (k + 1)) + term) * step
    return _without_nan(x ** (1 - a) * series)


def _beta_of_large(x: Tensor, a: Tensor, b: Tensor, total: Tensor) -> Tensor:
    rest, mean = 1 - x, a / total
    in_a = [
        47 * x * b**4,
        (43 + 20 * (16 + 27 * b) * x) * b**3,
        3 * (59 + 180 * b - 90 * x) * b * b,
        (453 + 1620 * b * rest - 455 * x) * b,
        8 * rest * (135 * b - 11),
    ]
    at_mean = polynomial(a, in_a) * (1 + 12 * a) * (1 + 12 * b) / (1 + 12 * total)
    at_mean = at_mean / (12960 * rest * a**3 * (b * total) ** 2)

    root, gap, log_ratio = (2 * a * b / total).sqrt(), b * x - a * rest, (mean / x).log()
    first = -((2 * a + b) * a * rest + x * b * b) / ((2 * a / b).sqrt() * total**1.5 * gap * gap)
    divergence = b * (b / (total * rest)).log() + a * log_ratio
    second = log_ratio / 2 * (2 * root / gap - gap.sign() * divergence**-1.5)
    saddle = (first + second) * _stirling(a) * _stirling(b) / _stirling(total) * -x / root
    spread = (a * b / (total + 1)).sqrt() / total
    return torch.where((x - mean).abs() <= 0.1 * spread, at_mean, saddle)


@override("_dirichlet_grad", Stage.IMPLEMENT, cause=CAUSE, layout="row_major")
@in_float64
def _dirichlet_gradient(x: Tensor, a: Tensor, total: Tensor) -> Tensor:
    b, shift, inwards = total - a, total.digamma() - a.digamma(), total * x * (1 - x)
    log_ratio = a.log() - x.log()
    result = _rational(_BETA_FIT, x.log(), log_ratio, total.log() - log_ratio) * x * shift / b
    result = torch.where((a > 6) & (b > 6), _beta_of_large(x, a, b, total), result)
    result = torch.where((x >= 0.5) & (inwards < 0.75), _beta_near_one(x, a, b, shift), result)
    return torch.where((x <= 0.5) & (inwards < 2.5), _beta_near_zero(x, a, b, shift), result)
