"""The rule `widen`: computes with 16-bit floats in float32, as CUDA's kernels do.

torch_xla 2.9 builds each reduction and scatter in its input's type. In bfloat16, 256 + 1 is 256, so
the gradient of a common token's embedding stops growing there, and a mean divides by a rounded
count. It also rounds each step and constant of a formula, so `gelu` is off by several places.
"""

from collections.abc import Callable
from typing import Any

import torch

NARROW = (torch.float16, torch.bfloat16)


def widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value


def narrowed(result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return result.to(dtype) if result.dtype is torch.float32 else result


def in_float32(kernel: Callable[..., Any], first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The first argument decides the dtype of the floating-point results."""
    dtype = kwargs.get("dtype") or first.dtype
    if dtype not in NARROW:
        return kernel(first, *args, **kwargs)
    result = kernel(
        first.to(dtype).float(),
        *map(widened, args),
        **{name: widened(value) for name, value in kwargs.items()},
    )
    if isinstance(result, tuple):
        return tuple(narrowed(item, dtype) for item in result)
    return narrowed(result, dtype)
