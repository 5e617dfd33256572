"""Decides which XLA buffer each pointer argument points into, as it would on CUDA.

See Note [Views] in tensors/storage.py.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from torch_xla_triton.kernel.parameters import Address
from torch_xla_triton.launch import strides
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.tensors import fresh, geometry, storage


class Role(enum.StrEnum):
    READ = "read"
    UPDATED = "updated in place"
    # Written, and fresh before that (see Note [Fresh tensors]): a result with no operand.
    NEW = "a new output"


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role


class Placement(NamedTuple):
    buffers: tuple[Buffer, ...]
    # For each pointer or descriptor argument. None is a null pointer.
    addresses: tuple[Address | None, ...]


class Buffers:
    """The buffers of one launch."""

    def __init__(self, launch: Launch) -> None:
        kernel, arguments = launch.kernel, launch.tensors
        # The tensor whose value each buffer is.
        self.tensors: list[torch.Tensor] = []
        # The strides on CUDA of each argument that goes as a dense copy.
        self._lost_strides: dict[int, tuple[int, ...]] = {}
        self._kernel = kernel
        self._written = {index for index, written in enumerate(kernel.access.written) if written}
        self._buffers: list[Buffer] = []
        self._addresses: list[Address | None] = [None] * len(arguments)
        self._written_views: list[torch.Tensor] = []

        sharing: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
        for index, tensor in enumerate(arguments):
            if tensor is not None and tensor.numel():
                sharing[id(tensor.untyped_storage())][index] = tensor
        for aliases in sharing.values():
            self._place(aliases)
        self.placement = Placement(tuple(self._buffers), tuple(self._addresses))
        self.has_written = any(buffer.role is not Role.READ for buffer in self._buffers)
        if self._lost_strides and (self.has_written or kernel.access.has_effects):
            strides.warn_of_base_strides(kernel, launch.values, arguments, self._lost_strides)

    def write_back(self, outputs: Sequence[int], values: Sequence[torch.Tensor]) -> None:
        """Gives the buffers at `outputs` their new values. Any further values are scratch."""
        for buffer, value in zip(outputs, values, strict=False):
            write = storage.overwrite if self._buffers[buffer].role is Role.NEW else storage.update
            write(self.tensors[buffer], value)
        for view in self._written_views:
            storage.drop_old_value(view)

    def _place(self, aliases: dict[int, torch.Tensor]) -> None:
        """Places arguments that share a storage."""
        first = next(iter(aliases.values()))
        is_fresh = False
        if self._writes(aliases):
            is_fresh = fresh.is_fresh(first)
            self._written_views += aliases.values()
        if all(map(geometry.is_whole, aliases.values())):
            self._add(first, dict.fromkeys(aliases, 0), is_fresh)
            return

        views = {index: self._geometry(index, tensor) for index, tensor in aliases.items()}
        runs: dict[int, int] = {}
        copies: dict[object, list[int]] = defaultdict(list)
        for index, view in views.items():
            if view is not None and view.is_contiguous:
                runs[index] = view.offset * first.element_size()
            else:
                copies[view or id(aliases[index])].append(index)
        # The base goes first, so that writes to the copies land on its new value.
        if runs:
            self._add(storage.base_of(aliases[next(iter(runs))]), runs, is_fresh)
        for same in copies.values():
            self._check_copy(same, views)
            self._add(aliases[same[0]], dict.fromkeys(same, 0), is_fresh)
            if (view := views[same[0]]) is not None:
                self._lost_strides[same[0]] = view.strides

    def _geometry(self, index: int, tensor: torch.Tensor) -> geometry.Geometry | None:
        if self._writes([index]) and geometry.is_from_as_strided(tensor):
            raise self._refusal(
                index,
                "is written, and comes from as_strided(), whose writes torch_xla misplaces."
                " Pass its base with an offset and strides.",
            )
        try:
            on_cuda = geometry.as_on_cuda(tensor)
        except geometry.NotAViewOnCuda:
            if self._writes([index]):
                raise self._refusal(
                    index,
                    "is written, and is a reshape that CUDA could only make as a copy."
                    " Pass a clone() of it.",
                ) from None
            return None
        return None if on_cuda is None else geometry.geometry_of(on_cuda)

    def _check_copy(self, same: list[int], views: dict[int, geometry.Geometry | None]) -> None:
        """A copy is as good as the view only if nothing else in the launch can tell them apart."""
        view = views[same[0]]
        if view is not None and self._writes(same) and geometry.may_repeat_elements(view):
            raise self._refusal(same[0], "is written, but its elements overlap, as after expand().")
        for index, other in views.items():
            if index in same or not self._writes([index, *same]):
                continue
            if view is None or other is None or geometry.overlap(view, other):
                raise self._refusal(
                    same[0],
                    f"is not contiguous and may overlap '{self._kernel.memory[index].name}', and"
                    " one of them is written. Pass their base with offsets and strides, or a"
                    " clone().",
                )

    def _writes(self, indices: Iterable[int]) -> bool:
        return not self._written.isdisjoint(indices)

    def _add(self, tensor: torch.Tensor, byte_offsets: dict[int, int], is_fresh: bool) -> None:
        role = (Role.NEW if is_fresh else Role.UPDATED) if self._writes(byte_offsets) else Role.READ
        for index, byte_offset in byte_offsets.items():
            self._addresses[index] = Address(len(self._buffers), byte_offset)
        self._buffers.append(Buffer(tuple(map(int, tensor.shape)), tensor.dtype, role))
        self.tensors.append(tensor)

    def _refusal(self, index: int, problem: str) -> Exception:
        return NotImplementedError(self._kernel.describe(problem, self._kernel.memory[index]))
