"""torch_xla 2.9 refuses to copy or write a slice whose bound is below minus the size.

Its `tensor_methods::slice` checks both bounds as if they were indices. Python clamps them.
Nor does it cast a source of another dtype, which XLA then refuses at the sync.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.tensors import storage


def _clamped(tensor: torch.Tensor, dim: int, *bounds: int | None) -> list[int | None]:
    if not storage.is_lazy(tensor):
        return list(bounds)
    return [0 if bound is not None and bound < -tensor.shape[dim] else bound for bound in bounds]


def take(
    kernel: Callable[..., Any],
    tensor: torch.Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> torch.Tensor:
    return kernel(tensor, dim, *_clamped(tensor, dim, start, end), step)


def put(
    kernel: Callable[..., Any],
    tensor: torch.Tensor,
    source: torch.Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
    **out: torch.Tensor,
) -> torch.Tensor:
    if source.dtype is not tensor.dtype and storage.is_lazy(tensor):
        source = source.to(tensor.dtype)
    return kernel(tensor, source, dim, *_clamped(tensor, dim, start, end), step, **out)
