"""A run of small launches as one custom call, whose buffers they share.

Values are the ids of HLO instructions. csrc/ffi/batch.h describes the call's attributes.
"""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torch_xla_triton.xla import proto
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.attributes import Formatted, format_attributes
from torch_xla_triton.xla.custom_call import CustomCall

TARGET = "triton_kernel_batch"

# Batches are kept short so that the GPU can run one while the host prepares the next.
_MAX_LAUNCHES = 128
# XLA cannot reuse a batch's buffers until all of it has run, so this bounds the extra memory.
_MAX_BYTES = 32 << 20


class Member(NamedTuple):
    """A launch that a batch can hold, with the values that it takes and makes."""

    call: CustomCall
    operands: tuple[int, ...]
    results: tuple[int, ...]


@dataclass(eq=False)
class _Slot:
    """One of the batch's buffers. Several values may use it in turn."""

    array: Array
    # What it holds after the launches so far.
    value: int
    # The value from outside the batch that it starts with.
    source: int | None
    is_written: bool = False


class Batch:
    """`uses` counts each value's users, and goes down as launches are added."""

    def __init__(self, uses: Counter[int]) -> None:
        self.launches: list[Member] = []
        self._uses = uses
        self._buffers: list[_Slot] = []
        self._steps: list[list[_Slot]] = []
        # A value stays listed after it is overwritten. The buffer's `value` then differs from it.
        self._buffer_of: dict[int, _Slot] = {}
        self._free: defaultdict[Array, list[_Slot]] = defaultdict(list)
        self._bytes = 0

    def produces(self, value: int) -> bool:
        buffer = self._buffer_of.get(value)
        return buffer is not None and buffer.source != value

    def accepts(self, launch: Member) -> bool:
        """False if the batch is full, or if `launch` would need a copy of a value.

        When a value is updated in place and its old contents are still needed, XLA inserts a copy.
        It can do that only between custom calls, so the batch has to end there.
        """
        known = [value for value in launch.operands if value in self._buffer_of]
        updated = [launch.operands[operand] for operand, _ in launch.call.aliases]
        return (
            len(self.launches) < _MAX_LAUNCHES
            and self._bytes < _MAX_BYTES
            and all(self._buffer_of[value].value == value for value in known)
            and all(self._uses[value] == 1 for value in updated if self.produces(value))
        )

    def add(self, launch: Member) -> None:
        call = launch.call
        step = [
            self._buffer_of.get(value) or self._allocate(array, value, source=value)
            for value, array in zip(launch.operands, call.operands, strict=True)
        ]
        updated = {result: step[operand] for operand, result in call.aliases}
        for result, (value, array) in enumerate(zip(launch.results, call.results, strict=True)):
            free = self._free[array]
            buffer = updated.get(result) or (free.pop() if free else self._allocate(array, value))
            buffer.value, buffer.is_written = value, True
            self._buffer_of[value] = buffer
            step.append(buffer)

        for value in launch.operands:
            self._uses[value] -= 1
        for buffer in dict.fromkeys(step):
            if buffer.is_written and not self._uses[buffer.value]:
                self._free[buffer.array].append(buffer)
        self._steps.append(step)
        self.launches.append(launch)

    def _allocate(self, array: Array, value: int, source: int | None = None) -> _Slot:
        buffer = self._buffer_of[value] = _Slot(array, value, source)
        self._buffers.append(buffer)
        self._bytes += array.byte_count
        return buffer

    def instructions(self, call_id: int) -> list[Any]:
        """The custom call, followed by its results, which keep the ids of the launches' results."""
        operands = [buffer for buffer in self._buffers if buffer.source is not None]
        results = [buffer for buffer in self._buffers if buffer.is_written]
        # A buffer that is written is addressed as a result.
        position = {buffer: i for i, buffer in enumerate([*operands, *results])}
        aliases = [(i, position[buffer]) for i, buffer in enumerate(operands) if buffer.is_written]
        call = CustomCall(
            target=TARGET,
            name=TARGET,
            operands=tuple(buffer.array for buffer in operands),
            results=tuple(buffer.array for buffer in results),
            attributes=self._attributes(call_id, position, aliases),
            aliases=tuple((operand, result - len(operands)) for operand, result in aliases),
        )
        sources = [buffer.source for buffer in operands if buffer.source is not None]
        elements = [
            proto.Instruction(
                name=f"element.{buffer.value}",
                id=buffer.value,
                opcode="get-tuple-element",
                shape=buffer.array.to_proto(),
                operand_ids=[call_id],
                tuple_index=index,
            )
            for index, buffer in enumerate(results)
        ]
        return [call.instruction(call_id, sources, as_tuple=True), *elements]

    def _attributes(
        self, call_id: int, position: dict[_Slot, int], aliases: list[tuple[int, int]]
    ) -> str:
        numbers: dict[str, int] = {}
        steps: list[int] = []
        for (call, _, _), buffers in zip(self.launches, self._steps, strict=True):
            number = numbers.setdefault(call.attributes, len(numbers))
            steps += (
                number,
                len(call.operands),
                len(call.results),
                *map(position.__getitem__, buffers),
            )
        return format_attributes(
            {
                # The handler keeps one CUDA graph for each key. Without the id, equal batches of
                # one program would share a graph, and keep overwriting its addresses.
                "key": hashlib.sha256(repr((call_id, numbers, steps)).encode()).hexdigest(),
                "calls": {str(number): Formatted(text) for text, number in numbers.items()},
                "steps": steps,
                "aliases": np.array(aliases, np.int64).ravel(),
            }
        )
