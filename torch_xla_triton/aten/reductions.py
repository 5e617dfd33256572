"""Reductions for which torch_xla 2.9's lowering misses a special case, and gives a wrong result."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

OVER_DIMENSIONS = (
    *("sum.dim_IntList", "mean.dim", "std.dim", "std.correction", "var.correction"),
    *("std_mean.correction", "var_mean.correction"),
)


def over_dimensions(
    kernel: Function, tensor: torch.Tensor, dim: list[int] | None = None, *args: Any, **kwargs: Any
) -> Any:
    """An empty list means all of them. torch_xla reduces none."""
    return kernel(tensor, dim or None, *args, **kwargs)


def count_nonzero(tensor: torch.Tensor, dim: int | list[int] | None = None) -> torch.Tensor:
    """torch_xla gives the count the dtype of the input."""
    return (tensor != 0).sum(dim)


def vector_norm(
    kernel: Function,
    tensor: torch.Tensor,
    order: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """torch_xla puts the orders 0 and minus infinity into the formula for the others."""
    if order not in (0, -torch.inf):
        return kernel(tensor, order, dim or None, keepdim, dtype=dtype)
    sizes = tensor.to(dtype or tensor.dtype).abs()
    if order == 0:
        return (sizes != 0).sum(dim, keepdim).to(sizes.dtype)
    return sizes.amin(dim or (), keepdim)


def norm(
    tensor: torch.Tensor,
    order: float | None = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """The older operator, which `torch.norm` still calls on XLA."""
    return torch.linalg.vector_norm(
        tensor, 2 if order is None else order, dim or None, keepdim, dtype=dtype
    )


def pairwise_distances(tensor: torch.Tensor, order: float = 2) -> torch.Tensor:
    """`pdist`, which has the same fault."""
    if order < 0:
        raise RuntimeError(f"pdist needs a p that is not negative, not {order}.")
    first, second = torch.triu_indices(len(tensor), len(tensor), 1, device="cpu").to(tensor.device)
    differences = tensor[first] - tensor[second]
    distances = torch.linalg.vector_norm(differences, order, 1)
    return distances if order else distances.masked_fill(differences.isnan().any(1), torch.nan)
