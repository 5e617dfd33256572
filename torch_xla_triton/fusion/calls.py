"""A kernel's custom call, and the instructions that finish its reductions across rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_xla_triton.fusion import indices, operations
from torch_xla_triton.fusion.binaries import ALIGNMENT, Recipe, binary_of
from torch_xla_triton.fusion.graph import Value
from torch_xla_triton.fusion.groups import Space
from torch_xla_triton.fusion.roles import Roles
from torch_xla_triton.fusion.source import Source
from torch_xla_triton.fusion.tiling import Tiling
from torch_xla_triton.kernel.parameters import Address
from torch_xla_triton.launch import plan
from torch_xla_triton.launch.buffers import Buffer, Placement, Role
from torch_xla_triton.xla import counters
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.building import Body, array


class Call:
    def __init__(self, source: Source, space: Space, tiling: Tiling, roles: Roles) -> None:
        self._source, self._roles = source, roles
        self._space, self._counts = space, tiling.counts(space)
        self._scalars = space.rows, self._counts.rows, tiling.steps
        # The partial results of a kind of reduction share a buffer, so one kernel finishes them.
        self._sums: dict[tuple[str, torch.dtype], list[Value]] = {}
        for each in source.sums:
            self._sums.setdefault((each.step.kind, each.dtype), []).append(each)
        self.operands = list(dict.fromkeys(value for value, _ in source.reads))
        self.results = [*source.writes, *(each for sums in self._sums.values() for each in sums)]
        self.elements, self.can_overwrite = math.prod(space), source.can_overwrite()
        # For some results, the operand whose buffer they take.
        self.reused: dict[Value, Value] = {}
        buffers, addresses = self.placement()
        pointers = [
            (f"*{operations.TYPES[buffers[buffer].array.dtype][0]}", offset % ALIGNMENT == 0)
            for buffer, offset in filter(None, addresses)
        ]
        scalars = ("i32", space.rows % ALIGNMENT == 0), ("i32", False), ("i32", False)
        self.recipe = Recipe(source.text(), (*pointers, *scalars), tiling.warps)

    def placement(self) -> Placement:
        buffers, places = list[Buffer](), dict[Value, Address]()
        for each in [*self.operands, *(v for v in self._source.writes if v not in self.reused)]:
            role = Role.READ if each in self.operands else Role.NEW
            order = indices.order_of(self._roles[each].strides)
            places[each] = Address(len(buffers), 0)
            role = Role.UPDATED if each in self.reused.values() else role
            buffers.append(Buffer(Array(each.sizes, each.dtype, order), role))
        places |= {result: places[operand] for result, operand in self.reused.items()}
        for (_, dtype), sums in self._sums.items():
            parts = Array((len(sums), *self._counts[:2], self._space.columns), dtype)
            for number, each in enumerate(sums):
                places[each] = Address(len(buffers), number * parts.byte_count // len(sums))
            buffers.append(Buffer(parts, Role.NEW))
        reads = [Address(places[v].buffer, at * v.dtype.itemsize) for v, at in self._source.reads]
        writes = [places[each] for each in (*self._source.writes, *self._source.sums)]
        return Placement(tuple(buffers), (*reads, *writes))

    def add_to(self, body: list[Any], operands: list[Any], new_ids: Iterator[int]) -> list[Any]:
        """Appends its instructions, and gives that of each result."""
        counters.add("TritonFusedKernels")
        outline = plan.Outline((math.prod(self._counts), 1, 1), self.placement(), ())
        call = plan.build(binary_of(self.recipe), outline, self._scalars).call
        whole = call.instruction(next(new_ids), [each.id for each in operands], as_tuple=True)
        new = Body(new_ids)
        outputs = (new.item(whole, number) for number in range(len(call.results)))
        updated = {each: next(outputs) for each in self.operands if each in self.reused.values()}
        results = []
        for each in self._source.writes:
            if operand := self.reused.get(each):
                order = indices.order_of(self._roles[operand].strides)
                results.append(self._as(each, new, _transposed(new, updated[operand], order)))
            else:
                results.append(next(outputs))
        for parts, sums in zip(outputs, self._sums.values(), strict=True):
            results += self._finish(new, parts, sums)
        body += [whole, *new.instructions]
        return results

    def _as(self, value: Value, body: Body, memory: Any) -> Any:
        """`memory` has the value's elements, in the order of its strides."""
        order = indices.order_of(self._roles[value].strides)
        shape = array(value.dtype, *(value.sizes[each] for each in order))
        back = [order.index(each) for each in range(len(order))]
        return _transposed(body, body.add("reshape", shape, memory), back)

    def _finish(self, body: Body, parts: Any, sums: list[Value]) -> Iterator[Any]:
        (blocks, rows, columns), dtype = self._space, sums[0].dtype
        joiner = {"called_computation_ids": sums[0].step.instruction.called_computation_ids}

        def reduce(operand: Any, first: float, *dimensions: int) -> Any:
            sizes = [s for d, s in enumerate(operand.shape.dimensions) if d not in dimensions]
            start = body.add("convert", array(dtype), body.full(first, torch.float32))
            shape = array(dtype, *sizes)
            return body.add("reduce", shape, operand, start, dimensions=dimensions, **joiner)

        totals = reduce(parts, operations.REDUCTIONS[sums[0].step.kind][0], 2)
        for number, value in enumerate(sums):
            run = self._roles[value].run
            assert run is not None and value.operands[1].number is not None
            bounds = (number, number + 1), (0, blocks), (0, columns)
            slices = [{"start": start, "limit": limit, "stride": 1} for start, limit in bounds]
            own = body.add("slice", array(dtype, 1, blocks, columns), totals, slices=slices)
            # A reduction may also join blocks, or columns.
            joined = run.span // (rows * columns)
            sizes = blocks // joined, joined * columns // run.step, run.step
            own = body.add("reshape", array(dtype, *sizes), own)
            yield self._as(value, body, reduce(own, value.operands[1].number, 1))


def _transposed(body: Body, operand: Any, order: Sequence[int]) -> Any:
    given = Array.from_proto(operand.shape)
    shape = array(given.dtype, *(given.shape[each] for each in order))
    return body.add("transpose", shape, operand, dimensions=order)
