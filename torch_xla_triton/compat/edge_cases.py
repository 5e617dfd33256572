"""Shapes and dtypes that some of torch_xla 2.9's operators do not expect.

- `roll` of an empty tensor divides by zero, which ends the process. `repeat` by 0 fails.
- `clamp_min` and `clamp_max` do not broadcast.
- `isneginf` is true of False.
- `inv_ex` gives a status for each element, not for each matrix, and always says that it succeeded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Function = Callable[..., Any]


def _roll(kernel: Function, tensor: torch.Tensor, *args: Any) -> torch.Tensor:
    return kernel(tensor, *args) if tensor.numel() else tensor.clone()


def _repeat(kernel: Function, tensor: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
    if all(counts):
        return kernel(tensor, counts)
    return tensor.new_zeros(torch.empty(tensor.shape, device="meta").repeat(counts).shape)


def _is_minus_infinity(kernel: Function, tensor: torch.Tensor) -> torch.Tensor:
    return kernel(tensor if tensor.is_floating_point() else tensor.float())


def _inverse(kernel: Function, matrices: torch.Tensor, **options: Any) -> Any:
    inverse = kernel(matrices, **options)[0]
    # As on CUDA, a NaN in the input is no error. The status does not say which pivot was zero.
    is_finite, was_finite = (each.isfinite().all((-2, -1)) for each in (inverse, matrices))
    return inverse, (was_finite & ~is_finite).int()


# By the operator's name.
WRAPPERS: dict[str, Function] = {
    "roll": _roll,
    "repeat": _repeat,
    "clamp_min.Tensor": lambda _, tensor, limit: torch.maximum(tensor, limit),
    "clamp_max.Tensor": lambda _, tensor, limit: torch.minimum(tensor, limit),
    "isneginf": _is_minus_infinity,
    "linalg_inv_ex": _inverse,
}
