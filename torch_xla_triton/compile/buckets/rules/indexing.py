"""Operators that read or write elements by their indices.

XLA clamps the indices of a read, so whatever an index's padding holds can only reach padding. It
skips a write that is out of range, so that is where an index's padding is sent.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.aten.assertions import SHORT_SOURCE
from torch_xla_triton.compile.buckets.padded import (
    Dim,
    Padded,
    broadcast_dims,
    capacity_of,
    has_padding,
    resized,
    size_of,
)
from torch_xla_triton.compile.buckets.rules.pointwise import elementwise
from torch_xla_triton.compile.buckets.rules.shapes import reshaped
from torch_xla_triton.compile.buckets.sizes import NoRule, capacity, number
from torch_xla_triton.compile.buckets.steps import rule
from torch_xla_triton.xla import checks

_aten = torch.ops.aten
Indices = Sequence[Padded | None]


def _to_read(index: Padded, x: Padded, axis: int) -> torch.Tensor:
    """For a plain axis of `x`, and an index that may count from the end."""
    if not has_padding(x.dims[axis]):
        return index.tensor
    places = index.tensor
    return torch.where(places < 0, places + number(x.shape[axis], index.dtype), places)


def _to_write(index: Padded, x: Padded, axis: int, may_be_negative: bool = False) -> torch.Tensor:
    """For a plain axis of `x`."""
    places, outside = index.tensor.long(), x.tensor.shape[axis]
    if may_be_negative and has_padding(x.dims[axis]):
        places = torch.where(places < 0, places + number(x.shape[axis]), places)
    return index.like(places).filled(outside).tensor


@rule("embedding")
def _embedding(op: Any, weight: Padded, index: Padded, *args: Any) -> Padded:
    weight = weight.plain([0])
    return Padded(op(weight.tensor, index.tensor), [*index.dims, weight.dims[1]])


@rule("embedding_dense_backward")
def _embedding_backward(
    op: Any, grad: Padded, index: Padded, count: Any, ignored: int, by_frequency: bool
) -> Padded:
    if by_frequency:
        raise NoRule("scale_grad_by_freq")
    index = index.broadcast_to(grad.dims[:-1]).filled(0)
    rows = grad.filled(0, range(index.rank)).tensor
    dims = [(count,), grad.dims[-1]]
    return Padded(op(rows, index.tensor, capacity_of(dims[0]), ignored, False), dims)


@rule("index_select")
def _index_select(op: Any, x: Padded, dim: int, index: Padded) -> Padded:
    x = x.plain([dim])
    dims = x.dims_with(dim, index.dims[0] if index.rank else (1,))
    return Padded(op(x.tensor, dim, index.tensor), dims)


def _paired(x: Padded, index: Padded, axes: Sequence[int]) -> tuple[Padded, Padded]:
    """So that equal positions along `axes` mean the same in both. `index` may be shorter."""
    axes = [axis for axis in axes if x.dims[axis] != index.dims[axis]]
    return x.plain(axes), index.plain(axes)


def _others(x: Padded, axis: int) -> list[int]:
    return [other for other in range(x.rank) if other != axis % x.rank]


def _at_least(x: Padded, index: Padded, axes: Sequence[int]) -> torch.Tensor:
    """A capacity may be the greater where the true size is not."""
    shape = list(x.tensor.shape)
    for axis in axes:
        shape[axis] = max(shape[axis], index.tensor.shape[axis])
    return resized(x.tensor, shape)


@rule("gather")
def _gather(op: Any, x: Padded, dim: int, index: Padded, **options: Any) -> Padded:
    x, index = _paired(x.plain([dim]), index, _others(x, dim))
    return index.like(op(_at_least(x, index, _others(x, dim)), dim, index.tensor))


@rule("take")
def _take(op: Any, x: Padded, index: Padded) -> Padded:
    x = x.flat().plain()
    return index.like(op(x.tensor, _to_read(index, x, 0)))


@rule(
    "scatter.reduce scatter.src scatter.value scatter.value_reduce scatter_add scatter_reduce.two"
)
def _scatter(
    op: Any, x: Padded, dim: int, index: Padded, source: Any, *args: Any, **options: Any
) -> Padded:
    x, index = _paired(x.plain([dim]), index, _others(x, dim))
    if isinstance(source, Padded):
        for axis in range(index.rank):
            if source.shape[axis] == index.shape[axis]:
                source = source.arranged(axis, index.dims[axis])
            elif len(index.dims[axis]) == 1:
                source = source.plain([axis])
            else:
                raise NoRule("a source that is larger than its index")
        source = resized(source.tensor, index.tensor.shape)
    whole = _at_least(x, index, _others(x, dim))
    result = op(whole, dim, _to_write(index, x, dim), source, *args, **options)
    return x.like(resized(result, x.tensor.shape))


@rule("index_add index_copy index_fill.int_Scalar index_fill.int_Tensor")
def _write_rows(op: Any, x: Padded, dim: int, index: Padded, source: Any, **options: Any) -> Padded:
    x = x.plain([dim])
    if isinstance(source, Padded):
        dims = x.dims_with(dim, index.dims[0] if index.rank else (1,))
        source = source.broadcast_to(dims).tensor
    places = _to_write(index, x, dim, may_be_negative="fill" in op.name())
    return x.like(op(x.tensor, dim, places, source, **options))


def _picked(x: Padded, indices: Indices) -> tuple[Padded, dict[int, Padded], list[Dim]]:
    """`x` with plain axes for its indices, the indices by axis, and the dims of `x[indices]`."""
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not all(
        isinstance(i, Padded) and i.dtype in (torch.int32, torch.int64) for i in used.values()
    ):
        raise NoRule("a mask, or indices on the CPU")
    shared = broadcast_dims(list(used.values()))
    dims = [dim for axis, dim in enumerate(x.dims) if axis not in used]
    # Indices that are not next to each other put their dimensions first.
    first = min(used) if max(used) - min(used) + 1 == len(used) else 0
    dims[first:first] = shared
    return x.plain(used), {axis: i.broadcast_to(shared) for axis, i in used.items()}, dims


@rule("_unsafe_index.Tensor index.Tensor")
def _index(op: Any, x: Padded, indices: Indices) -> Padded:
    x, used, dims = _picked(x, indices)
    places = {axis: _to_read(index, x, axis) for axis, index in used.items()}
    return Padded(op(x.tensor, [places.get(axis) for axis in range(len(indices))]), dims)


@rule("_unsafe_index_put index_put")
def _index_put(
    op: Any, x: Padded, indices: Indices, values: Any, accumulate: bool = False
) -> Padded:
    if not isinstance(values, Padded):
        values = Padded.of(values.to(x.tensor.device))
    *whole, mask = indices
    if mask is not None and mask.dtype == torch.bool and not any(whole) and not values.rank:
        for _ in range(x.rank - len(whole) - mask.rank):
            mask = Padded(mask.tensor[..., None], [*mask.dims, (1,)])
        new = elementwise(torch.add, x, values) if accumulate else values
        return elementwise(torch.where, mask, new.like(new.tensor.to(x.dtype)), x)

    x, used, dims = _picked(x, indices)
    if values.rank > len(dims):
        values = reshaped(values, values.shape[values.rank - len(dims) :])
    places = {axis: _to_write(index, x, axis, may_be_negative=True) for axis, index in used.items()}
    all_places = [places.get(axis) for axis in range(len(indices))]
    return x.like(op(x.tensor, all_places, values.broadcast_to(dims).tensor, accumulate))


@rule("masked_scatter", checked=True)
def _masked_scatter(op: Any, x: Padded, mask: Padded, source: Padded) -> Padded:
    """Real elements are in their true order, whatever lies between them."""
    dims = broadcast_dims([x, mask])
    mask = Padded(mask.broadcast_to(dims).tensor.expand(list(map(capacity_of, dims))), dims)
    whole = x.broadcast_to(dims).tensor
    chosen, text = mask.filled(False).tensor, f"masked_scatter: {SHORT_SOURCE}"
    chosen = checks.require(checks.Range(chosen.sum(), 0, number(source.count()), text, on=chosen))
    return mask.like(op(whole, chosen, source.flat().plain().tensor))


@rule("masked_scatter_backward")
def _masked_scatter_backward(op: Any, grad: Padded, mask: Padded, sizes: Sequence[Any]) -> Padded:
    is_chosen = mask.broadcast_to(grad.dims).tensor.expand(grad.tensor.shape)
    count = size_of((1, *sizes))
    flat = op(grad.tensor, grad.like(is_chosen).filled(False).tensor, [capacity(count)])
    return reshaped(Padded(flat, [(count,)]), sizes)


@rule("put")
def _put(op: Any, x: Padded, index: Padded, source: Padded, accumulate: bool = False) -> Padded:
    flat = _index_put(_aten.index_put.default, x.flat(), [index.flat()], source.flat(), accumulate)
    return flat.unflattened(x.dims)
