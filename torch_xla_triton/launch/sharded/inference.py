"""Asks XLA how it will shard the buffers of a program's launches.

XLA settles shardings while it compiles, and only the CUDA plugin lets a custom call take part. So a
*sketch* of the program is compiled first. There, a launch that can be split is ordinary HLO: the
buffers that follow are summed to a *link* of one number for each range, from which the results are
broadcast. Shardings pass through that as they should through the launch. The sketch's results are
the links, whose shardings XLA reports.

Each result is masked by a constant that XLA can only see after it has partitioned the program. All
the work is then dead, and the costly part of compiling is left out.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_xla_triton import _C
from torch_xla_triton.launch.sharded.calls import Split, WholeLaunch
from torch_xla_triton.passes import inlining
from torch_xla_triton.xla import proto, tiling
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.building import Body, array


class Question(NamedTuple):
    launch: WholeLaunch
    split: Split | None
    # The operands whose own shardings are wanted too.
    watched: Sequence[int]


# As `tiling.devices_of` gives them, by a launch's id and an operand's position, or `LINK`.
Answers = dict[tuple[int, int], np.ndarray | None]
LINK = -1


def ask(
    module: Any,
    instructions: list[Any],
    results: list[Any],
    questions: Mapping[int, Question],
    rehearsal: _C.Rehearsal,
    new_ids: Iterator[int],
) -> Answers:
    """`instructions` are the entry's, of which `results` are to be kept alive."""
    devices = proto.CompileOptions.FromString(rehearsal.options).build.partitions
    sketch, by_id = _Sketch(new_ids), {each.id: each for each in instructions}
    asked: dict[tuple[int, int], Any] = {}
    for each in instructions:
        launch, split, watched = questions.get(each.id, (None, None, ()))
        operands = [by_id[operand] for operand in each.operand_ids]
        for position in watched:
            asked[each.id, position] = sketch.corner(operands[position], devices)
        if launch and split:
            asked[each.id, LINK] = sketch.launch(each, operands, launch, split)
        else:
            sketch.instructions.append(each)
    # Annotations further on can decide a launch's sharding, so they must not be dead yet.
    alive = sketch.add("custom-call", array(torch.float32), *results, custom_call_target="unused")
    root = sketch.tuple([*map(sketch.masked, [*asked.values(), alive])])

    copy = proto.Module()
    copy.CopyFrom(module)
    copy.name = "sketch_of_shardings"
    copy.ClearField("input_output_alias")
    copy.ClearField("buffer_donor")
    inlining.replace_entry(copy, sketch.instructions, root.id, [sketch.adder])
    for signature in copy.host_program_shape, inlining.entry_of(copy).program_shape:
        signature.result.CopyFrom(root.shape)
    optimized = proto.ModuleWithConfig.FromString(rehearsal.optimize(copy.SerializeToString()))
    shardings = optimized.module.result_sharding.items
    return {
        key: tiling.devices_of(sharding, len(value.shape.dimensions))
        for (key, value), sharding in zip(asked.items(), shardings, strict=False)
    }


class _Sketch(Body):
    def __init__(self, new_ids: Iterator[int]) -> None:
        super().__init__(new_ids)
        adder, scalar = Body(new_ids), array(torch.float32)
        adder.add("add", scalar, adder.parameter(scalar), adder.parameter(scalar))
        self.adder = adder.computation("sum")

    def _floats(self, opcode: str, sizes: Sequence[int], *operands: Any, **fields: Any) -> Any:
        return self.add(opcode, array(torch.float32, *sizes), *operands, **fields)

    def _as_floats(self, value: Any) -> Any:
        dtype, sizes = Array.from_proto(value.shape).dtype, value.shape.dimensions
        if dtype.is_complex:
            value = self.add("real", array(dtype.to_real(), *sizes), value)
        return self._floats("convert", sizes, value)

    def _summed(self, value: Any, kept: int) -> Any:
        """Over all but its first `kept` dimensions."""
        sizes, zero = value.shape.dimensions, self.full(0, torch.float32)
        fields = {"dimensions": range(kept, len(sizes)), "called_computation_ids": [self.adder.id]}
        return self._floats("reduce", sizes[:kept], value, zero, **fields)

    def launch(self, call: Any, operands: list[Any], launch: WholeLaunch, split: Split) -> Any:
        """Adds what takes the place of `call`, and returns its link."""
        link = self.full(0, torch.float32, split.ranges)
        for position, operand in enumerate(operands):
            if position in split.following:
                sums = self._to_link(operand, launch.arrays[position], split.ranges)
                link = self._floats("add", [split.ranges], link, sums)
        results = []
        for position, result in enumerate(launch.call.results, len(operands)):
            if position in split.following:
                value = self._from_link(link, result, split.ranges)
            else:
                value = self.full(0, torch.float32, *result.shape)
            results.append(self.add("convert", result.to_proto(), value))
        take_place_of(self, call, results)
        return link

    def _to_link(self, value: Any, buffer: Array, count: int) -> Any:
        order, sizes, outer = _outer_dimensions(buffer, count)
        value = self._floats("transpose", sizes, self._as_floats(value), dimensions=order)
        rows = [count, math.prod(sizes[:outer]) // count]
        return self._summed(self._floats("reshape", rows, self._summed(value, outer)), 1)

    def _from_link(self, link: Any, buffer: Array, count: int) -> Any:
        order, sizes, outer = _outer_dimensions(buffer, count)
        rows = [count, math.prod(sizes[:outer]) // count]
        value = self._floats("broadcast", rows, link, dimensions=[0])
        value = self._floats("reshape", sizes[:outer], value)
        value = self._floats("broadcast", sizes, value, dimensions=range(outer))
        return self._floats("transpose", buffer.shape, value, dimensions=np.argsort(order).tolist())

    def corner(self, value: Any, devices: int) -> Any:
        """A small part, which is sharded as `value` is. XLA reports no uneven sharding."""
        sizes = [min(size, devices) for size in value.shape.dimensions]
        slices = [{"start": 0, "limit": size, "stride": 1} for size in sizes]
        return self._floats("slice", sizes, self._as_floats(value), slices=slices)

    def masked(self, value: Any) -> Any:
        # Each has its own mask. One that two results shared would pass a sharding between them.
        hidden = tiling.annotated(self, self.full(value.id, torch.int64), tiling.REPLICATED)
        shape = array(torch.bool, *value.shape.dimensions)
        mask = self.add("broadcast", shape, self.compare(hidden, "EQ", self.full(-1, torch.int64)))
        return self.add("and", shape, self.add("convert", shape, value), mask)


def _outer_dimensions(buffer: Array, count: int) -> tuple[Sequence[int], list[int], int]:
    """Its order and sizes in memory, and how many of those dimensions `count` runs cut through."""
    order = tiling.memory_order(buffer)
    sizes = [buffer.shape[dimension] for dimension in order]
    outer = next(n for n in range(len(sizes) + 1) if math.prod(sizes[:n]) % count == 0)
    return order, sizes, outer


def take_place_of(body: Body, call: Any, results: list[Any]) -> None:
    """Gives `results` the id of `call`, and any sharding that it was marked with."""
    fields = {"id": call.id, "sharding": call.sharding if call.HasField("sharding") else None}
    if call.shape.tuple_shapes:
        body.tuple(results, **fields)
    elif call.HasField("sharding"):
        body.add("custom-call", call.shape, *results, custom_call_target="Sharding", **fields)
    else:
        body.add("copy", call.shape, *results, **fields)
