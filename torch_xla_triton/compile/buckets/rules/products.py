"""Matrix products. Both operands need zeros along a padded inner dimension: 0 * NaN is NaN."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.compile.buckets.padded import Dim, Padded, common_dim
from torch_xla_triton.compile.buckets.steps import is_saved, rule


def _to_zero(step: Any) -> list[int]:
    """The backward pass sums over the rows of what the forward pass saves."""
    first = int("add" in step.target.name())
    inner = step.args[first].meta["val"].shape[-1]
    is_summed = isinstance(inner, torch.SymInt) and bool(inner.node.expr.free_symbols)
    return [i for i in (first, first + 1) if is_summed or is_saved(step.args[i])]


def _operands(left: Padded, right: Padded) -> tuple[torch.Tensor, torch.Tensor, Sequence[Dim]]:
    """With the result's dimensions."""
    if left.rank == 3:
        batch = common_dim([left.dims[0], right.dims[0]])
        left, right = left.arranged(0, batch), right.arranged(0, batch)
    axis = max(right.rank - 2, 0)
    inner = common_dim([left.dims[-1], right.dims[axis]])
    left = left.arranged(-1, inner).filled(0, [-1])
    right = right.arranged(axis, inner).filled(0, [axis])
    return left.tensor, right.tensor, left.dims[:-1] + right.dims[axis + 1 :]


@rule("_int_mm bmm bmm.dtype dot mm mm.dtype mv vdot", zeroed=_to_zero)
def _product(op: Any, left: Padded, right: Padded, *args: Any) -> Padded:
    *tensors, dims = _operands(left, right)
    return Padded(op(*tensors, *args), dims)


@rule("addmm addmm.dtype addmv baddbmm baddbmm.dtype", zeroed=_to_zero)
def _added_product(
    op: Any, bias: Padded, left: Padded, right: Padded, *args: Any, **scales: Any
) -> Padded:
    *tensors, dims = _operands(left, right)
    return Padded(op(bias.broadcast_to(dims).tensor, *tensors, *args, **scales), dims)


@rule("_cdist_forward _euclidean_dist")
def _distances(op: Any, first: Padded, second: Padded, *args: Any) -> torch.Tensor:
    """Padding adds no distance where it is zero in both."""
    return op(*(x.plain().filled(0, [-1]).tensor for x in (first, second)), *args)


@rule("addr")
def _outer(op: Any, bias: Padded, left: Padded, right: Padded, **scales: Any) -> Padded:
    dims = left.dims + right.dims
    return Padded(op(bias.broadcast_to(dims).tensor, left.tensor, right.tensor, **scales), dims)
