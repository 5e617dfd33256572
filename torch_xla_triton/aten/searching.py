"""Searches in sorted rows, which torch_xla would run on the CPU."""

from typing import Any

import torch

from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage

Tensor = torch.Tensor

declare("bucketize isin searchsorted", layout="row_major")


@as_node
def _search(rows: Tensor, values: Tensor, sorter: Tensor | None, right: bool) -> Tensor:
    """It probes the places that CUDA does, so it agrees even on NaNs and rows out of order."""
    sought = values.flatten() if rows.dim() == 1 else values
    rows, length = rows if sorter is None else rows.gather(-1, sorter), rows.shape[-1]
    low = torch.zeros_like(sought, dtype=torch.int32 if length < 1 << 30 else torch.int64)
    high = low + length
    for _ in range(length.bit_length() if sought.numel() else 0):
        middle = (low + high) >> 1
        probed = rows.gather(-1, middle.clamp(max=length - 1).long())
        is_before = (probed > sought if right else probed >= sought) | (low == high)
        low, high = torch.where(is_before, low, middle + 1), torch.where(is_before, middle, high)
    return low.view(values.shape)


def _fault(rows: Tensor, values: Tensor, right: bool, side: Any, sorter: Any) -> str | None:
    if side not in (None, "left", "right"):
        return f"side can only be 'left' or 'right' but got {side}"
    if side == "left" and right:
        return "side and right can't be set to opposites, got side of left while right was True"
    if sorter is not None and sorter.shape != rows.shape:
        return (
            "boundary and sorter must have the same size, but got boundary tensor"
            f" {list(rows.shape)} and got sorter tensor {list(sorter.shape)}"
        )
    if sorter is not None and sorter.dtype is not torch.int64:
        return f"sorter must be a tensor of long dtype but got dtype {sorter.dtype}"
    if not rows.dim():
        return "boundaries tensor should have positive dimension, but got 0 dimension"
    if rows.dim() > 1 and (rows.dim() != values.dim() or rows.shape[:-1] != values.shape[:-1]):
        return (
            "boundaries tensor should be 1 dimension or the first N-1 dimensions of boundaries"
            f" tensor and input value tensor must match, but we got boundaries tensor"
            f" {list(rows.shape)} and input value tensor {list(values.shape)}"
        )
    return None


@override("searchsorted.Tensor searchsorted.Scalar", Stage.IMPLEMENT, cause=__doc__)
def _searchsorted(
    rows: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = torch.result_type(rows, values)
    if not isinstance(values, Tensor):
        exact = torch.float64 if isinstance(values, float) else None
        values = torch.tensor(values, dtype=exact, device="cpu").to(dtype)
    if fault := _fault(rows, values, right, side, sorter):
        raise RuntimeError(f"torch.searchsorted(): {fault}")
    # The fallback took tensors on the CPU too.
    device = values.device if rows.is_cpu else rows.device
    rows, values = rows.to(device, dtype), values.to(device, dtype)
    sorter = sorter if sorter is None else sorter.to(device)
    places = _search(rows, values, sorter, right or side == "right")
    return places.to(torch.int32 if out_int32 else torch.int64)


@override("bucketize.Tensor bucketize.Scalar", Stage.IMPLEMENT, cause=__doc__)
def _bucketize(values: Any, boundaries: Tensor, **options: Any) -> Tensor:
    if boundaries.dim() != 1:
        raise RuntimeError(
            f"boundaries tensor must be 1 dimension, but got dim({boundaries.dim()})"
        )
    return _searchsorted(boundaries, values, **options)


@override("isin.Tensor_Tensor", Stage.REPAIR)
def _is_in(kernel: Function, elements: Tensor, table: Tensor, **options: bool) -> Tensor:
    """PyTorch's decomposition searches the sorted table, in which a NaN leads a search astray."""
    if not table.is_floating_point() or not table.numel() or options.get("assume_unique"):
        return kernel(elements, table, **options)
    return kernel(elements, storage.on_wrappers(_with_least_for_nan, table), **options)


@as_node
def _with_least_for_nan(table: Tensor) -> Tensor:
    is_nan = table.isnan()
    return torch.where(is_nan & ~is_nan.all(), table.masked_fill(is_nan, torch.inf).min(), table)
