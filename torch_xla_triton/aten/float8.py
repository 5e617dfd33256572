"""torch_xla 2.9 fails on a Python number, other than 0 and 1, that has to become a float8.

It caches such numbers by a hash, and PyTorch's `TensorHash` knows no float8 type. So these
operators work in float32, which holds every float8 value, and round their result.
"""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def _is_float8(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point and dtype.itemsize == 1


def create(kernel: Function, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if not _is_float8(dtype):
        return kernel(*args, dtype=dtype, **options)
    return kernel(*args, dtype=torch.float32, **options).to(dtype)


def fill(kernel: Function, tensor: torch.Tensor, value: Any) -> torch.Tensor:
    if not _is_float8(tensor.dtype):
        return kernel(tensor, value)
    return tensor.copy_(kernel(tensor.float(), value))


def pad(kernel: Function, tensor: torch.Tensor, *args: Any) -> torch.Tensor:
    if not _is_float8(tensor.dtype):
        return kernel(tensor, *args)
    return kernel(tensor.float(), *args).to(tensor.dtype)
