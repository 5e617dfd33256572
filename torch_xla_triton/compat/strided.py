"""torch_xla 2.9's `as_strided` loses a view's offset, and misplaces writes.

Functionalization applies it to the view's own value, where PyTorch means the storage. And
torch_xla's `as_strided_scatter` takes the base's shape for the view's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla_triton.tensors import geometry, storage


def _offset_in_base(tensor: torch.Tensor) -> int:
    """Of a view that is a run of its base. Strides mean the same in the two, so 0 otherwise."""
    if not storage.is_lazy(tensor) or geometry.is_whole(tensor):
        return 0
    try:
        on_cuda = geometry.as_on_cuda(tensor)
    except geometry.NotAViewOnCuda:
        return 0
    return int(on_cuda.storage_offset()) if on_cuda is not None and on_cuda.is_contiguous() else 0


def view(
    kernel: Callable[..., Any],
    tensor: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> torch.Tensor:
    """For the Functionalize key, at which a view still knows its base."""
    if offset is None and (start := _offset_in_base(tensor)):
        return kernel(storage.base_of(tensor), size, stride, start)
    return kernel(tensor, size, stride, offset)


def put(
    base: torch.Tensor,
    source: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> torch.Tensor:
    positions = geometry.strided_positions(base, size, stride, offset or 0).flatten()
    return base.flatten().index_put((positions,), source.flatten()).view(base.shape)
