"""Decides which XLA buffer each pointer argument points into, as it would on CUDA.

See Note [Views] in tensors/storage.py.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from torch_xla_triton.kernel.parameters import Address
from torch_xla_triton.kernel.signature import Leaf
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.tensors import addresses, geometry, layouts, storage
from torch_xla_triton.xla.arrays import Array


class Role(enum.StrEnum):
    READ = "read"
    UPDATED = "updated in place"
    # Written, and fresh before that (see Note [Deferred values]): a result with no operand.
    NEW = "a new output"


class Buffer(NamedTuple):
    array: Array
    role: Role


class Placement(NamedTuple):
    buffers: tuple[Buffer, ...]
    # For each pointer or descriptor argument. None is a null pointer.
    addresses: tuple[Address | None, ...]


class Named(NamedTuple):
    """A memory that the argument `leaf` holds an address of. See Note [Tables of pointers]."""

    memory: torch.Tensor
    is_written: bool
    leaf: Leaf


class Buffers:
    """The buffers of one launch."""

    def __init__(self, launch: Launch, named: Sequence[Named] = ()) -> None:
        kernel, arguments, count = launch.kernel, launch.tensors, len(launch.tensors)
        # The tensor whose value each buffer is.
        self.tensors: list[torch.Tensor] = []
        self._kernel = kernel
        self._written = {index for index, written in enumerate(kernel.access.written) if written}
        self._named = named
        if named:
            arguments = [*arguments, *(each.memory for each in named)]
            self._written.update(i for i, each in enumerate(named, count) if each.is_written)
        self._buffers: list[Buffer] = []
        self._addresses: list[Address | None] = [None] * len(arguments)
        self._written_views: list[torch.Tensor] = []

        sharing: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
        for index, tensor in enumerate(arguments):
            if tensor is not None and tensor.numel():
                sharing[id(tensor.untyped_storage())][index] = tensor
        for aliases in sharing.values():
            self._place(aliases)
        self.placement = Placement(tuple(self._buffers), tuple(self._addresses[:count]))
        self.named_addresses = self._addresses[count:]
        self.has_written = any(buffer.role is not Role.READ for buffer in self._buffers)

    def write_back(self, outputs: Sequence[int], values: Sequence[torch.Tensor]) -> None:
        """Gives the buffers at `outputs` their new values. Any further values are scratch."""
        storage.update_all([self.tensors[buffer] for buffer in outputs], [*values[: len(outputs)]])
        for view in self._written_views:
            storage.drop_old_values(view)

    def _place(self, aliases: dict[int, torch.Tensor]) -> None:
        """Places arguments that share a storage."""
        memories: dict[int, dict[int, int]] = defaultdict(dict)
        for index, tensor in aliases.items():
            if operator := layouts.unknown_since(tensor):
                raise self._refusal(
                    index,
                    f"comes from {operator}, whose result's strides on CUDA are not known here."
                    " Pass its contiguous().",
                )
            byte_offset = int(tensor.storage_offset()) * tensor.itemsize
            memories[addresses.start_of_memory(tensor)][index] = byte_offset
        if self._writes(aliases):
            self._written_views += aliases.values()
            if len(memories) > 1:
                raise self._refusal(
                    next(i for i, tensor in aliases.items() if not storage.is_in_base(tensor)),
                    "is a view that CUDA refuses to make, and shares memory with another argument."
                    " Use reshape(), which copies.",
                )
        for byte_offsets in memories.values():
            memory = storage.memory_of(aliases[next(iter(byte_offsets))])
            self._add(memory, byte_offsets, storage.is_fresh(memory))

    def _writes(self, indices: Iterable[int]) -> bool:
        return not self._written.isdisjoint(indices)

    def _add(self, tensor: torch.Tensor, byte_offsets: dict[int, int], is_fresh: bool) -> None:
        role = (Role.NEW if is_fresh else Role.UPDATED) if self._writes(byte_offsets) else Role.READ
        for index, byte_offset in byte_offsets.items():
            self._addresses[index] = Address(len(self._buffers), byte_offset)
        order = None if tensor.is_contiguous() else tuple(geometry.memory_order(tensor))
        self._buffers.append(Buffer(Array(tuple(tensor.shape), tensor.dtype, order), role))
        self.tensors.append(tensor)

    def _refusal(self, index: int, problem: str) -> Exception:
        leaves = [*self._kernel.memory, *(each.leaf for each in self._named)]
        if index >= len(self._kernel.memory):
            problem = f"points to a tensor that {problem}"
        return NotImplementedError(self._kernel.describe(problem, leaves[index]))
