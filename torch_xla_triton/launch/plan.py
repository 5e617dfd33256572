"""A launch as a custom call: plain data, built once and applied to any tensors that fit it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_xla_triton.kernel import parameters
from torch_xla_triton.kernel.compiled import GRID, Binary
from torch_xla_triton.kernel.parameters import Address, DescriptorFields
from torch_xla_triton.launch import device
from torch_xla_triton.launch.buffers import Buffers, Placement, Role
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.passes.batching import KERNEL_CALL
from torch_xla_triton.runtime import backend
from torch_xla_triton.xla import counters, xlac
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.attributes import format_attributes
from torch_xla_triton.xla.custom_call import CustomCall

_WORD_BYTES = 8
_CACHE_FILLER = Array((128 << 20,), torch.uint8)
_ONE_BYTE = Array((1,), torch.uint8)


class Outline(NamedTuple):
    """Everything about a launch except its kernel, its scalars and its tensors' contents."""

    grid: device.Grid
    placement: Placement
    descriptors: tuple[DescriptorFields, ...]
    # The pointers whose offsets come from memory. Their addresses here are their buffers' starts.
    moving: frozenset[int] = frozenset()
    # The scalars that are addresses, by their positions, and where the true ones are loaded from.
    # See Note [Tables of pointers].
    relocated: tuple[tuple[int, Address], ...] = ()

    @staticmethod
    def of(launch: Launch, buffers: Buffers) -> "Outline":
        return Outline(launch.grid, buffers.placement, launch.descriptors)

    def without_offsets(self, moving: frozenset[int]) -> "Outline":
        addresses = tuple(
            Address(address.buffer, 0) if address and index in moving else address
            for index, address in enumerate(self.placement.addresses)
        )
        return self._replace(placement=self.placement._replace(addresses=addresses), moving=moving)


@dataclass(frozen=True)
class Plan:
    call: CustomCall
    # The buffers that are the call's operands, and those that are its first results.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # Positions in `kernel.scalars` of those that come in one more operand.
    runtime_scalars: tuple[int, ...]
    # Positions in `kernel.memory` of the pointers whose offsets follow them there.
    runtime_offsets: tuple[int, ...]

    def as_trial(self) -> CustomCall:
        """The call that times this launch, on copies. Its last result is the time."""
        return replace(
            self.call,
            target="triton_kernel_trial",
            results=(*self.call.results, _CACHE_FILLER, Array((1,), torch.float32)),
            aliases=(),
        )

    def operands(
        self, launch: Launch, buffers: Buffers, scalars: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        """`scalars` takes the place of the launch's own values of `runtime_scalars`."""
        inputs = [buffers.tensors[buffer] for buffer in self.inputs]
        if words := self.words(launch, buffers):
            inputs.append(scalar_operand(words, launch.place) if scalars is None else scalars)
        if inputs:
            return inputs
        # The call's anchor: see `CustomCall`.
        if self.outputs:
            return [buffers.tensors[self.outputs[0]]]
        return [torch.empty(1, dtype=torch.uint8, device=launch.place)]

    def words(self, launch: Launch, buffers: Buffers) -> list[int]:
        """What the kernel loads from its last operand."""
        addresses: Any = buffers.placement.addresses
        scalars = [launch.scalars[position] for position in self.runtime_scalars]
        return scalars + [addresses[position].byte_offset for position in self.runtime_offsets]


def scalar_operand(bits: Sequence[int], place: torch.device) -> torch.Tensor:
    # As int32, which no setting of torch_xla narrows.
    return xlac.upload(torch.from_numpy(np.array(bits, np.int64).view(np.int32)), place)


def build(binary: Binary, outline: Outline, scalars: Sequence[int]) -> Plan:
    kernel, buffers = binary.kernel, outline.placement.buffers
    device.load(binary)
    if kernel.cooperative:
        device.check_cooperative_grid(binary, outline.grid)
    if any(fields.round_to_tf32 for fields in outline.descriptors) and not backend.current().on_gpu:
        raise NotImplementedError(kernel.describe("needs the GPU back end for round_f32_to_tf32."))
    counters.add("TritonLaunchLowerings")

    inputs = [index for index, buffer in enumerate(buffers) if buffer.role is not Role.NEW]
    outputs = [index for index, buffer in enumerate(buffers) if buffer.role is not Role.READ]
    operands = [buffers[index].array for index in inputs]
    results = [buffers[index].array for index in outputs]
    runtime = [i for i, leaf in enumerate(kernel.scalars) if leaf.path in binary.indirect]
    if relocated := dict(outline.relocated):
        runtime = [i for i in runtime if i not in relocated]
    # The true grid follows those scalars, as three more words, and then the offsets that move.
    loads_grid, moving = GRID in binary.indirect, kernel.moving(binary.indirect)
    first_offset = len(runtime) + 3 * loads_grid
    if first_offset or moving:
        operands.append(Array((2 * (first_offset + len(moving)),), torch.int32))
    # A kernel that only prints still needs a result, or torch_xla would have no node for it.
    results = results or [_ONE_BYTE]
    scratch = None
    if kernel.scratch_bytes_per_program:
        scratch = Address(len(operands) + len(results), 0)
        results.append(
            Array((kernel.scratch_bytes_per_program * math.prod(outline.grid),), torch.uint8)
        )

    # A buffer that is written is addressed as a result.
    position = {index: i for i, index in enumerate(inputs)}
    position |= {index: len(operands) + i for i, index in enumerate(outputs)}
    addresses = [
        a and Address(position[a.buffer], a.byte_offset) for a in outline.placement.addresses
    ]
    slots = {i: Address(len(inputs), _WORD_BYTES * slot) for slot, i in enumerate(runtime)}
    slots |= {i: Address(position[a.buffer], a.byte_offset) for i, a in relocated.items()}
    words = _records(binary, outline, addresses, scalars, slots)
    words += parameters.pointer_record(scratch) + parameters.pointer_record(None)
    if loads_grid:
        words += parameters.pointer_record(Address(len(inputs), _WORD_BYTES * len(runtime)))
    for slot in range(first_offset, first_offset + len(moving)):
        words += parameters.pointer_record(Address(len(inputs), _WORD_BYTES * slot))

    aliases = tuple((inputs.index(index), i) for i, index in enumerate(outputs) if index in inputs)
    attributes = {
        "name": kernel.name,
        "digest": binary.digest,
        "grid": outline.grid,
        "parameters": words,
        "aliases": np.array([(i, len(operands) + j) for i, j in aliases], np.int64).ravel(),
    }
    call = CustomCall(
        target=KERNEL_CALL,
        name=kernel.name,
        operands=tuple(operands),
        results=tuple(results),
        attributes=format_attributes(attributes),
        aliases=aliases,
        has_side_effect=kernel.access.has_effects,
        anchor=None if operands else results[0],
    )
    return Plan(call, tuple(inputs), tuple(outputs), tuple(runtime), tuple(moving))


def _records(
    binary: Binary,
    outline: Outline,
    addresses: Sequence[Address | None],
    scalars: Sequence[int],
    slots: dict[int, Address],
) -> list[int]:
    kernel = binary.kernel
    descriptors = iter(outline.descriptors)
    records = {}
    for leaf, address in zip(kernel.memory, addresses, strict=True):
        if not leaf.is_descriptor:
            records[leaf] = parameters.pointer_record(address)
            continue
        if address is None or address.byte_offset % 16:
            raise ValueError(
                kernel.describe("must start on a 16-byte boundary, and not be empty.", leaf)
            )
        records[leaf] = parameters.descriptor_records(leaf, address, next(descriptors))
    for i, (leaf, bits) in enumerate(zip(kernel.scalars, scalars, strict=True)):
        by_value = parameters.scalar_record(leaf.sizes[0], bits)
        records[leaf] = parameters.pointer_record(slots[i]) if i in slots else by_value
    return [word for leaf in kernel.leaves for word in records[leaf]]
