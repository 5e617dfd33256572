"""XLA's gather clamps its indices, so torch_xla 2.9 gives an unknown token the last token's row.

CUDA stops the program. A graph cannot, so a float that is read from outside a tensor is NaN here,
and spoils what follows from it.

Its `EnsureRank1` ends the process if an index is one of several results, as that of `sort` is.
The hashes of `index_add` and `index_copy` leave out the dimension.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla_triton.aten import special_values
from torch_xla_triton.xla import graph_hashes

Function = Callable[..., Any]
Indices = Sequence[torch.Tensor | None]


def as_positions(tensor: torch.Tensor, indices: Indices) -> Indices:
    """torch_xla would read a mask without letting go of the GIL, and join int32 with int64."""
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8) or not index.dim():
            positions.append(index if index is None or index.is_floating_point() else index.long())
        elif index.shape == tensor.shape[len(positions) :][: index.dim()]:
            positions += index.nonzero(as_tuple=True)
        else:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the"
                f" indexed tensor {list(tensor.shape)} at index {len(positions)}"
            )
    return positions


def _on_its_own(index: torch.Tensor) -> torch.Tensor:
    """The same values, as the only result of their node."""
    return torch.view_copy(index, index.shape)


def _with_index(
    kernel: Function,
    tensor: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    *args: Any,
    **options: Any,
) -> torch.Tensor:
    return kernel(tensor, dim, _on_its_own(index), *args, **options)


def _write(
    kind: str, kernel: Function, tensor: torch.Tensor, dim: int, *args: Any, **options: Any
) -> torch.Tensor:
    with graph_hashes.hashing(kind, dim):
        return _with_index(kernel, tensor, dim, *args, **options)


def _scatter(kernel: Function, tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    """For a vector, the index and the source may have no dimensions."""
    if tensor.dim() == 1:
        args = tuple(
            torch.view_copy(each, [1]) if torch.is_tensor(each) and not each.dim() else each
            for each in args
        )
    return kernel(tensor, *args, **options)


def _spoiled(result: torch.Tensor, is_outside: torch.Tensor, first_dim: int) -> torch.Tensor:
    """The dimensions of `is_outside` are those of `result` from `first_dim` on."""
    ones = [1] * (result.dim() - first_dim - is_outside.dim())
    mask = torch.view_copy(is_outside.to(result.device), [*is_outside.shape, *ones])
    return result.masked_fill(mask, torch.nan)


def _embedding(
    kernel: Function, weight: torch.Tensor, indices: torch.Tensor, *args: Any
) -> torch.Tensor:
    rows = kernel(weight, _on_its_own(indices) if indices.dim() == 1 else indices, *args)
    if not special_values.can_occur_in(rows):
        return rows
    return _spoiled(rows, (indices < 0) | (indices >= len(weight)), 0)


def _along(
    kernel: Function, tensor: torch.Tensor, dim: int, index: torch.Tensor, **options: Any
) -> torch.Tensor:
    """For `gather` and `index_select`, which take no negative indices."""
    result = _with_index(kernel, tensor, dim, index, **options)
    if not special_values.can_occur_in(result):
        return result
    first_dim = 0 if index.dim() == result.dim() else dim % result.dim()
    return _spoiled(result, (index < 0) | (index >= tensor.shape[dim]), first_dim)


def _index(kernel: Function, tensor: torch.Tensor, given: Indices) -> torch.Tensor:
    indices = as_positions(tensor, given)
    result = kernel(tensor, indices)
    used = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not (used and special_values.can_occur_in(result)):
        return result
    outside = (
        ((index < -tensor.shape[dim]) | (index >= tensor.shape[dim])).to(result.device)
        for dim, index in used.items()
    )
    # Indices that are not next to each other put their dimensions first.
    first_dim = min(used) if max(used) - min(used) + 1 == len(used) else 0
    return _spoiled(result, functools.reduce(operator.or_, outside), first_dim)


def _embedding_bag(kernel: Function, *args: Any) -> Any:
    """torch_xla starts a bag's maximum from zero. The form with a gradient runs on the CPU."""
    is_maximum = len(args) > 4 and args[4] == 2
    return (torch._embedding_bag if is_maximum else kernel)(*args)


# By the operator's name.
WRAPPERS: dict[str, Function] = {
    "embedding": _embedding,
    "gather": _along,
    "index_select": _along,
    "index_add": functools.partial(_write, "aten::index_add"),
    "index_copy": functools.partial(_write, "aten::index_copy"),
    "index_fill_.int_Scalar": _with_index,
    "index_fill_.int_Tensor": _with_index,
    **dict.fromkeys(
        ["scatter.src", "scatter.value", "scatter_add", "scatter_reduce.two"], _scatter
    ),
    "index.Tensor": _index,
    "_embedding_bag_forward_only": _embedding_bag,
}
