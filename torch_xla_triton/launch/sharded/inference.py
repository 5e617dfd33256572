"""Asks XLA how it will shard the buffers of a program's launches.

XLA settles shardings while it compiles, and only the CUDA plugin lets a custom call take part. So a
*sketch* of the program is compiled first. There, a launch that can be split is ordinary HLO: the
buffers that follow are summed to a *link* of one number for each range, from which the results are
made. Shardings pass through that as they should through the launch. The sketch's results are
the links, whose shardings XLA reports.

Each result is masked by a constant that XLA can only see after it has partitioned the program. All
the work is then dead, and the costly part of compiling is left out.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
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
    questions: Mapping[int, Question],
    local: Collection[int],
    rehearsal: _C.Rehearsal,
    new_ids: Iterator[int],
) -> Answers:
    """`module` has been flattened. `local` are the values in its entry that are shards already."""
    devices = proto.CompileOptions.FromString(rehearsal.options).build.partitions
    adder, scalar = Body(new_ids), array(torch.float32)
    adder.add("add", scalar, adder.parameter(scalar), adder.parameter(scalar))
    computations = {each.id: each for each in (*module.computations, adder.computation("sum"))}
    sketch = _Sketch(new_ids, _Shared(questions, computations, [*computations][-1], devices))
    entry = module.computations[-1]
    sketch.follow(entry.instructions)

    # Annotations further on can decide a launch's sharding, so they must not be dead yet.
    root = next(each for each in entry.instructions if each.id == entry.root_id)
    outputs = root.operand_ids if root.opcode == "tuple" else [root.id]
    alive = sketch.add("custom-call", scalar, custom_call_target="unused")
    alive.operand_ids.extend(each for each in outputs if each not in local)
    root = sketch.tuple([*map(sketch.masked, [*sketch.asked.values(), alive])])

    whole = inlining.with_computations(module, [*computations.values(), sketch.computation("main")])
    whole.name = "sketch_of_shardings"
    whole.ClearField("input_output_alias")
    whole.ClearField("buffer_donor")
    whole.host_program_shape.result.CopyFrom(root.shape)
    optimized = proto.ModuleWithConfig.FromString(rehearsal.optimize(whole.SerializeToString()))
    shardings = optimized.module.result_sharding.items
    return {
        key: tiling.devices_of(sharding, len(value.shape.dimensions))
        for (key, value), sharding in zip(sketch.asked.items(), shardings, strict=False)
    }


class _Shared(NamedTuple):
    """What the sketches of all computations have in common."""

    questions: Mapping[int, Question]
    # By id, each after those that it calls.
    computations: dict[int, Any]
    adder_id: int
    devices: int


class _Sketch(Body):
    """The sketch of one computation."""

    def __init__(self, new_ids: Iterator[int], shared: _Shared) -> None:
        super().__init__(new_ids)
        self._shared = shared
        # The values whose shardings are the answers.
        self.asked: dict[tuple[int, int], Any] = {}

    def follow(self, instructions: Sequence[Any]) -> None:
        by_id = {each.id: each for each in instructions}
        for each in instructions:
            launch, split, watched = self._shared.questions.get(each.id, (None, None, ()))
            operands = [by_id[operand] for operand in each.operand_ids]
            for position in watched:
                self.asked[each.id, position] = self._corner(operands[position])
            if launch and split:
                self.asked[each.id, LINK] = self._launch(each, operands, launch, split)
            elif each.opcode == "while" and each.shape.tuple_shapes:
                self._loop(each, operands[0])
            else:
                self.instructions.append(each)

    def _loop(self, loop: Any, start: Any) -> None:
        """What is asked inside a loop leaves it as further items of its state."""
        computations, count = self._shared.computations, len(loop.shape.tuple_shapes)
        step, condition = (computations[each] for each in loop.called_computation_ids)
        inner = _Sketch(self.new_ids, self._shared)
        inner.follow(step.instructions)
        if not inner.asked:
            self.instructions.append(loop)
            return

        def items(body: Body, state: Any) -> list[Any]:
            return [body.item(state, index) for index in range(count)]

        blanks = [self._spread(self._hidden(), value.shape) for value in inner.asked.values()]
        start = self.tuple([*items(self, start), *blanks])
        longer = Body(self.new_ids)
        state = longer.parameter(start.shape)
        for each in inner.instructions:
            if each.opcode == "parameter":
                take_place_of(longer, each, items(longer, state))
            else:
                longer.instructions.append(each)
        root = next(each for each in step.instructions if each.id == step.root_id)
        longer.tuple([*items(longer, root), *inner.asked.values()])
        test = Body(self.new_ids)
        test.call(condition, test.tuple(items(test, test.parameter(start.shape))))

        new = {each.id: each for each in (longer.computation("step"), test.computation("test"))}
        computations |= new
        end = self.add("while", start.shape, start, called_computation_ids=list(new))
        self.asked |= {key: self.item(end, index) for index, key in enumerate(inner.asked, count)}
        take_place_of(self, loop, items(self, end))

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
        fields = {
            "dimensions": range(kept, len(sizes)),
            "called_computation_ids": [self._shared.adder_id],
        }
        return self._floats("reduce", sizes[:kept], value, zero, **fields)

    def _launch(self, call: Any, operands: list[Any], launch: WholeLaunch, split: Split) -> Any:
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
        value = self._floats("reshape", sizes[:outer], self._widened(link, rows))
        value = self._widened(value, sizes)
        return self._floats("transpose", buffer.shape, value, dimensions=np.argsort(order).tolist())

    def _widened(self, value: Any, sizes: Sequence[int]) -> Any:
        """With further dimensions at its end.

        XLA passes a sharding through a broadcast last of all, when the products that follow have
        taken those of their weights. So this pads.
        """
        start = [*value.shape.dimensions, *[1] * (len(sizes) - len(value.shape.dimensions))]
        sides = [{"high": size - own} for size, own in zip(sizes, start, strict=True)]
        value, zero = self._floats("reshape", start, value), self.full(0, torch.float32)
        return self._floats("pad", sizes, value, zero, padding={"sides": sides})

    def _corner(self, value: Any) -> Any:
        """A small part, which is sharded as `value` is. XLA reports no uneven sharding."""
        sizes = [min(size, self._shared.devices) for size in value.shape.dimensions]
        slices = [{"start": 0, "limit": size, "stride": 1} for size in sizes]
        return self._floats("slice", sizes, self._as_floats(value), slices=slices)

    def _hidden(self) -> Any:
        """False, as XLA finds only after partitioning.

        Each is made differently. If XLA merged two, a sharding would pass between their users.
        """
        number = tiling.annotated(
            self, self.full(next(self.new_ids), torch.int64), tiling.REPLICATED
        )
        return self.compare(number, "EQ", self.full(-1, torch.int64))

    def _spread(self, flag: Any, shape: Any) -> Any:
        flags = self.add("broadcast", array(torch.bool, *shape.dimensions), flag)
        return self.add("convert", shape, flags)

    def masked(self, value: Any) -> Any:
        shape = array(torch.bool, *value.shape.dimensions)
        mask = self.add("broadcast", shape, self._hidden())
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
