"""Questions about a tensor's sizes, strides and offset."""

from collections.abc import Sequence

import torch
from torch._prims_common import is_non_overlapping_and_dense

from torch_xla_triton import _tensors
from torch_xla_triton.tensors import storage


def span(tensor: torch.Tensor) -> int:
    """How many elements lie between the first and the last, with both."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum(stride * (size - 1) for size, stride in pairs)


def memory_order(block: torch.Tensor) -> list[int]:
    """The dimensions of a tensor that has no gaps, from the slowest in memory to the fastest."""
    strides = block.stride()
    counting = [dim for dim, size in enumerate(block.shape) if size > 1]
    ordered = iter(sorted(counting, key=lambda dim: -strides[dim]))
    # One of size 1 keeps its place, so that a contiguous tensor's order is row-major.
    return [next(ordered) if dim in counting else dim for dim in range(block.dim())]


def is_all_of_memory(tensor: torch.Tensor) -> bool:
    """Of a lazy tensor: whether a kernel that is given it can reach nothing else."""
    if _tensors.unknown_since(tensor):
        return False
    return storage.is_like_base(tensor) or (
        is_non_overlapping_and_dense(tensor) and tensor.nbytes == storage.memory_of(tensor).nbytes
    )


def view_at(
    memory: torch.Tensor,
    dtype: torch.dtype,
    sizes: Sequence[int],
    strides: Sequence[int],
    offset: int,
) -> torch.Tensor:
    """`as_strided` of a lazy tensor, as any type. Autograd does not know it for a view."""
    return _tensors.view_at(
        memory, torch.empty(0, dtype=dtype, device="meta"), sizes, strides, offset
    )


def same_view(memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The view of `memory` that `tensor` is of its own."""
    offset = int(tensor.storage_offset())
    return view_at(memory, tensor.dtype, tensor.shape, tensor.stride(), offset)
