"""Adds rows to a table in a fixed order, for deterministic mode.

XLA's own deterministic scatter sorts every element. This sorts only the rows' indices.
"""

from typing import Any

import torch

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

# With fewer columns, sorting every element as XLA does costs little more than sorting the rows.
_MIN_COLUMNS = 8


@as_node
def sums_by_index(rows: torch.Tensor, indices: torch.Tensor, count: int) -> torch.Tensor:
    """[count, columns]: for each number below `count`, the sum of the rows with that index."""
    indices, order = indices.sort(stable=True)
    sums, distance = rows.index_select(0, order), 1
    # Each round doubles how many of the earlier rows with its index a row includes.
    while distance < len(indices):
        is_same = (indices[distance:] == indices[:-distance])[:, None]
        added = torch.where(is_same, sums[distance:] + sums[:-distance], sums[distance:])
        # Without a barrier, XLA would fuse the rounds, and compute each one twice for the next.
        [sums] = xlac.behind_barrier([torch.cat([sums[:distance], added])])
        distance *= 2
    is_last = torch.cat([indices[1:] != indices[:-1], indices.new_ones(1, dtype=torch.bool)])
    ends = (xlac.iota(indices.shape, indices) + 1) * is_last
    # Integers add up to the same in any order.
    ends = ends.new_zeros(count).index_add(0, indices, ends)
    return torch.where(ends[:, None] > 0, sums.index_select(0, (ends - 1).clamp(min=0)), 0)


def _applies(rows: torch.Tensor, indices: torch.Tensor) -> bool:
    return (
        torch.are_deterministic_algorithms_enabled()
        and rows.is_floating_point()
        and indices.numel() > 1
        and rows.numel() >= _MIN_COLUMNS * indices.numel()
    )


@override("embedding_dense_backward", Stage.ACCELERATE)
def _embedding_gradient(
    kernel: Function,
    grad: torch.Tensor,
    indices: torch.Tensor,
    count: int,
    padding_index: int,
    by_frequency: bool,
) -> torch.Tensor:
    """In deterministic mode, XLA's own scatter sorts every element."""
    if by_frequency or not _applies(grad, indices):
        return kernel(grad, indices, count, padding_index, by_frequency)

    def add_up(grad: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        rows = torch.where(indices[..., None] == padding_index, 0, grad)
        return sums_by_index(rows.flatten(0, -2), indices.flatten(), count)

    return storage.on_wrappers(add_up, grad, indices)


@override("index_add", Stage.ACCELERATE)
def _index_add(
    kernel: Function,
    table: torch.Tensor,
    dim: int,
    indices: torch.Tensor,
    source: torch.Tensor,
    alpha: Any = 1,
) -> torch.Tensor:
    """In deterministic mode, XLA's own scatter sorts every element."""
    fits = source.dtype == table.dtype and table.dim() > 1 and table.numel() > 0
    if fits and _applies(source, indices):
        expected = list(table.shape)
        expected[dim] = indices.numel()
        if list(source.shape) == expected:
            return storage.on_wrappers(_added, table, dim, indices, source, alpha)
    return kernel(table, dim, indices, source, alpha=alpha)


def _added(
    table: torch.Tensor, dim: int, indices: torch.Tensor, source: torch.Tensor, alpha: Any
) -> torch.Tensor:
    rows = source.movedim(dim, 0)
    sums = sums_by_index(rows.flatten(1), indices.flatten(), table.shape[dim])
    return table.add(sums.unflatten(1, rows.shape[1:]).movedim(0, dim), alpha=alpha)
