"""Operators that take parts of a dimension, or put them together."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.compile.buckets.padded import (
    Padded,
    along,
    capacity_of,
    common_dim,
    has_padding,
    resized,
    size_of,
    true_positions,
)
from torch_xla_triton.compile.buckets.rules.shapes import permuted, unsqueezed
from torch_xla_triton.compile.buckets.sizes import (
    Extent,
    Size,
    capacity,
    computed,
    iota,
    number,
    scope,
)
from torch_xla_triton.compile.buckets.steps import result_shape, rule, varies

_aten = torch.ops.aten


def _first_position(start: int, size: int) -> int:
    return min(max(start + size if start < 0 else start, 0), size)


def _start(start: Extent | None, size: Extent) -> int | torch.Tensor:
    """Where a slice starts. It is a Python number if it is the same in every call."""
    start = 0 if start is None else start
    if not varies([start, size]):
        return _first_position(start, size)  # type: ignore[arg-type]
    if isinstance(start, int) and start >= 0:
        return start
    return computed(_first_position, start, size)


def sliced(x: Padded, axis: int, start: Extent | None, length: Extent, step: Extent = 1) -> Padded:
    first, dim = _start(start, x.shape[axis]), x.dims[axis]
    if length == x.shape[axis] and step == 1:
        return x
    if isinstance(first, int) and isinstance(step, int) and len(dim) == 1:
        dims = x.dims_with(axis, (length,))
        part = _aten.slice(x.tensor, axis, first, first + capacity(length) * step, step)
        is_zeroed = x.is_zeroed and not varies([length, *dim])
        return Padded(resized(part, list(map(capacity_of, dims))), dims, is_zeroed)
    return x.taken(axis, iota(capacity(length)) * number(step) + first, (length,))


@rule("slice.Tensor slice_copy.Tensor")
def _slice(
    op: Any, x: Padded, dim: int = 0, start: Any = None, end: Any = None, step: Extent = 1
) -> Padded:
    return sliced(x, dim, start, result_shape()[dim], step)


@rule("narrow_copy")
def _narrow(op: Any, x: Padded, dim: int, start: Extent, length: Extent) -> Padded:
    return sliced(x, dim, start, length)


def _selected(x: Padded, axis: int, index: Extent) -> Padded:
    row = sliced(x, axis, index, 1)
    dims = [dim for each, dim in enumerate(row.dims) if each != axis % x.rank]
    return Padded(row.tensor.squeeze(axis), dims, row.is_zeroed)


@rule("select.int select_copy.int")
def _select(op: Any, x: Padded, dim: int, index: Extent) -> Padded:
    return _selected(x, dim, index)


@rule("unbind.int unbind_copy.int")
def _unbind(op: Any, x: Padded, dim: int = 0) -> list[Padded]:
    return [_selected(x, dim, index) for index in range(len(scope().example))]


@rule(
    """split.Tensor split_copy.Tensor split_with_sizes split_with_sizes_copy unsafe_split.Tensor
    unsafe_split_with_sizes"""
)
def _split(op: Any, x: Padded, sizes: Any, dim: int = 0) -> list[Padded]:
    lengths = [result_shape(position)[dim] for position in range(len(scope().example))]
    starts = itertools.accumulate(lengths, initial=0)
    return [sliced(x, dim, start, length) for start, length in zip(starts, lengths, strict=False)]


def _placed(part: Padded, axis: int, first: Any, step: Extent, into: Padded) -> Padded:
    """`into`, with `part` at the true positions `first`, `first + step`, ... of an axis."""
    axis, dim, length = axis % into.rank, into.dims[axis], part.shape[axis]
    for other in range(into.rank):
        part = part if other == axis else part.arranged(other, into.dims[other])
    if not capacity(length):
        return into
    offsets = true_positions(dim) - first
    is_inside = (offsets >= 0) & (offsets < number(length * step))
    if step != 1:
        indices = torch.div(offsets, number(step), rounding_mode="trunc")
        is_inside, offsets = is_inside & (indices * number(step) == offsets), indices
    if (
        isinstance(first, int)
        and first >= 0
        and step == 1
        and len(dim) == len(part.dims[axis]) == 1
    ):
        widths = [0, 0] * (into.rank - axis - 1) + [first, 0]
        moved = resized(torch.constant_pad_nd(part.tensor, widths), into.tensor.shape)
    else:
        moved = part.taken(axis, offsets, dim).tensor
    is_inside = along(is_inside, axis, into.rank)
    return into.like(torch.where(is_inside, moved.to(into.dtype), into.tensor))


def _full(x: Padded, axis: int, size: Extent, value: Any = 0) -> Padded:
    dims = x.dims_with(axis, (size,))
    return Padded(x.tensor.new_full(list(map(capacity_of, dims)), value), dims)


@rule("slice_scatter")
def _slice_scatter(
    op: Any,
    x: Padded,
    part: Padded,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Extent = 1,
) -> Padded:
    if varies([x.shape[dim], part.shape[dim], start, end, step]):
        return _placed(part, dim, _start(start, x.shape[dim]), step, x)
    part = part.broadcast_to(x.dims_with(dim, part.dims[dim]))
    return x.like(op(x.tensor, part.tensor, dim, start, end, step))


@rule("slice_backward")
def _slice_backward(
    op: Any, grad: Padded, sizes: Sequence[Extent], dim: int, start: Any, end: Any, step: Extent
) -> Padded:
    if grad.shape[dim] == sizes[dim] and step == 1:
        return grad
    if varies([sizes[dim], grad.shape[dim], start, end, step]):
        return _placed(grad, dim, _start(start, sizes[dim]), step, _full(grad, dim, sizes[dim]))
    dims = grad.dims_with(dim, (sizes[dim],))
    tensor = op(grad.tensor, list(map(capacity_of, dims)), dim, start, end, step)
    return Padded(tensor, dims, grad.is_zeroed)


@rule("select_scatter")
def _select_scatter(op: Any, x: Padded, row: Padded, dim: int, index: Extent) -> Padded:
    return _placed(unsqueezed(row, dim), dim, _start(index, x.shape[dim]), 1, x)


@rule("select_backward")
def _select_backward(
    op: Any, grad: Padded, sizes: Sequence[Extent], dim: int, index: Extent
) -> Padded:
    row = unsqueezed(grad, dim)
    return _placed(row, dim, _start(index, sizes[dim]), 1, _full(row, dim, sizes[dim]))


def _joined(parts: Sequence[Padded], axis: int) -> Padded:
    axis %= parts[0].rank
    dims = [common_dim(each) for each in zip(*(part.dims for part in parts), strict=True)]
    for other in set(range(len(dims))) - {axis}:
        parts = [part.arranged(other, dims[other]) for part in parts]
    parts = [part.plain([axis]) for part in parts]
    sizes = [part.shape[axis] for part in parts]
    tensor = torch.cat([part.tensor for part in parts], axis)
    total = functools.reduce(operator.add, sizes)
    dims[axis] = (total,)
    if not varies(sizes[:-1]):
        return Padded(tensor, dims, all(part.is_zeroed for part in parts))
    # Each position skips the padding of the parts that end before it.
    positions = sources = iota(capacity(total))
    for size, end in zip(sizes[:-1], itertools.accumulate(sizes), strict=False):
        if isinstance(size, Size):
            sources = sources + (positions >= number(end)) * number(size.capacity - size)
    return Padded(tensor.index_select(axis, sources.clamp(max=tensor.shape[axis] - 1)), dims)


@rule("cat")
def _cat(op: Any, parts: Sequence[Padded], dim: int = 0) -> Padded:
    """PyTorch ignores an empty vector, whatever the others' shapes, except for its dtype."""
    dtype = scope().example.dtype
    parts = [part for part in parts if part.shape != (0,)]
    return _joined([part.like(part.tensor.to(dtype), part.is_zeroed) for part in parts], dim)


@rule("stack")
def _stack(op: Any, parts: Sequence[Padded], dim: int = 0) -> Padded:
    return _joined([unsqueezed(part, dim) for part in parts], dim)


def _sides(x: Padded, widths: Sequence[Extent]) -> list[tuple[int, Extent, Extent]]:
    """Each axis that PyTorch's list of widths changes, with what it adds before and after."""
    pairs = enumerate(zip(widths[::2], widths[1::2], strict=True))
    return [(x.rank - 1 - i, *pair) for i, pair in pairs if pair != (0, 0)]


@rule("constant_pad_nd")
def _pad(op: Any, x: Padded, widths: Sequence[Extent], value: Any = 0) -> Padded:
    shape = result_shape()
    for axis, before, after in _sides(x, widths):
        if (
            varies([before, after])
            or len(x.dims[axis]) > 1
            or min(map(capacity, (before, after))) < 0
        ):
            first = before if isinstance(before, int) else number(before)
            x = _placed(x, axis, first, 1, _full(x, axis, shape[axis], value))
            continue
        tensor = (x.filled(value, [axis]) if after else x).tensor
        tensor = op(tensor, [0, 0] * (x.rank - axis - 1) + [before, after], value)
        dims = x.dims_with(axis, (x.shape[axis] + before + after,))
        x = Padded(tensor, dims)
    return x


def _sources_of_pad(op: Any, size: Extent, before: Extent, after: Extent) -> torch.Tensor:
    """The position that each element is copied from."""
    positions, last = iota(capacity(size + before + after)) - number(before), number(size - 1)
    if "reflection" in op.name():
        return last - (last - positions.abs()).abs()
    return positions.clamp(min=0).minimum(last)


@rule(" ".join(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)))
def _pad_with_copies(op: Any, x: Padded, widths: Sequence[Extent]) -> Padded:
    for axis, before, after in _sides(x, widths):
        size = x.shape[axis]
        x = x.taken(axis, _sources_of_pad(op, size, before, after), (size + before + after,))
    return x


@rule(" ".join(f"{k}_pad{n}d_backward" for k in ("reflection", "replication") for n in (1, 2, 3)))
def _pad_with_copies_backward(op: Any, grad: Padded, x: Padded, widths: Sequence[Extent]) -> Padded:
    for axis, before, after in _sides(x, widths):
        size = x.shape[axis]
        grad = grad.arranged(axis, (size + before + after,)).filled(0, [axis])
        places = _sources_of_pad(op, size, before, after).clamp(0, capacity(size) - 1)
        zeros = _full(grad, axis, size)
        grad = zeros.like(zeros.tensor.index_add(axis, places.long(), grad.tensor))
    return grad


@rule("flip")
def _flip(op: Any, x: Padded, dims: Sequence[int]) -> Padded:
    for axis in x.axes(dims):
        if has_padding(dim := x.dims[axis]):
            x = x.taken(axis, number(size_of(dim) - 1) - true_positions(dim), dim)
        else:
            x = x.like(op(x.tensor, [axis]), x.is_zeroed)
    return x


@rule("rot90")
def _rotate(op: Any, x: Padded, k: int = 1, dims: Sequence[int] = (0, 1)) -> Padded:
    order = list(range(x.rank))
    order[dims[0]], order[dims[1]] = order[dims[1]], order[dims[0]]
    for _ in range(k % 4):
        x = permuted(_flip(_aten.flip.default, x, dims[1:]), order)
    return x


def _shift(shift: int, size: int) -> int:
    return shift % max(size, 1)


@rule("roll")
def _roll(op: Any, x: Padded, shifts: Sequence[Extent], dims: Sequence[int] = ()) -> Padded:
    if not dims:
        return _roll(op, x.flat(), shifts, [0]).unflattened(x.dims)
    for shift, axis in zip(shifts, dims, strict=True):
        size = x.shape[axis]
        if varies([shift, size]):
            sources = true_positions(x.dims[axis]) - computed(_shift, shift, size)
            x = x.taken(axis, sources + (sources < 0) * number(size), x.dims[axis])
        else:
            x = x.like(op(x.tensor, [shift], [axis]), x.is_zeroed)
    return x


@rule("unfold unfold_copy")
def _unfold(op: Any, x: Padded, axis: int, size: int, step: int) -> torch.Tensor:
    return _aten.unfold_copy(x.plain().tensor, axis, size, step)


@rule("unfold_backward")
def _unfold_backward(
    op: Any, grad: Padded, sizes: Sequence[Extent], axis: int, size: int, step: int
) -> torch.Tensor:
    axis, shape = axis % len(sizes), list(map(capacity, sizes))
    windows = [*shape, size]
    windows[axis] = (shape[axis] - size) // step + 1
    return op(resized(grad.plain().filled(0, [axis]).tensor, windows), shape, axis, size, step)


@rule("diagonal diagonal_copy")
def _diagonal(op: Any, x: Padded, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    return _aten.diagonal_copy(x.plain().tensor, offset, dim1, dim2)


@rule("diag_embed")
def _diag_embed(op: Any, x: Padded, *args: int) -> torch.Tensor:
    return op(x.plain().tensor, *args)


def _with_diagonal(whole: torch.Tensor, part: Padded, *where: int) -> torch.Tensor:
    """Wherever the diagonal is padding, so is its row or its column."""
    shape = torch.empty(whole.shape, device="meta").diagonal(*where).shape
    return torch.diagonal_scatter(whole, resized(part.plain().tensor, shape), *where)


@rule("diagonal_scatter")
def _diagonal_scatter(op: Any, x: Padded, part: Padded, *where: int) -> torch.Tensor:
    return _with_diagonal(x.plain().tensor, part, *where)


@rule("diagonal_backward")
def _diagonal_backward(op: Any, grad: Padded, sizes: Sequence[Extent], *where: int) -> torch.Tensor:
    return _with_diagonal(grad.tensor.new_zeros(list(map(capacity, sizes))), grad, *where)
