"""A recorded step's results that share memory with an older tensor, or with each other."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_xla_triton.tensors import geometry, layouts, storage


class View(NamedTuple):
    """A result that is taken from another tensor after each run, and not computed."""

    # The position of that tensor: among the step's new storages if `is_new`, else in `places`.
    source: int
    is_new: bool
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    # The offset in bytes. It is relative to that tensor, whose own may differ between calls.
    distance: int
    is_that_tensor: bool
    # Whether autograd treats it as a view of that tensor.
    is_tracked: bool

    @classmethod
    def of(cls, result: torch.Tensor, owner: torch.Tensor, source: int, is_new: bool) -> "View":
        distance = _start(result) - _start(owner)
        layout = result.dtype, result.shape, result.stride(), distance
        is_tracked = result._base is owner and result.dtype == owner.dtype
        is_tracked &= result.requires_grad == owner.requires_grad
        return cls(source, is_new, *layout, result is owner, is_tracked)

    def take(self, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> torch.Tensor:
        owner = (new if self.is_new else old)[self.source]
        if self.is_that_tensor:
            return owner
        offset = (_start(owner) + self.distance) // self.dtype.itemsize
        if self.is_tracked:
            return owner.as_strided(self.shape, self.strides, offset)
        return geometry.view_at(owner, self.dtype, self.shape, self.strides, offset)


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def can_be_view(result: object) -> bool:
    return (
        isinstance(result, torch.Tensor)
        and storage.is_in_base(result)
        and not layouts.unknown_since(result)
    )


def memories_of(results: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """A base for each storage that several of `results` share, by the storage's id."""
    keys = [id(result.untyped_storage()) for result in results]
    counts = Counter(keys)
    shared = [(key, result) for key, result in zip(keys, results, strict=True) if counts[key] > 1]
    bases = {key: r for key, r in shared if storage.is_like_base(r) and r._base is None}
    return {key: storage.memory_of(result) for key, result in shared} | bases
