"""Sorting and counting. order_statistics.py has medians, and searching.py searches."""

from typing import Any

import torch

from torch_xla_triton.aten import special_values
from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.patching import Function
from torch_xla_triton.xla import checks

declare(
    "bincount histc kthvalue topk _unique _unique2 unique_consecutive unique_dim",
    layout="row_major",
)
declare("sort", layout="like_input")


@override("sort sort.stable topk kthvalue", Stage.REPAIR, scalars="self")
def _in_order(kernel: Function, tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
    """XLA compares bits, so some NaNs would come first, and -0.0 before 0.0."""
    if special_values.can_occur_in(tensor):
        tensor = tensor.masked_fill(tensor.isnan(), torch.nan).masked_fill(tensor == 0, 0)
    return kernel(tensor, *args, **options)


@override("histc", Stage.IMPLEMENT)
def _histc(tensor: torch.Tensor, bins: int = 100, min: float = 0, max: float = 0) -> torch.Tensor:
    """torch_xla would run it on the CPU."""
    if bins <= 0 or min > max:
        raise RuntimeError(f"histc needs bins > 0 and min <= max, not {bins}, {min} and {max}")
    values = tensor.flatten()
    if tensor.is_floating_point():
        values = values.to(torch.promote_types(tensor.dtype, torch.float32))
    else:
        values = values.long()
    low, high = values.new_full((), min), values.new_full((), max)
    if min == max and values.numel():
        low, high = values.min(), values.max()
    is_point = (low == high).to(values.dtype)
    low, high = low - is_point, high + is_point
    scaled = (values - low) * bins
    index = scaled / (high - low) if tensor.is_floating_point() else scaled // (high - low)
    index = index.long().clamp(0, bins - 1)
    counted = ((values >= low) & (values <= high)).int()
    with checks.off():
        return counted.new_zeros(bins).index_add(0, index, counted).to(tensor.dtype)
