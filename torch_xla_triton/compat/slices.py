"""torch_xla 2.9 refuses a slice whose bound is below minus the size, as in `cache[-4095:]`.

Its `tensor_methods::slice` checks both bounds as if they were indices. Python clamps them.
"""

from collections.abc import Callable
from typing import Any

import torch


def _clamped(bound: int | None, size: int) -> int | None:
    return 0 if bound is not None and bound < -size else bound


def take(
    kernel: Callable[..., Any],
    tensor: torch.Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> torch.Tensor:
    size = tensor.shape[dim]
    return kernel(tensor, dim, _clamped(start, size), _clamped(end, size), step)


def put(
    kernel: Callable[..., Any],
    tensor: torch.Tensor,
    source: torch.Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> torch.Tensor:
    size = tensor.shape[dim]
    return kernel(tensor, source, dim, _clamped(start, size), _clamped(end, size), step)
