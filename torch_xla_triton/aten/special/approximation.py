"""What the special functions are built from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_xla_triton.nodes import as_node
from torch_xla_triton.patching import Function

Tensor = torch.Tensor

CAUSE = "torch_xla would run it on the CPU."
# At this degree, each fit here is as exact as float64.
_DEGREE = 40
# `on_half_line` puts as many of its points below this as above.
_MIDDLE = 6.0


def in_float64(function: Function) -> Function:
    """A node that broadcasts its tensors. Its result has their dtype."""

    @functools.wraps(function)
    def wrapper(*args: Any) -> Tensor:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        wide = iter(torch.broadcast_tensors(*(tensor.double() for tensor in tensors)))
        result = function(*(next(wide) if isinstance(arg, Tensor) else arg for arg in args))
        return result.to(tensors[0].dtype)

    return as_node(wrapper)


def polynomial(x: Tensor, coefficients: Sequence[Any]) -> Tensor:
    """The constant term comes first. There are two or more."""
    return functools.reduce(lambda value, each: value * x + each, reversed(coefficients))


def fitted(on_cpu: Callable[[Tensor], Tensor], x: Tensor, low: float, high: float) -> Tensor:
    """A function that is smooth from `low` to `high`, as a sum of Chebyshev's polynomials.

    The coefficients come from PyTorch's own kernel for the CPU, while the node is traced.
    """
    middle, half = (low + high) / 2, (high - low) / 2

    def at(points: Any) -> Any:
        return on_cpu(torch.from_numpy(points * half + middle)).numpy()

    first, *others = np.polynomial.chebyshev.chebinterpolate(at, _DEGREE).tolist()
    # Clenshaw's recurrence.
    doubled = (x - middle) * (2 / half)
    value = before = torch.zeros_like(x)
    for coefficient in reversed(others):
        value, before = doubled * value - before + coefficient, value
    return doubled * value * 0.5 - before + first


def on_half_line(on_cpu: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`fitted` from 0 to infinity, where the function must have a limit."""
    return fitted(lambda t: on_cpu(_MIDDLE / t - _MIDDLE), _MIDDLE / (x + _MIDDLE), 0, 1)
