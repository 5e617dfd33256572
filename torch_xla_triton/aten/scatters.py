"""`scatter` and its relatives, which write, reduce or compact."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.dispatch import Stage, declare, override, shape_checks
from torch_xla_triton.nodes import as_node
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

Tensor = torch.Tensor

# PyTorch takes the older names too.
_NAMES = {"max": "amax", "min": "amin", "add": "sum", "multiply": "prod"}

declare("index_reduce scatter scatter_add scatter_reduce", layout="row_major")
declare("nonzero_static", layout="always_unknown")
declare("scatter_add scatter_reduce.two", widen=True)
declare("scatter_add", autocast="widest")


@override(
    "scatter.src scatter.value scatter_add scatter_reduce.two",
    Stage.REPAIR,
    check=True,
    scalars="self",
)
def _scatter(kernel: Function, tensor: Tensor, *args: Any, **options: Any) -> Tensor:
    """For a vector, PyTorch takes an index and a source with no dimensions. torch_xla does not."""
    if not args[1].numel():  # PyTorch then takes an index with any number of dimensions.
        return tensor.clone()
    if tensor.dim() == 1:
        args = tuple(
            torch.view_copy(each, [1]) if torch.is_tensor(each) and not each.dim() else each
            for each in args
        )
    return kernel(tensor, *args, **options)


def neutral(how: str, dtype: torch.dtype) -> Any:
    """The value that changes no reduction of this kind."""
    if how not in ("amax", "amin"):
        return int(how == "prod")
    if dtype is torch.bool:
        return how == "amin"
    if dtype.is_floating_point:
        return math.inf if how == "amin" else -math.inf
    return torch.iinfo(dtype).max if how == "amin" else torch.iinfo(dtype).min


@as_node
def _reduced(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, has_own: bool) -> Tensor:
    if not has_own:
        x = x.scatter(dim, index, neutral(how, x.dtype))
    if how != "mean":
        return x.scatter_reduce(dim, index, source, how)
    counts = torch.full_like(x, int(has_own), dtype=torch.int32)
    counts = counts.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int32)).clamp(min=1)
    sums = x.scatter_add(dim, index, source)
    return (sums / counts if x.is_floating_point() else sums // counts).to(x.dtype)


@override("scatter_reduce.two", Stage.ACCELERATE)
def _scatter_reduce(
    kernel: Function,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    how: str,
    include_self: bool = True,
) -> Tensor:
    """torch_xla would run a mean, and any reduction without `include_self`, on the CPU."""
    how = _NAMES.get(how, how)
    if include_self and how != "mean":
        return kernel(x, dim, index, source, how)
    return storage.on_wrappers(_reduced, x, dim, index, source, how, include_self)


@override("scatter.value", Stage.ACCELERATE)
def _scatter_number(kernel: Function, x: Tensor, dim: int, index: Tensor, number: Any) -> Tensor:
    """torch_xla fails on an index that is longer than its destination."""
    if index.dim() != x.dim() or index.size(dim) <= x.size(dim):
        return kernel(x, dim, index, number)
    return x.scatter(dim, index, x.new_full(index.shape, number))


@override("scatter.reduce scatter.value_reduce", Stage.IMPLEMENT, with_name=True)
def _scatter_with(
    name: str, x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str
) -> Tensor:
    """torch_xla would multiply on the CPU, and add 16-bit floats in 16 bits."""
    shape_checks.on_meta(name, x, dim, index, source, reduce=reduce)
    if not isinstance(source, Tensor):
        source = torch.full_like(index, source, dtype=x.dtype)
    return x.scatter_reduce(dim, index, source, _NAMES[reduce])


@override("index_reduce", Stage.IMPLEMENT)
@as_node
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool = True
) -> Tensor:
    """torch_xla would run it on the CPU."""
    if how not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError(
            f"index_reduce(): Expected reduce to be one of prod, mean, amax or amin but got {how}."
        )
    whole, source = torch.atleast_1d(x, source)
    shape = list(whole.shape)
    shape[dim] = index.numel()
    if index.dim() > 1 or list(source.shape) != shape:
        raise (IndexError if index.dim() > 1 else RuntimeError)(
            f"index_reduce(): the index must be a vector, and the source of shape {shape}. Got"
            f" {list(index.shape)} and {list(source.shape)}."
        )
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"index_reduce(): Expected dtype int32/int64 for index: {index.dtype}")
    places = index.long().view(-1, *[1] * (whole.dim() - 1 - dim % whole.dim())).expand(shape)
    return whole.scatter_reduce(dim, places, source, how, include_self=include_self).view(x.shape)


def _compacted(values: Tensor, is_chosen: Tensor, count: int, filler: int) -> Tensor:
    """The first `count` chosen elements of a vector. The others go to a spare place."""
    places = torch.where(is_chosen, is_chosen.cumsum(0) - 1, count).clamp(max=count)
    return values.new_full([count + 1], filler).scatter(0, places, values)[:count]


@override("masked_scatter_backward", Stage.IMPLEMENT)
@as_node
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    """PyTorch calls `masked_select`, whose size the CPU has to find."""
    grad, mask = torch.broadcast_tensors(grad, mask.to(grad.device))
    return _compacted(grad.flatten(), mask.flatten(), math.prod(shape), 0).view(shape)


@override("nonzero_static", Stage.IMPLEMENT)
@as_node
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """torch_xla would run it on the CPU."""
    if size < 0:
        raise RuntimeError("nonzero_static: 'size' must be an non-negative integer")
    if not (x.numel() and x.dim()):
        return x.new_full([size, x.dim()], fill_value, dtype=torch.int64)
    places = _compacted(xlac.iota([x.numel()], x, "s64"), x.flatten() != 0, size, -1)
    columns = [places // math.prod(x.shape[dim + 1 :]) % x.shape[dim] for dim in range(x.dim())]
    return torch.stack(columns, 1).masked_fill(places[:, None] < 0, fill_value)
