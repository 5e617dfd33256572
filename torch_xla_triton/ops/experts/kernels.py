"""Matrix products over groups of rows whose sizes are known only on the device, as in experts.

`ends` has the row after each group's last. Neither kernel's grid depends on it, so a new routing
needs no read on the host and no new graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import library
from torch_xla_triton.ops.library import ceil_div
from torch_xla_triton.xla import modes


@triton.jit
def _bounds(ends: tl.tensor, group: tl.tensor, groups: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """One more group than `ends` has takes the rows that are left. Bad ends stay in bounds."""
    start = tl.load(ends + group - 1, (group > 0) & (group <= groups), 0)
    end = tl.where(group == groups, rows, tl.load(ends + group, group < groups, 0))
    start = tl.minimum(tl.maximum(start, 0), rows)
    return start, tl.minimum(tl.maximum(end, start), rows)


@triton.jit(do_not_specialize=["groups"])
def grouped_rows_kernel(
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    TRANSPOSED: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Each group has tiles of its own, so a tile's group follows from a running count.
    column_tiles = tl.cdiv(columns, TILE)
    row_tile = tl.program_id(0) // column_tiles
    starts, stops = _bounds(ends, tl.arange(0, GROUPS), groups, rows)
    tiles = tl.cdiv(stops - starts, TILE)
    is_earlier = tl.cumsum(tiles, 0) <= row_tile
    group = tl.sum(is_earlier.to(tl.int32))
    if group > groups:
        return
    start, end = _bounds(ends, group, groups, rows)
    row = start + (row_tile - tl.sum(tl.where(is_earlier, tiles, 0))) * TILE + tl.arange(0, TILE)
    row = row[:, None].to(tl.int64)
    column = (tl.program_id(0) % column_tiles * TILE + tl.arange(0, TILE))[None, :]

    step = tl.arange(0, STEP)
    left += row * inner + step[None, :]
    right += group.to(tl.int64) * inner * columns
    right += column * inner + step[:, None] if TRANSPOSED else step[:, None] * columns + column
    total = tl.zeros([TILE, TILE], tl.float32)
    for done in range(0, tl.where(group < groups, inner, 0), STEP):
        a = tl.load(left, (row < end) & (step[None, :] < inner - done), 0)
        b = tl.load(right, (column < columns) & (step[:, None] < inner - done), 0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        left += STEP
        right += STEP if TRANSPOSED else STEP * columns
    tl.store(output + row * columns + column, total, (row < end) & (column < columns))


@triton.jit(do_not_specialize=["groups"])
def grouped_outer_kernel(
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    left_width: tl.tensor,
    right_width: tl.tensor,
    groups: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # One dimension, since a grid's second has at most 65,535 programs.
    right_tiles = tl.cdiv(right_width, TILE)
    tiles = tl.cdiv(left_width, TILE) * right_tiles
    group, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    i = tile // right_tiles * TILE + tl.arange(0, TILE)
    j = tile % right_tiles * TILE + tl.arange(0, TILE)
    start, end = _bounds(ends, group, groups, rows)
    total = tl.zeros([TILE, TILE], tl.float32)
    for first in range(start, end, STEP):
        row = (first + tl.arange(0, STEP))[:, None].to(tl.int64)
        a = tl.load(left + row * left_width + i[None, :], (row < end) & (i < left_width), 0)
        b = tl.load(right + row * right_width + j[None, :], (row < end) & (j < right_width), 0)
        total = tl.dot(a.T, b, total, input_precision=PRECISION)
    output += (group.to(tl.int64) * left_width + i[:, None]) * right_width + j[None, :]
    tl.store(output, total, (i < left_width)[:, None] & (j < right_width)[None, :])


def _tiling(dtype: torch.dtype) -> dict[str, Any]:
    """Both fit the 99 KiB of shared memory that every supported GPU has."""
    if dtype.itemsize == 2:
        return {"TILE": 128, "STEP": 64, "PRECISION": "ieee", "num_warps": 4, "num_stages": 3}
    precision = "tf32" if modes.products_may_use_tf32() else "ieee"
    return {"TILE": 64, "STEP": 32, "PRECISION": precision, "num_warps": 4, "num_stages": 2}


def _empty_rows(
    left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor, transposed: bool
) -> torch.Tensor:
    return left.new_empty(left.shape[0], right.shape[1 if transposed else 2])


@as_node
def _grouped_rows(
    left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor, transposed: bool
) -> torch.Tensor:
    output, tiling = _empty_rows(left, right, ends, transposed), _tiling(left.dtype)
    (rows, inner), columns, groups = left.shape, output.shape[1], len(ends)
    tiles = (ceil_div(rows, tiling["TILE"]) + groups) * ceil_div(columns, tiling["TILE"])
    grouped_rows_kernel[(tiles,)](
        *(left.contiguous(), right.contiguous(), ends.contiguous(), output),
        *(rows, inner, columns, groups, transposed, triton.next_power_of_2(groups + 1)),
        **tiling,
    )
    return output


def _empty_outer(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


@as_node
def _grouped_outer(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    output, tiling = _empty_outer(left, right, ends), _tiling(left.dtype)
    groups, *widths = output.shape
    tiles = ceil_div(widths[0], tiling["TILE"]) * ceil_div(widths[1], tiling["TILE"])
    grouped_outer_kernel[(tiles * groups,)](
        *(left.contiguous(), right.contiguous(), ends.contiguous(), output),
        *(len(left), *widths, groups),
        **tiling,
    )
    return output


# [rows, inner] times each group's [inner, columns], which `transposed` says is stored the other way
# round. Rows after the last group give zeros.
grouped_rows = library.define(
    "grouped_rows(Tensor left, Tensor right, Tensor ends, bool transposed) -> Tensor",
    _grouped_rows,
    _empty_rows,
)
# For each group, the transpose of its rows of `left` times its rows of `right`.
grouped_outer = library.define(
    "grouped_outer(Tensor left, Tensor right, Tensor ends) -> Tensor", _grouped_outer, _empty_outer
)


def _save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _rows_gradient(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (left, right, ends), (transposed,) = ctx.saved_tensors, ctx.options
    factors = (grad, left) if transposed else (left, grad)
    return (
        grouped_rows(grad, right, ends, not transposed) if ctx.needs_input_grad[0] else None,
        grouped_outer(*factors, ends) if ctx.needs_input_grad[1] else None,
        None,
        None,
    )


def _outer_gradient(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    return grouped_rows(right, grad, ends, True), grouped_rows(left, grad, ends, False), None


library.set_gradient(grouped_rows, _save, _rows_gradient)
library.set_gradient(grouped_outer, _save, _outer_gradient)
