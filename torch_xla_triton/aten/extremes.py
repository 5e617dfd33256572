"""Maxima, minima and their positions."""

import torch
from torch._prims_common import reduction_dims

from torch_xla_triton.aten import special_values
from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.patching import Function
from torch_xla_triton.xla import instructions

Pair = tuple[torch.Tensor, torch.Tensor]

declare("amax amin aminmax _aminmax argmax argmin cummax max min", layout="row_major")
declare("max.other min.other", layout="pointwise")


@override("amax amin", Stage.REPAIR, with_name=True, scalars="self", known="arithmetic")
def _values(
    name: str,
    kernel: Function,
    tensor: torch.Tensor,
    dim: list[int] | None = None,
    keepdim: bool = False,
) -> torch.Tensor:
    """torch_xla starts from a finite number, so the maximum of a row of minus infinity is finite.
    It also takes an empty list of dimensions for none, where PyTorch means all.
    """
    dims = reduction_dims(tensor.shape, dim or None)
    if not special_values.can_occur_in(tensor):
        return kernel(tensor, dims, keepdim)
    result = instructions.extreme(tensor, tuple(sorted(dims)), name == "amax")
    kept = [1 if each in dims else size for each, size in enumerate(tensor.shape)]
    return torch.view_copy(result, kept) if keepdim else result


@override("max min", Stage.REPAIR, with_name=True, known="arithmetic")
def _of_all(name: str, kernel: Function, tensor: torch.Tensor) -> torch.Tensor:
    """torch_xla starts from a finite number, so it misses infinities."""
    if not special_values.can_occur_in(tensor):
        return kernel(tensor)
    return tensor.amax() if name == "max" else tensor.amin()


@override("argmax argmin", Stage.REPAIR, with_name=True, scalars="self")
def _positions(
    name: str, kernel: Function, tensor: torch.Tensor, dim: int | None = None, keepdim: bool = False
) -> torch.Tensor:
    """torch_xla never gives the position of a NaN, which PyTorch takes for the extreme."""
    if special_values.can_occur_in(tensor):
        # A NaN beats even an infinity, so in a row that has one, only the NaNs count.
        is_nan = tensor.isnan()
        has_nan = is_nan.any() if dim is None else is_nan.any(dim, keepdim=True)
        tensor = tensor.masked_fill(has_nan, 0).masked_fill(is_nan, 1 if name == "argmax" else -1)
    return kernel(tensor, dim, keepdim)


@override("max.dim min.dim", Stage.REPAIR, with_name=True, scalars="self")
def _values_and_positions(
    name: str, kernel: Function, tensor: torch.Tensor, dim: int, keepdim: bool = False
) -> Pair:
    """torch_xla misses infinities and NaNs here too."""
    if not special_values.can_occur_in(tensor):
        return kernel(tensor, dim, keepdim)
    if name == "max.dim":
        return tensor.amax(dim, keepdim), tensor.argmax(dim, keepdim)
    return tensor.amin(dim, keepdim), tensor.argmin(dim, keepdim)


@override("cummax", Stage.REPAIR, scalars="self")
def _running_maximum(kernel: Function, tensor: torch.Tensor, dim: int) -> Pair:
    """torch_xla misses infinities and NaNs, and of equal values gives the first, not the last."""
    values = kernel(tensor, dim)[0]
    if special_values.can_occur_in(tensor):
        values = values.masked_fill((tensor != -torch.inf).cumsum(dim) == 0, -torch.inf)
        values = values.masked_fill(tensor.isnan().cumsum(dim) > 0, torch.nan)
    positions = torch.ones_like(tensor, dtype=torch.int64).cumsum(dim) - 1
    return values, kernel(positions * ((tensor == values) | tensor.isnan()), dim)[0]
