"""A launch as its custom call tells of it, and the call for one device's part of it."""

import functools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from torch_xla_triton.kernel import parameters
from torch_xla_triton.kernel.compiled import GRID, PART, Binary, Kernel
from torch_xla_triton.kernel.footprint.ttir import Unproved
from torch_xla_triton.kernel.parameters import Address
from torch_xla_triton.launch import device
from torch_xla_triton.passes.batching import KERNEL_CALL
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.attributes import format_attributes
from torch_xla_triton.xla.custom_call import CustomCall

_WORD_BYTES = 8
_ALIGNMENT = 16
_RECORD_WORDS = 3


class Split(NamedTuple):
    axis: int
    ranges: int
    # The buffers that follow, by their positions among the operands and then the results.
    following: frozenset[int]


class Part(NamedTuple):
    call: CustomCall
    # Row k is the last operand of the devices that run range k.
    table: np.ndarray


@dataclass(frozen=True)
class WholeLaunch:
    call: CustomCall

    @property
    def arrays(self) -> tuple[Array, ...]:
        return *self.call.operands, *self.call.results

    def _numbers(self, name: str) -> list[int]:
        [listed] = re.findall(rf'"{name}" = array<i64:?([^>]*)>', self.call.attributes)
        return [*map(int, re.findall(r"-?\d+", listed))]

    @functools.cached_property
    def grid(self) -> tuple[int, ...]:
        return tuple(self._numbers("grid"))

    @property
    def binary(self) -> Binary | None:
        """None for a batch, and for a kernel that an exported program has brought as a cubin."""
        if self.call.target != KERNEL_CALL:
            return None
        return device.loaded.get(re.findall(r'"digest" = "(\w+)"', self.call.attributes)[0])

    def plain_binary(self) -> Binary:
        """Raises `Unproved` if the call is of a kind that is never split."""
        if self.call.target != KERNEL_CALL:
            raise Unproved("takes a table of pointers")
        if (binary := self.binary) is None:
            raise Unproved("comes from an exported program")
        kernel = binary.kernel
        if any(leaf.is_descriptor for leaf in kernel.memory) or kernel.scratch_bytes_per_program:
            raise Unproved("uses tensor descriptors")
        if kernel.cooperative or max(kernel.cluster) > 1:
            raise Unproved("has programs that run together")
        if kernel.access.has_effects:
            raise Unproved("prints or asserts")
        if GRID in binary.indirect or kernel.moving(binary.indirect):
            raise Unproved("takes its grid or its offsets from memory")
        return binary

    @functools.cached_property
    def records(self) -> list[Address | int]:
        """For each of a plain binary's parameters, where it points or else its bits."""
        words = self._numbers("parameters")
        starts = range(0, len(words), _RECORD_WORDS)
        return [parameters.read_record(words[start : start + _RECORD_WORDS]) for start in starts]

    def pointers(self, kernel: Kernel) -> list[Address | None]:
        found = (r for leaf, r in zip(kernel.leaves, self.records, strict=False) if leaf.is_memory)
        return [record if isinstance(record, Address) else None for record in found]

    def scalars(self, kernel: Kernel) -> list[int | None]:
        """None for those that come from memory."""
        found = zip(kernel.leaves, self.records, strict=False)
        return [r if isinstance(r, int) else None for leaf, r in found if not leaf.is_memory]

    def addressed_as(self, buffer: int) -> int:
        """An operand that is updated in place is addressed as its result."""
        results = dict(self.call.aliases)
        return len(self.call.operands) + results[buffer] if buffer in results else buffer

    def name_of(self, buffer: int) -> str:
        """Its first argument, in quotes."""
        binary = self.binary
        if binary and not any(leaf.is_descriptor for leaf in binary.kernel.memory):
            for leaf, address in zip(
                binary.kernel.memory, self.pointers(binary.kernel), strict=True
            ):
                if address and address.buffer == self.addressed_as(buffer):
                    return f"argument '{leaf.name}'"
        return f"the tensor of shape {self.arrays[buffer].shape}"

    def breaks_alignment(self, buffer: int, count: int) -> bool:
        """Whether moving a pointer back by some of its `count` runs can misalign it."""
        return bool(self.arrays[buffer].byte_count // count % _ALIGNMENT)

    def part(self, split: Split, arrays: list[Array]) -> Part:
        """`arrays` are one device's. Raises NotImplementedError if the PTX cannot be rewritten."""
        whole = self.plain_binary()
        kernel, call = whole.kernel, self.call
        moved = {
            leaf: address
            for leaf, address in zip(kernel.memory, self.pointers(kernel), strict=True)
            if address and address.buffer in split.following
        }
        misaligned = frozenset(
            leaf.path
            for leaf, address in moved.items()
            if leaf.is_hinted and self.breaks_alignment(address.buffer, split.ranges)
        )
        indirect = whole.indirect | {PART} | {leaf.path for leaf in moved}
        binary = kernel.without_hints(misaligned).binary(indirect)
        device.load(binary)

        grid, ranges = list(self.grid), np.arange(split.ranges)
        grid[split.axis] //= split.ranges
        columns = [ranges * size * (axis == split.axis) for axis, size in enumerate(grid)]
        columns += [np.full(split.ranges, size) for size in self.grid]
        slots = [0, *range(len(columns), len(columns) + len(moved))]
        columns += [a.byte_offset - ranges * arrays[a.buffer].byte_count for a in moved.values()]

        # The table goes between the operands and the results.
        table, words = len(call.operands), []
        leaves = [*kernel.leaves, None, None]  # The last two are the pointers to scratch memory.
        sizes = kernel.parameter_sizes(whole.indirect)
        for leaf, size, record in zip(leaves, sizes, self.records, strict=True):
            if isinstance(record, Address):
                offset = 0 if leaf in moved else record.byte_offset
                address = Address(record.buffer + (record.buffer >= table), offset)
                words += parameters.pointer_record(address)
            else:
                words += parameters.scalar_record(size, record)
        for slot in slots:
            words += parameters.pointer_record(Address(table, _WORD_BYTES * slot))
        aliases = [(operand, table + 1 + result) for operand, result in call.aliases]
        attributes = {
            "name": kernel.name,
            "digest": binary.digest,
            "grid": grid,
            "parameters": words,
            "aliases": np.array(aliases, np.int64).ravel(),
        }
        local = replace(
            call,
            name=kernel.name,
            operands=(*arrays[:table], Array((len(columns),), torch.int64)),
            results=tuple(arrays[table:]),
            attributes=format_attributes(attributes),
        )
        return Part(local, np.stack(columns, axis=1))
