"""Reductions over runs of rows, which torch_xla would run on the CPU."""

import math
from typing import Any

import torch

from torch_xla_triton.aten import scatters, special_values
from torch_xla_triton.dispatch import Stage, cpu_trips, declare, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import ranges
from torch_xla_triton.ops.library import wide
from torch_xla_triton.xla import xlac

Tensor = torch.Tensor

_SUM, _MEAN, _MAX = range(3)
_REDUCTIONS = {"max": "amax", "min": "amin"} | {
    name: name for name in ("amax", "amin", "mean", "prod", "sum")
}

declare("_embedding_bag _embedding_bag_forward_only repeat_interleave", layout="row_major")


def _bounds(data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int) -> Tensor:
    """Where each segment starts, and where the last one ends."""
    given = lengths if offsets is None else offsets
    if given is None:
        raise RuntimeError("segment_reduce(): Either lengths or offsets must be defined.")
    if given.dtype not in (torch.int32, torch.int64):
        raise NotImplementedError(f"segment_reduce cannot count with {given.dtype}.")
    axis += data.dim() * (axis < 0)
    if not 0 <= axis < data.dim() or given.shape[:-1] != data.shape[:axis] or not given.dim():
        raise RuntimeError(
            f"segment_reduce(): Expected axis to be the last dimension of lengths or offsets. Got"
            f" {axis} for {list(given.shape)} and data of shape {list(data.shape)}."
        )
    given = given.to(data.device).long()
    return given if offsets is not None else torch.nn.functional.pad(given.cumsum(-1), (1, 0))


class _Segments:
    """Each row's segment, along the last dimension of `bounds`.

    There is one more segment, for the rows that are in none.
    """

    def __init__(self, data: Tensor, bounds: Tensor) -> None:
        self.axis, self.count = bounds.dim() - 1, bounds.shape[-1] - 1
        rows = xlac.iota([data.shape[self.axis]], data, "s64").expand(data.shape[: bounds.dim()])
        owners = torch.searchsorted(bounds, rows, right=True) - 1
        trailing = (..., *[None] * (data.dim() - bounds.dim()))
        self._owners = owners.masked_fill(owners < 0, self.count)[trailing].expand(data.shape)
        self.is_inside = self._owners < self.count
        self.lengths = bounds.diff()[trailing]

    def reduce(self, rows: Tensor, how: str, start: Any) -> Tensor:
        shape = list(rows.shape)
        shape[self.axis] = self.count + 1
        result = rows.new_full(shape, start).scatter_reduce(self.axis, self._owners, rows, how)
        return result.narrow(self.axis, 0, self.count)

    def spread(self, values: Tensor) -> Tensor:
        """From each segment to its rows."""
        return values.gather(self.axis, self._owners.clamp(max=self.count - 1))


@as_node
def _reduced(data: Tensor, bounds: Tensor, how: str, initial: Any) -> Tensor:
    segments = _Segments(data, bounds)
    start = scatters.neutral(how, data.dtype) if initial is None else initial
    result = segments.reduce(wide(data), "sum" if how == "mean" else how, start)
    if how == "mean":
        result = result / segments.lengths.clamp(min=int(initial is not None))
    return result.to(data.dtype)


@override("segment_reduce", Stage.IMPLEMENT, cause=__doc__, layout="row_major")
def _segment_reduce(
    data: Tensor,
    how: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    special_values.require_floats("segment_reduce", data)
    if indices is not None or how not in _REDUCTIONS:
        raise RuntimeError(f"segment_reduce takes no indices, and one of {[*_REDUCTIONS]}: {how}")
    bounds = _bounds(data, lengths, offsets, axis)
    return _reduced(data, bounds, _REDUCTIONS[how], initial)


@as_node
def _gradient(
    grad: Tensor, result: Tensor, data: Tensor, bounds: Tensor, how: str, initial: Any
) -> Tensor:
    if not grad.numel():
        return torch.zeros_like(data)
    segments, dtype = _Segments(data, bounds), data.dtype
    grad, result, data = wide(grad), wide(result), wide(data)
    grad = segments.spread(grad / segments.lengths if how == "mean" else grad)
    if how in ("amax", "amin"):
        wins = data.isnan() | (data == segments.spread(result))
        ties = segments.spread(segments.reduce(wins.int(), "sum", 0))
        # As in PyTorch, ties share only a positive gradient.
        grad = torch.where(wins, torch.where(grad > 0, grad / ties, grad), 0)
    elif how == "prod":
        # A zero or a NaN cannot be divided out of the product.
        is_zero, is_nan = data == 0, data.isnan()
        start = 1 if initial is None else initial
        rest = segments.spread(
            segments.reduce(data.masked_fill(is_zero | is_nan, 1), "prod", start)
        )
        for mask, value in (is_zero, 0), (is_nan, math.nan):
            has_other = segments.spread(segments.reduce(mask.int(), "sum", 0)) > mask.int()
            rest = torch.where(has_other, rest * value, rest)
        grad = torch.where(is_zero | is_nan, grad * rest, grad * segments.spread(result) / data)
    return torch.where(segments.is_inside, grad, 0).to(dtype)


@override("_segment_reduce_backward", Stage.IMPLEMENT, cause=__doc__, layout="row_major")
def _segment_reduce_backward(
    grad: Tensor,
    result: Tensor,
    data: Tensor,
    how: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: Any = None,
) -> Tensor:
    bounds = _bounds(data, lengths, offsets, axis)
    return _gradient(grad, result, data, bounds, _REDUCTIONS[how], initial)


@as_node
def _owners(repeats: Tensor, size: int) -> Tensor:
    positions = xlac.iota([size], repeats, "s64")
    return torch.searchsorted(repeats.cumsum(0), positions, right=True).to(repeats.dtype)


@override("repeat_interleave.Tensor", Stage.IMPLEMENT)
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    """torch_xla would run it on the CPU even when it is told the size of the result."""
    is_plain = repeats.dim() == 1 and repeats.dtype in (torch.int32, torch.int64)
    if output_size is None or output_size < 0 or not is_plain or not repeats.numel():
        return cpu_trips.run("repeat_interleave.Tensor", repeats, output_size=output_size)
    return _owners(repeats, output_size)


def _bags(offsets: Tensor, length: int) -> Tensor:
    """The bag of each of that many indices."""
    first = ranges.within(offsets[:1], 0, 0, "embedding_bag: offsets[0] has to be 0, not {value}")
    sizes = torch.cat([offsets, offsets.new_full([1], length)]).diff()
    text = (
        "embedding_bag: offsets must rise and stay within the {high} indices, but step by {value}"
    )
    ends = ranges.within(sizes, 0, length, text).cumsum(0) + first
    return torch.searchsorted(ends, torch.arange(length, device=ends.device), right=True)


def _largest_rows(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """For each bag and column. The first of equals wins, and a NaN only if it leads its bag."""
    end, index = rows.shape[0], bags[:, None].expand(rows.shape)
    positions = torch.arange(end, device=rows.device)
    leaders = bags.new_full([count], end).scatter_reduce(0, bags, positions, "amin")
    leads = (leaders.index_select(0, bags) == positions)[:, None]
    keys = torch.where(rows.isnan(), torch.where(leads, math.inf, -math.inf), rows)
    best = keys.new_full([count, rows.shape[1]], -math.inf).scatter_reduce(0, index, keys, "amax")
    winners = torch.where(keys == best.index_select(0, bags), positions[:, None], end)
    return winners.new_full(best.shape, end).scatter_reduce(0, index, winners, "amin")


@override("_embedding_bag _embedding_bag_forward_only", Stage.REWRITE, cause=__doc__)
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    ignored: int = -1,
) -> tuple[Tensor, ...]:
    special_values.require_floats("embedding_bag", table)
    count = offsets.shape[0] - int(has_last_offset) if offsets.dim() == 1 else -1
    if table.dim() != 2 or indices.dim() != 1 or count < 0 or offsets.is_floating_point():
        raise RuntimeError(
            "embedding_bag needs a matrix, and vectors of integers as indices and offsets. Got"
            f" {list(table.shape)}, {list(indices.shape)} and {offsets.dtype}{list(offsets.shape)}."
        )
    if weights is not None and (weights.dtype != table.dtype or weights.shape != indices.shape):
        raise RuntimeError(
            f"embedding_bag needs per_sample_weights of {table.dtype}{list(indices.shape)}, not"
            f" {weights.dtype}{list(weights.shape)}."
        )
    text = "embedding_bag: index {value} is out of bounds for size {size}"
    indices = ranges.within(indices.to(table.device), 0, table.shape[0] - 1, text)
    bags = _bags(offsets.to(table.device).long(), indices.shape[0])
    # Rows that count for nothing go to one more bag, as do those after the last offset.
    bags = bags.masked_fill(indices == ignored, count)
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
    rows = wide(torch.embedding(table, indices, ignored, by_frequency, sparse))
    if mode == _MAX:
        winners = _largest_rows(rows.detach(), bags, count + 1)
        result = torch.nn.functional.pad(rows, (0, 0, 0, 1)).gather(0, winners)
    else:
        rows = rows if weights is None else rows * weights[:, None]
        result = rows.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, rows)
        result = result / sizes.clamp(min=1)[:, None] if mode == _MEAN else result
    # The last three are for PyTorch's own gradient, which is not used.
    return result[:count].to(table.dtype, copy=True), bags, sizes[:count], sizes.new_empty(0)
