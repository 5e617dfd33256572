"""XLA's `tanh` is a rational function, which is off by several places near -1 and 1.

`gelu(approximate="tanh")` adds 1 to it, so for a negative input only those places are left, and
they show even in bfloat16. Here it has a `tanh` that is about as exact as CUDA's.

In some plugins, `erf` stops short of -1, so that the exact `gelu` of -1e9 would be -89. In
float64, torch_xla's constants have the digits of a float32.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.nodes import as_node
from torch_xla_triton.tensors import storage

_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
# A least-squares fit of (tanh(x) - x) / x**3 in x**2, highest power first, for x up to `_SMALL`.
_SERIES = (-0.005893897284, 0.020794579679, -0.053783282732, 0.133319151910, -0.333332975067)
_SMALL = 0.6
# From this size on, erf rounds to 1 or -1 in float32.
_FAR = 3.92


def _tanh(x: torch.Tensor) -> torch.Tensor:
    square, size = x * x, x.abs()
    series = torch.full_like(x, _SERIES[0])
    for coefficient in _SERIES[1:]:
        series = series * square + coefficient
    large = 1 - 2 / ((size + size).exp() + 1)
    return torch.where(size < _SMALL, x + x * (series * square), torch.where(x < 0, -large, large))


def _gate(x: torch.Tensor) -> torch.Tensor:
    return _tanh(_SCALE * (x + _CUBIC * (x * x * x)))


@as_node
def _tanh_gelu(x: torch.Tensor) -> torch.Tensor:
    return 0.5 * x * (1 + _gate(x))


@as_node
def _tanh_gelu_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    gate, inner_slope = _gate(x), _SCALE * (1 + 3 * _CUBIC * (x * x))
    return grad * (0.5 * (1 + gate) + 0.5 * x * (1 - gate * gate) * inner_slope)


def erf(kernel: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    if x.dtype is not torch.float32:
        return kernel(x)
    return kernel(x).masked_fill(x < -_FAR, -1).masked_fill(x > _FAR, 1)


@as_node
def _erf_gelu(x: torch.Tensor) -> torch.Tensor:
    return x * 0.5 * ((x * math.sqrt(0.5)).erf() + 1)


def _repaired(name: str, **ours: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`ours` are for float32. Narrower floats arrive as that: see accumulation.py."""

    def wrapper(kernel: Any, *tensors: torch.Tensor, approximate: str = "none") -> torch.Tensor:
        if approximate in ours and all(x.dtype is torch.float32 for x in tensors):
            return storage.unwrap(ours[approximate](*tensors))
        if tensors[-1].dtype is torch.float64:
            exact = dispatch.decomposition(name)
            return storage.on_wrappers(exact, *tensors, approximate=approximate)
        return kernel(*tensors, approximate=approximate)

    return wrapper


forward = _repaired("gelu", none=_erf_gelu, tanh=_tanh_gelu)
backward = _repaired("gelu_backward", tanh=_tanh_gelu_backward)
