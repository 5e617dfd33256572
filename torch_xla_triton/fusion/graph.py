"""A program's entry with its calls inlined, as values that refer to their operands."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_xla_triton.fusion import operations
from torch_xla_triton.xla import proto
from torch_xla_triton.xla.arrays import DTYPES

# The same elements, in another shape or order.
VIEWS = frozenset(("reshape", "transpose", "row-major"))
# Elements from other places.
SHIFTS = frozenset(("concatenate", "pad", "slice"))
_MOVES = frozenset(("broadcast", "reshape", "slice", "transpose"))
# These have no effects, and `Step.key` holds all of their settings.
_PURE = _MOVES | SHIFTS | operations.OPCODES | {"constant", "iota", "reduce", "row-major"}


class Step:
    """An instruction, read once for all calls of its computation."""

    def __init__(self, instruction: Any, computations: Mapping[int, Any]) -> None:
        self.instruction, shape = instruction, instruction.shape
        is_constraint = instruction.custom_call_target == "LayoutConstraint"
        self.opcode: str = "row-major" if is_constraint else instruction.opcode
        self.id: int = instruction.id
        self.operand_ids = tuple(instruction.operand_ids)
        # None for a tuple.
        self.dtype = DTYPES.get(shape.element_type)
        self.sizes: tuple[int, ...] = tuple(shape.dimensions)
        self.dimensions: tuple[int, ...] = tuple(instruction.dimensions)
        # Of a comparison, its direction. Of a reduction, the opcode that joins two elements.
        self.kind: str = instruction.comparison_direction
        if instruction.comparison_type == "TOTALORDER":
            self.opcode = "compare-bits"
        elif self.opcode == "reduce":
            self.kind = _joiner(computations[instruction.called_computation_ids[0]])
        self.key = self._key() if self.opcode in _PURE and self.dtype else None

    def _key(self) -> tuple[Any, ...] | None:
        settings: Any = self.kind
        if self.opcode == "constant":
            settings = self.instruction.literal.SerializeToString()
        elif self.opcode == "slice":
            settings = tuple((s.start, s.stride) for s in self.instruction.slices)
        elif self.opcode == "pad":
            settings = self.instruction.padding.SerializeToString()
        elif self.opcode == "reduce" and not self.kind:
            return None
        return self.opcode, self.dtype, self.sizes, self.dimensions, settings


def _joiner(computation: Any) -> str:
    *parameters, root = computation.instructions
    takes_both = sorted(root.operand_ids) == sorted(each.id for each in parameters)
    is_plain = takes_both and [each.opcode for each in parameters] == ["parameter"] * 2
    return root.opcode if is_plain and root.id == computation.root_id else ""


@dataclass(eq=False, slots=True)
class Value:
    step: Step
    operands: tuple["Value", ...]
    opcode: str
    dtype: Any
    sizes: tuple[int, ...]
    elements: int
    # Operands come before their users.
    position: int
    # What every element is, if that is a known constant.
    number: float | None


class Graph:
    def __init__(self, module: Any) -> None:
        self._computations = {each.id: each for each in module.computations}
        self._steps: dict[int, list[Step]] = {}
        self._equal: dict[tuple[Any, ...], Value] = {}
        self.values: list[Value] = []
        self.root = self._inline(module.entry_computation_id, None)

    def ends(self) -> list[Value]:
        """The result, and the calls that have effects."""
        has_effect = (v for v in self.values if v.step.instruction.custom_call_has_side_effect)
        return [self.root, *has_effect]

    def used(self) -> list[Value]:
        needed = set(self.ends())
        for value in reversed(self.values):
            if value in needed:
                needed.update(value.operands)
        return [value for value in self.values if value in needed]

    def _inline(self, computation_id: int, arguments: Sequence[Value] | None) -> Value:
        computation = self._computations[computation_id]
        if computation_id not in self._steps:
            steps = [Step(each, self._computations) for each in computation.instructions]
            self._steps[computation_id] = steps
        values: dict[int, Value] = {}
        for step in self._steps[computation_id]:
            operands = tuple([values[each] for each in step.operand_ids])
            if step.opcode == "parameter" and arguments is not None:
                values[step.id] = arguments[step.instruction.parameter_number]
            elif step.opcode == "call":
                values[step.id] = self._inline(step.instruction.called_computation_ids[0], operands)
            else:
                values[step.id] = _same_as(step, operands) or self._add(step, operands)
        return values[computation.root_id]

    def _add(self, step: Step, operands: tuple[Value, ...]) -> Value:
        if step.opcode == "reshape" and operands[0].opcode == "reshape":
            operands = operands[0].operands
            if operands[0].sizes == step.sizes:
                return operands[0]
        key = _key(step, operands)
        if known := self._equal.get(key):
            return known if known.sizes == step.sizes else self._add(_reshape_like(step), (known,))
        shape = step.dtype, step.sizes, math.prod(step.sizes)
        value = Value(
            step, operands, step.opcode, *shape, len(self.values), _number(step, operands)
        )
        self.values.append(value)
        if step.key:
            self._equal[key] = value
        return value


def _key(step: Step, operands: tuple[Value, ...]) -> tuple[Any, ...]:
    """The same for values with the same elements. One pass may reshape before it casts, and the
    other after.
    """
    is_total = step.opcode == "reduce" and not step.sizes
    if not (step.key and (is_total or step.opcode in operations.OPCODES)):
        return step.key, operands
    sources = []
    for each in operands:
        while each.opcode == "reshape" or (each.opcode == "broadcast" and _is_single(each)):
            each = each.operands[0]
        sources.append(each)
    return step.opcode, step.kind, step.dtype, *sources, *(each.elements for each in operands)


def _is_single(broadcast: Value) -> bool:
    return broadcast.operands[0].elements == 1


def _reshape_like(step: Step) -> Step:
    instruction = proto.Instruction(name="reshape", opcode="reshape", shape=step.instruction.shape)
    return Step(instruction, {})


def _same_as(step: Step, operands: tuple[Value, ...]) -> Value | None:
    """The earlier value that the instruction would only repeat."""
    if step.opcode == "get-tuple-element" and operands[0].opcode == "tuple":
        return operands[0].operands[step.instruction.tuple_index]
    if step.opcode == "multiply" and 1 in (operands[0].number, operands[1].number):
        return operands[operands[0].number == 1]
    if step.opcode not in _MOVES and step.opcode != "convert":
        return None
    source, dimensions = operands[0], step.dimensions
    if step.opcode == source.opcode == "transpose":
        dimensions = tuple(source.step.dimensions[each] for each in dimensions)
        source = source.operands[0]
    is_in_order = list(dimensions) == sorted(dimensions)
    is_same = is_in_order and (source.sizes, source.dtype) == (step.sizes, step.dtype)
    return source if is_same else None


def _number(step: Step, operands: tuple[Value, ...]) -> float | None:
    if step.opcode == "constant":
        return operations.number_in(step.instruction.literal, step.dtype, step.sizes)
    if step.opcode in _MOVES:
        return operands[0].number
    if step.opcode != "convert" or step.dtype not in (*operations.FLOATS, torch.int32, torch.int64):
        return None
    # Each of those types holds these exactly.
    return operands[0].number if operands[0].number in (1, 2, 3) else None
