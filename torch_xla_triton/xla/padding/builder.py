"""Writes the module that runs on padded arrays. See Note [Padded parts]."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from torch_xla_triton.xla import building, proto
from torch_xla_triton.xla.arrays import ELEMENT_TYPES
from torch_xla_triton.xla.padding.families import Size, Step, Unpaddable, arrays_in, name_of

PRED, S32, S64 = (ELEMENT_TYPES[each].number for each in (torch.bool, torch.int32, torch.int64))
MAX_POSITION = torch.iinfo(torch.int32).max
_LEAST_CAPACITY = 32


class Value(NamedTuple):
    """An instruction of the new module."""

    id: int
    # XLA's number for the type of its elements.
    type: int
    shape: tuple[int, ...]


def _shape(element_type: int, sizes: Sequence[int]) -> dict[str, Any]:
    return {
        "element_type": element_type,
        "dimensions": sizes,
        "is_dynamic_dimension": [False] * len(sizes),
        "layout": {"minor_to_major": range(len(sizes))[::-1], "tail_padding_alignment": 1},
    }


def _value(instruction: Any) -> Value:
    shape = instruction.shape
    return Value(instruction.id, shape.element_type, tuple(shape.dimensions))


def replaced(sizes: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


class Builder:
    """`rungs` is how many capacities there are after each power of two."""

    def __init__(self, original: Any, rungs: int) -> None:
        self._rungs, self._body = rungs, building.Body(proto.new_ids(original))
        self._computations = {each.id: each for each in original.computations}
        self._called: dict[int, Any] = {}
        # By symbol: the true size, and the capacity.
        self._capacities: dict[Hashable, tuple[int, int]] = {}
        self._shared: dict[Hashable, Value] = {}
        # The true values that the module reads from its first parameter.
        self.table: list[int] = []
        self._table = self.parameter(S32, [1])

    def capacity(self, size: int, proposal: int = 0) -> int:
        """A symbol keeps the first that it gets, which is `proposal` if that is enough."""
        if not isinstance(size, Size):
            return size
        if size.symbol not in self._capacities:
            # Such as `n - 1`, beside `n`.
            near = (room for true, room in self._capacities.values() if 0 <= true - size <= 1)
            chosen = proposal if proposal >= size else next(near, 0) or self._rounded_up(size)
            self._capacities[size.symbol] = int(size), chosen
        return self._capacities[size.symbol][1]

    def _rounded_up(self, size: int) -> int:
        size = max(size, _LEAST_CAPACITY)
        spacing = (1 << (size - 1).bit_length() - 1) // self._rungs
        return -(-size // spacing) * spacing

    def capacities(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.capacity, sizes))

    def add(
        self, opcode: str, element_type: int, shape: Sequence[int], *operands: Value, **fields: Any
    ) -> Value:
        return _value(self._body.add(opcode, _shape(element_type, shape), *operands, **fields))

    def copy(self, step: Step, operands: Sequence[Value]) -> tuple[Value, Any]:
        """The step's instruction at its capacities. The caller may still change its fields."""
        new, sizes = proto.Instruction(), iter(self.capacities(step.sizes))
        new.CopyFrom(step.instruction)
        for array in arrays_in(new.shape):
            array.dimensions[:] = [next(sizes) for _ in array.dimensions]
        self._keep(new.called_computation_ids)
        new.id = next(self._body.new_ids)
        new.name, new.operand_ids[:] = f"{new.opcode}.{new.id}", [each.id for each in operands]
        self._body.instructions.append(new)
        return _value(new), new

    def _keep(self, computation_ids: Sequence[int]) -> None:
        for own in computation_ids:
            if own not in self._called:
                for instruction in self._computations[own].instructions:
                    self._keep(instruction.called_computation_ids)
                self._called[own] = self._computations[own]

    def parameter(self, element_type: int, shape: Sequence[int]) -> Value:
        return _value(self._body.parameter(_shape(element_type, shape)))

    def finish(self, results: Sequence[Value]) -> bytes:
        self.table = self.table or [0]
        self._body.instructions[0].shape.dimensions[0] = len(self.table)
        shape = proto.tuple_shape([_shape(each.type, each.shape) for each in results])
        self._body.add("tuple", shape, *results)
        entry = self._body.computation("padded_part")
        return building.module_of([*self._called.values(), entry]).SerializeToString()

    def number(self, number: int) -> Value:
        """Its true value, as an int32 with no dimensions."""
        if abs(number) > MAX_POSITION:
            raise Unpaddable("positions beyond 32 bits")
        if (key := name_of(number)) in self._shared:
            return self._shared[key]
        if isinstance(number, Size):
            window = {"start": len(self.table), "limit": len(self.table) + 1, "stride": 1}
            value = self.reshape(self.add("slice", S32, [1], self._table, slices=[window]), [])
            self.table.append(int(number))
        else:
            value = self.add(
                "constant", S32, [], literal={"shape": _shape(S32, []), "s32s": [number]}
            )
        self._shared[key] = value
        return value

    def iota(self, count: int) -> Value:
        if count > MAX_POSITION:
            raise Unpaddable("positions beyond 32 bits")
        return self.add("iota", S32, [count], dimensions=[0])

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.add("reshape", x.type, shape, x)

    def convert(self, x: Value, element_type: int) -> Value:
        return x if x.type == element_type else self.add("convert", element_type, x.shape, x)

    def spread(self, x: Value, shape: Sequence[int], *axes: int) -> Value:
        """`axes` are where the dimensions of `x` go."""
        return self.add("broadcast", x.type, shape, x, dimensions=axes)

    def binary(self, opcode: str, x: Value, other: Value | int) -> Value:
        """`other` may have no dimensions. An opcode in capitals, such as "LT", is a comparison."""
        if not isinstance(other, Value):
            other = self.convert(self.number(other), x.type)
        if other.shape != x.shape:
            other = self.spread(other, x.shape)
        if opcode.isupper():
            return self.add("compare", PRED, x.shape, x, other, comparison_direction=opcode)
        return self.add(opcode, x.type, x.shape, x, other)

    def where(self, conditions: dict[int, Value], x: Value, other: Value) -> Value:
        """`x` where a vector of booleans holds along each of some axes, and `other` elsewhere."""
        if not conditions:
            return x
        masks = [self.spread(vector, x.shape, axis) for axis, vector in conditions.items()]
        mask = functools.reduce(functools.partial(self.binary, "and"), masks)
        other = other if other.shape == x.shape else self.spread(other, x.shape)
        return self.add("select", x.type, x.shape, mask, x, other)

    def filled(self, x: Value, sizes: Sequence[int], axes: Sequence[int], filler: Value) -> Value:
        """With `filler` in the padding along `axes`. `sizes` are the true ones."""
        is_real = {
            axis: self.binary("LT", self.iota(x.shape[axis]), sizes[axis])
            for axis in axes
            if isinstance(sizes[axis], Size)
        }
        return self.where(is_real, x, filler)

    def zero(self, element_type: int) -> Value:
        return self.convert(self.number(0), element_type)

    def resized(self, x: Value, shape: Sequence[int]) -> Value:
        """With each dimension cut short, or extended."""
        kept = tuple(map(min, x.shape, shape))
        if kept != x.shape:
            windows = [{"start": 0, "limit": size, "stride": 1} for size in kept]
            x = self.add("slice", x.type, kept, x, slices=windows)
        if kept != tuple(shape):
            sides = [{"high": size - own} for size, own in zip(shape, kept, strict=True)]
            x = self.add("pad", x.type, shape, x, self.zero(x.type), padding={"sides": sides})
        return x

    def taken(self, x: Value, axis: int, positions: Value) -> Value:
        """The elements at these positions along an axis. XLA clamps those that are out of range."""
        numbers = {
            "offset_dims": [each for each in range(len(x.shape)) if each != axis],
            "collapsed_slice_dims": [axis],
            "start_index_map": [axis],
            "index_vector_dim": 1,
        }
        shape, window = (replaced(x.shape, axis, size) for size in (positions.shape[0], 1))
        return self.add(
            "gather", x.type, shape, x, positions, gather=numbers, gather_slice_sizes=window
        )
