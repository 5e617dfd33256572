"""Gives a kernel copies of its tables that hold true addresses. See Note [Tables of pointers].

The call has two more buffers than the launch's own. The *entries* are uploaded: for each word of
the tables an offset, and then for each the number of its buffer, or -1 if it is no address. The
*copy* is scratch memory: the tables, and then the true address of each of those buffers.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.kernel.parameters import Address
from torch_xla_triton.kernel.signature import POINTER_BYTES
from torch_xla_triton.launch import driver, plan
from torch_xla_triton.launch.buffers import Buffer, Buffers, Placement, Role
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.launch.tables.contents import Contents, Table
from torch_xla_triton.passes import batch
from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.attributes import Formatted, format_attributes
from torch_xla_triton.xla.custom_call import CustomCall

_POINTERS_AT_ONCE, _BLOCK = 32, 1024
# Each table's copy is aligned as its memory was, up to what a tensor descriptor needs.
_ALIGNMENT_WORDS = 16
_MAX_KEPT_BYTES = 256 << 10


@triton.jit
def _note_addresses(out, pointers):  # type: ignore[no-untyped-def]
    for i in tl.static_range(len(pointers)):
        tl.store(out + i, pointers[i].to(tl.int64))


@triton.jit
def _relocate(entries, copy, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    number = tl.load(entries + count + index, inside, other=-1)
    start = tl.load(copy + count + number, number >= 0, other=0)
    tl.store(copy + index, start + tl.load(entries + index, inside), inside)


class Step(NamedTuple):
    """A launch in a batch, with the batch's buffer for each of its operands and results."""

    call: CustomCall
    places: tuple[int, ...]


class Relocation:
    """The buffers and the outline of a launch that has tables."""

    def __init__(self, launch: Launch, contents: Contents) -> None:
        kernel, self._target = launch.kernel, launch.kernel.compiled.metadata.target
        self._count = 0
        first_word: dict[Table, int] = {}
        for table in contents.tables.values():
            first_word[table] = self._count
            self._count += triton.cdiv(table.words.size, _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS

        # An address that names another table has to name its copy.
        named = {start: n for start, n in contents.named.items() if start not in contents.tables}
        replaced = [leaf in contents.arguments for leaf in kernel.memory]
        others = [None if skip else t for t, skip in zip(launch.tensors, replaced, strict=True)]
        self.buffers = buffers = Buffers(launch._replace(tensors=others), list(named.values()))
        copy = len(buffers.placement.buffers) + 1
        targets = dict(zip(named, buffers.named_addresses, strict=True))
        for start in contents.named.keys() - named.keys():
            targets[start] = Address(copy, POINTER_BYTES * first_word[contents.tables[start]])

        addresses, integers = list(buffers.placement.addresses), []
        for leaf, table in contents.arguments.items():
            offset = POINTER_BYTES * first_word[table]
            if leaf.is_memory:
                tensor: Any = launch.tensors[index := kernel.memory.index(leaf)]
                addresses[index] = Address(copy, offset + tensor.storage_offset() * tensor.itemsize)
            else:
                integers.append((kernel.scalars.index(leaf), Address(copy, offset)))

        # The buffers whose true addresses are needed.
        self._noted = tuple(sorted({address.buffer for address in targets.values() if address}))
        data = self._entries(first_word, targets).tobytes()
        entries = (_uploaded if len(data) <= _MAX_KEPT_BYTES else _upload)(data, launch.place)
        notes = triton.cdiv(len(self._noted), _POINTERS_AT_ONCE) * _POINTERS_AT_ONCE
        added = (
            Buffer(Array(tuple(entries.shape), entries.dtype), Role.READ),
            Buffer(Array((POINTER_BYTES * (self._count + notes),), torch.uint8), Role.NEW),
        )
        buffers.tensors.append(entries)
        buffers.placement = Placement((*buffers.placement.buffers, *added), tuple(addresses))
        self.outline = plan.Outline.of(launch, buffers)._replace(relocated=tuple(integers))

    def _entries(
        self, first_word: dict[Table, int], targets: dict[int, Address | None]
    ) -> np.ndarray:
        number_of = {buffer: number for number, buffer in enumerate(self._noted)}
        starts = sorted(targets)
        # A memory with no elements has no buffer, and its address becomes a null pointer.
        places = map(targets.get, starts)
        found = [(number_of[a.buffer], a.byte_offset) if a else (-1, 0) for a in places]
        numbers, offsets = np.array(found, np.int64).T

        entries = np.full((2, self._count), -1, np.int64)
        for table, first in first_word.items():
            entries[0, first : first + table.words.size] = table.words
            which = np.searchsorted(starts, table.starts)
            entries[0, first + table.positions] += offsets[which] - table.starts
            entries[1, first + table.positions] = numbers[which]
        return entries

    def steps(self, launch: plan.Plan) -> list[Step]:
        """The last one is the user's kernel."""
        return _steps(launch, self._noted, self._count, self._target)

    def call(self, launch: plan.Plan) -> CustomCall:
        """Takes and gives what `launch.call` would."""
        return _call(launch, self._noted, self._count, self._target)


def _upload(entries: bytes, place: torch.device) -> torch.Tensor:
    # As int32, which no setting of torch_xla narrows.
    return xlac.upload(torch.from_numpy(np.frombuffer(entries, np.int32).copy()), place)


# Most steps have the entries of the step before, even if their tensors are new.
_uploaded = functools.lru_cache(maxsize=256)(_upload)


@functools.lru_cache(maxsize=1024)
def _call(launch: plan.Plan, noted: tuple[int, ...], count: int, target: Any) -> CustomCall:
    return as_batch(launch.call, _steps(launch, noted, count, target))


def _steps(launch: plan.Plan, noted: tuple[int, ...], count: int, target: Any) -> list[Step]:
    call = launch.call
    arrays = *call.operands, *call.results
    # A buffer that is written is addressed as a result.
    place = {buffer: i for i, buffer in enumerate(launch.inputs)}
    place |= {buffer: len(call.operands) + i for i, buffer in enumerate(launch.outputs)}
    entries, copy = place[launch.inputs[-1]], place[launch.outputs[-1]]

    steps = []
    note = own_kernel(_note_addresses, target, "*i64", ("*u8",) * _POINTERS_AT_ONCE)
    for first in range(0, len(noted), _POINTERS_AT_ONCE):
        pointers: list[Address | None] = [None] * _POINTERS_AT_ONCE
        for i, buffer in enumerate(noted[first : first + _POINTERS_AT_ONCE]):
            pointers[i] = Address(place[buffer], 0)
        out = Address(copy, POINTER_BYTES * (count + first))
        steps.append(own_step(note, 1, arrays, copy, [out, *pointers]))
    relocate = own_kernel(_relocate, target, "*i64", "*i64", "i32", BLOCK=_BLOCK)
    both = Address(entries, 0), Address(copy, 0)
    steps.append(own_step(relocate, triton.cdiv(count, _BLOCK), arrays, copy, both, [count]))
    return [*steps, Step(call, tuple(range(len(arrays))))]


@functools.cache
def own_kernel(function: Any, target: Any, *types: Any, **constants: int) -> Kernel:
    declared = (*types, *["constexpr"] * len(constants))
    source = ASTSource(function, dict(zip(function.arg_names, declared, strict=True)), constants)
    with driver.answering_for_xla():
        return Kernel.of(triton.compile(source, target))


def own_step(
    kernel: Kernel,
    programs: int,
    arrays: Sequence[Array],
    written: int,
    pointers: Sequence[Address | None],
    scalars: Sequence[int] = (),
) -> Step:
    """`written` and `pointers` number the batch's buffers, which are `arrays`."""
    places = [*dict.fromkeys(p.buffer for p in pointers if p and p.buffer != written), written]
    buffers = tuple(Buffer(arrays[i], Role.NEW if i == written else Role.READ) for i in places)
    addresses = tuple(p and Address(places.index(p.buffer), p.byte_offset) for p in pointers)
    outline = plan.Outline((programs, 1, 1), Placement(buffers, addresses), ())
    return Step(plan.build(kernel.binary(frozenset()), outline, scalars).call, tuple(places))


def as_batch(whole: CustomCall, steps: Sequence[Step]) -> CustomCall:
    """The call that runs `steps` in order, and has the operands and results of `whole`."""
    calls = {str(number): Formatted(step.call.attributes) for number, step in enumerate(steps)}
    words = [
        word
        for number, (call, places) in enumerate(steps)
        for word in (number, len(call.operands), len(call.results), *places)
    ]
    aliases = [(operand, len(whole.operands) + result) for operand, result in whole.aliases]
    attributes = {
        "key": hashlib.sha256(repr((calls, words)).encode()).hexdigest(),
        "calls": calls,
        "steps": words,
        "aliases": np.array(aliases, np.int64).ravel(),
    }
    return replace(whole, target=batch.TARGET, attributes=format_attributes(attributes))
