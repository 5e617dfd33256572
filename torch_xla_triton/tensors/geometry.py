"""Where a view's elements would lie in its base on CUDA. XLA itself reports every view as dense."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_xla_triton.tensors import storage

# Steps that keep every element, in order.
_RESHAPING_STEPS = storage.step_types(
    *("view", "_unsafe_view", "alias", "detach", "detach_", "lift_fresh", "unsqueeze"),
    *("unsqueeze_", "squeeze", "squeeze_", "squeeze_dim", "squeeze__dim", "squeeze_dims"),
    "squeeze__dims",
)
# The rest (as_strided, changes of dtype) do not let us recover the base.
_KNOWN_STEPS = _RESHAPING_STEPS | storage.step_types(
    *("slice_Tensor", "select_int", "split_Tensor", "split_with_sizes", "unbind_int", "t", "t_"),
    *("transpose_int", "transpose_", "permute", "expand", "diagonal", "unfold"),
)
_ALIASING_STEPS = storage.step_types("alias", "detach", "detach_", "lift_fresh")
_AS_STRIDED_STEPS = storage.step_types("as_strided", "as_strided_")
_MAX_OVERLAP_WORK: Any = 100_000  # Some NumPy stubs take only the two special values.


class Geometry(NamedTuple):
    """In elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_contiguous: bool


class NotAViewOnCuda(Exception):
    """The tensor is a reshape that CUDA could only have made as a copy."""


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is all of its storage, in order."""
    return storage.is_base(tensor) or _RESHAPING_STEPS.issuperset(
        map(type, storage.view_steps(tensor))
    )


def is_like_base(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is whole and has its base's shape. A parameter is, and is no base."""
    return _ALIASING_STEPS.issuperset(map(type, storage.view_steps(tensor)))


def is_from_as_strided(tensor: torch.Tensor) -> bool:
    return not _AS_STRIDED_STEPS.isdisjoint(map(type, storage.view_steps(tensor)))


def has_known_steps(tensor: torch.Tensor) -> bool:
    return _KNOWN_STEPS.issuperset(map(type, storage.view_steps(tensor)))


def as_on_cuda(view: torch.Tensor) -> torch.Tensor | None:
    """A meta tensor with the strides and offset that CUDA would give, or None if unknown."""
    if not has_known_steps(view):
        return None
    base = torch.empty(storage.base_of(view).shape, device="meta")
    try:
        return storage.apply_steps(base, storage.view_steps(view))
    except RuntimeError as error:
        raise NotAViewOnCuda from error


def is_contiguous_on_cuda(view: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    """True, as XLA says, where the strides are unknown."""
    try:
        on_cuda = as_on_cuda(view)
    except NotAViewOnCuda:
        return False
    return on_cuda is None or on_cuda.is_contiguous(*args, **kwargs)


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return Geometry(
        tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.is_contiguous()
    )


def overlap(first: Geometry, second: Geometry) -> bool:
    """Whether the two share an element. True if that is too hard to decide."""
    origin = np.empty(1, np.uint8)

    def addresses(view: Geometry) -> np.ndarray:
        # Never read: NumPy only solves for a common address.
        shape, strides = (2, *view.shape), (view.offset, *view.strides)
        return np.lib.stride_tricks.as_strided(origin, shape, strides)[1:]

    try:
        return np.shares_memory(addresses(first), addresses(second), max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


def may_repeat_elements(view: Geometry) -> bool:
    reach = 0
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def strided_positions(
    base: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int
) -> torch.Tensor:
    """Where the elements of `base.as_strided(size, stride, offset)` are in `base.flatten()`."""
    last = offset + sum(step * (length - 1) for length, step in zip(size, stride, strict=True))
    if math.prod(size) and not 0 <= offset <= last < base.numel():
        raise RuntimeError(
            f"as_strided: size {size} and stride {stride} reach from element {offset} to {last}"
            f" of a tensor that has {base.numel()}."
        )
    positions = torch.full((), offset, device=base.device)
    for length, step in zip(size, stride, strict=True):
        positions = positions[..., None] + torch.arange(length, device=base.device) * step
    return positions


def span(tensor: torch.Tensor) -> int:
    """How many elements lie between the first and the last, with both."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum(int(stride * (size - 1)) for size, stride in pairs)
