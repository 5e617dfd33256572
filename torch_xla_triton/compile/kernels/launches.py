"""A launch on the stand-in tensors of an FX trace, which becomes an operator in that graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from torch_xla_triton.compile.kernels import changing_scalars, operators, sized, traced
from torch_xla_triton.launch import intercept, sites, symbolic
from torch_xla_triton.launch.buffers import Buffers
from torch_xla_triton.launch.plan import Outline
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.tensors import geometry
from torch_xla_triton.xla import counters


def trace(launch: Launch, numbers: dict[symbolic.Path, symbolic.Symbolic]) -> None:
    """`numbers` are the scalars that follow from sizes. See Note [Sized launches]."""
    buffers = _TracedBuffers(launch)
    if not buffers.has_written:
        if launch.kernel.access.has_effects:
            raise NotImplementedError(
                launch.kernel.describe("writes nothing, so a compiled graph would drop it.")
            )
        return
    given = changing_scalars.current.get() or {}
    changing = {i: leaf for i, leaf in enumerate(launch.kernel.scalars) if leaf.name in given}
    packed = None
    if changing:
        types = " ".join(leaf.type for leaf in changing.values())
        values = [given[leaf.name] for leaf in changing.values()]
        packed = changing_scalars.pack(values, types, launch.place)
    counters.add("TritonLaunches")

    sizes = tree_leaves((launch.grid, buffers.placement))
    if symbolic.are_kept() and (numbers or any(map(symbolic.is_symbolic, sizes))):
        sized.trace(launch, buffers, numbers, list(changing), packed)
        return
    grid, placement = tree_map(symbolic.fixed, (launch.grid, buffers.placement))
    paths = frozenset(leaf.path for leaf in changing.values())
    plan = sites.constant_plan(launch, Outline(grid, placement, launch.descriptors), paths)
    results = operators.trace(plan.call, plan.operands(launch, buffers, packed))
    buffers.write_back(plan.outputs, results)


intercept.launcher.trace = trace


class _TracedBuffers(Buffers):
    """An FX graph has no layouts, so each buffer is a value with its dimensions in memory order."""

    def __init__(self, launch: Launch) -> None:
        self._blocks: list[torch.Tensor] = []
        super().__init__(launch)

    def write_back(self, outputs: Sequence[int], values: Sequence[torch.Tensor]) -> None:
        for buffer, value in zip(outputs, values, strict=False):
            traced.overwrite(self._blocks[buffer], value)

    def _place(self, aliases: dict[int, torch.Tensor]) -> None:
        blocks = [b for b in map(traced.dense_block, aliases.values()) if b is not None]
        block = max(blocks, key=lambda b: b.numel() * b.element_size(), default=None)
        whole = _Bytes(0, 0) if block is None else _bytes_of(block)
        byte_offsets = {}
        for index, tensor in aliases.items():
            part = _bytes_of(tensor)
            if part.start < whole.start or part.stop > whole.stop:
                block = None
            byte_offsets[index] = part.start - whole.start
            writer = self._kernel.describe("writes", self._kernel.memory[index])
            traced.note_use(tensor, writer if self._writes([index]) else None)
            if self._writes([index]) and traced.is_retyped(tensor):
                raise self._refusal(
                    index,
                    "is written in a compiled graph, and is a view as another dtype. Pass the"
                    " original, and cast the pointer in the kernel.",
                )

        if block is None:
            first = next(iter(aliases))
            if traced.is_recording():
                raise self._refusal(
                    first,
                    "is a view with gaps, and this tracer does not tell its base. Pass the base,"
                    " or a clone().",
                )
            block = aliases[first]  # Dynamo only works out shapes, for which any block will do.
        self._blocks.append(block)
        self._add(traced.in_memory_order(block), byte_offsets, traced.is_fresh(block))


class _Bytes(NamedTuple):
    """A range whose ends may be symbolic."""

    start: Any
    stop: Any


def _bytes_of(tensor: torch.Tensor) -> _Bytes:
    start, size = tensor.storage_offset(), tensor.element_size()
    return _Bytes(start * size, (start + geometry.span(tensor)) * size)
