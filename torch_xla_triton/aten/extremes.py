"""torch_xla 2.9's maxima and minima miss special cases, and give wrong results.

- They start from a finite number, so the maximum of a row of minus infinity is finite.
- To `amax` and `amin`, no dimensions means all of them. torch_xla reduces none.
- The position of an extreme is not that of a NaN.
- Of equal values, `cummax` gives the first one's position, not the last one's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._prims_common import reduction_dims

from torch_xla_triton.aten import special_values
from torch_xla_triton.xla import instructions

Function = Callable[..., Any]
Pair = tuple[torch.Tensor, torch.Tensor]


def _values(
    largest: bool,
    kernel: Function,
    tensor: torch.Tensor,
    dim: list[int] | None = None,
    keepdim: bool = False,
) -> torch.Tensor:
    dims = reduction_dims(tensor.shape, dim or None)
    if not special_values.can_occur_in(tensor):
        return kernel(tensor, dims, keepdim)
    result = instructions.extreme(tensor, tuple(sorted(dims)), largest)
    kept = [1 if each in dims else size for each, size in enumerate(tensor.shape)]
    return torch.view_copy(result, kept) if keepdim else result


def _of_all(reduce: Function, kernel: Function, tensor: torch.Tensor) -> torch.Tensor:
    return (reduce if special_values.can_occur_in(tensor) else kernel)(tensor)


def _positions(
    largest: bool,
    kernel: Function,
    tensor: torch.Tensor,
    dim: int | None = None,
    keepdim: bool = False,
) -> torch.Tensor:
    if special_values.can_occur_in(tensor):
        # A NaN beats even an infinity, so in a row that has one, only the NaNs count.
        is_nan = tensor.isnan()
        has_nan = is_nan.any() if dim is None else is_nan.any(dim, keepdim=True)
        tensor = tensor.masked_fill(has_nan, 0).masked_fill(is_nan, 1 if largest else -1)
    return kernel(tensor, dim, keepdim)


def _values_and_positions(
    largest: bool, kernel: Function, tensor: torch.Tensor, dim: int, keepdim: bool = False
) -> Pair:
    if not special_values.can_occur_in(tensor):
        return kernel(tensor, dim, keepdim)
    if largest:
        return tensor.amax(dim, keepdim), tensor.argmax(dim, keepdim)
    return tensor.amin(dim, keepdim), tensor.argmin(dim, keepdim)


def _running_maximum(kernel: Function, tensor: torch.Tensor, dim: int) -> Pair:
    values = kernel(tensor, dim)[0]
    if special_values.can_occur_in(tensor):
        values = values.masked_fill((tensor != -torch.inf).cumsum(dim) == 0, -torch.inf)
        values = values.masked_fill(tensor.isnan().cumsum(dim) > 0, torch.nan)
    positions = torch.ones_like(tensor, dtype=torch.int64).cumsum(dim) - 1
    return values, kernel(positions * ((tensor == values) | tensor.isnan()), dim)[0]


# By the operator's name.
WRAPPERS: dict[str, Function] = {
    "amax": partial(_values, True),
    "amin": partial(_values, False),
    "max": partial(_of_all, torch.amax),
    "min": partial(_of_all, torch.amin),
    "argmax": partial(_positions, True),
    "argmin": partial(_positions, False),
    "max.dim": partial(_values_and_positions, True),
    "min.dim": partial(_values_and_positions, False),
    "cummax": _running_maximum,
}
