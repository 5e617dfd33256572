"""`index_add` and an embedding's gradient, in deterministic mode.

The kernels that lie around these have already widened 16-bit floats.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.ops.ordered_sums import sums_by_index
from torch_xla_triton.tensors import storage

Function = Callable[..., Any]

# For narrower rows, XLA's own way sorts little more.
_MIN_COLUMNS = 8


def _applies(rows: torch.Tensor, indices: torch.Tensor) -> bool:
    return (
        torch.are_deterministic_algorithms_enabled()
        and rows.is_floating_point()
        and indices.numel() > 1
        and rows.numel() >= _MIN_COLUMNS * indices.numel()
    )


def embedding_gradient(
    kernel: Function,
    grad: torch.Tensor,
    indices: torch.Tensor,
    count: int,
    padding_index: int,
    by_frequency: bool,
) -> torch.Tensor:
    if by_frequency or not _applies(grad, indices):
        return kernel(grad, indices, count, padding_index, by_frequency)

    def add_up(grad: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        rows = torch.where(indices[..., None] == padding_index, 0, grad)
        return sums_by_index(rows.flatten(0, -2), indices.flatten(), count)

    return storage.on_wrappers(add_up, grad, indices)


def index_add(
    kernel: Function,
    table: torch.Tensor,
    dim: int,
    indices: torch.Tensor,
    source: torch.Tensor,
    alpha: Any = 1,
) -> torch.Tensor:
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
