"""Where tensors enter a bucket and leave it. See Note [Buckets].

A true size anywhere in a graph would make XLA compile all of it again. So an input is padded with
no operator where that is possible, and a result is trimmed only if something uses it.
"""

from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import hint_int

from torch_xla_triton import _tensors
from torch_xla_triton.compile.buckets.padded import resized
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.runtime import cuts
from torch_xla_triton.tensors import layouts, storage
from torch_xla_triton.xla import xlac

padded_value = _tensors.padded_value


@patch(torch._C._functorch, "_unwrap_functional_tensor")
def leave_padded(unwrap: Function) -> Function:
    """Dynamo unwraps each input to see whether it is fake, which would trim a padded result."""

    def wrapper(tensor: torch.Tensor, reapply_views: bool) -> torch.Tensor:
        padded = padded_value(tensor)
        return unwrap(tensor, reapply_views) if padded is None else padded

    return wrapper


def pad(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A tensor of `shape` that starts with `tensor` in each dimension."""
    if (earlier := padded_value(tensor)) is not None:
        return resized(storage.wrap(earlier), shape)
    if (known := _tensors.known_value(tensor)) is not None:
        return cuts.mark_padded_input(xlac.upload(resized(known, shape), tensor.device))
    # Such as the gradient that autograd makes up for a result that nobody used.
    if _tensors.are_the_same_fill(tensor, tensor.new_zeros(tensor.shape)):
        return tensor.new_zeros(shape)
    return cuts.mark_padded_input(resized(tensor, shape))


def memory_order(example: torch.Tensor) -> list[int] | None:
    """A result's dimensions from the slowest in memory to the fastest. None if it is row-major."""
    sizes, strides = ([hint_int(n) for n in each] for each in (example.shape, example.stride()))
    moved = [dim for dim, size in enumerate(sizes) if size > 1 and strides[dim]]
    ordered = iter(sorted(moved, key=lambda dim: -strides[dim]))
    order = [next(ordered) if dim in moved else dim for dim in range(len(sizes))]
    return None if order == sorted(order) else order


def _strides(shape: Sequence[int], order: Sequence[int] | None) -> list[int]:
    """They leave no gaps, since the memory around a result would have a true size."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return strides


def trim(tensor: torch.Tensor, shape: Sequence[int], order: Sequence[int] | None) -> torch.Tensor:
    return _tensors.trimmed(cuts.mark_padded_result(tensor), shape, _strides(shape, order))


def lay_out(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    """For a result that has no padding."""
    return tensor if order is None else layouts.like(tensor, _strides(tensor.shape, order))
