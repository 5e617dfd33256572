"""Tells for each value what a kernel can do with it, when it is ready, and how it lies in memory.

A kernel sees its arrays as rows that lie one after the other. A value's *stage* counts the steps on
the longest way to it that no kernel can take. So one kernel can hold any values of one stage.
"""

import enum
import math
from collections import Counter
from typing import NamedTuple

import torch

from torch_xla_triton.fusion import exactness, indices, operations
from torch_xla_triton.fusion.graph import SHIFTS, VIEWS, Value
from torch_xla_triton.fusion.indices import Run, Strides
from torch_xla_triton.fusion.pieces import pieces_of

# A smaller array is in the GPU's cache when XLA reads it again.
LEAST_ELEMENTS = 1 << 21
# A row has to fit in the registers of one program.
_LONGEST_ROW = 8192
# Shorter rows waste most of each read, and a sum of fewer rows needs no help.
SHORTEST = 16
# Positions have 32 bits, and those of a last tile pass the array's end.
MOST_ELEMENTS = 2**31 - 2**24
_FIRST_WITH_FLOAT8 = 89


class Role(enum.Enum):
    # XLA computes it, and a kernel can only read it.
    GIVEN = enum.auto()
    # A broadcast or an iota, or elementwise work on those alone. Each user computes it.
    FREE = enum.auto()
    # Elementwise work on a large array, or its elements in other places.
    LARGE = enum.auto()
    # A reduction of each row, or elementwise work on its result.
    OF_ROWS = enum.auto()
    # A reduction across rows. It is complete only after the kernel.
    ACROSS_ROWS = enum.auto()
    # A transposed copy of a matrix. It too is complete only after the kernel.
    TURNED = enum.auto()


class Facts(NamedTuple):
    role: Role
    stage: int
    strides: Strides
    # In a reduction, and in what follows from that of each row.
    run: Run | None = None


class Roles(dict[Value, Facts]):
    def __init__(self, values: list[Value], capability: int) -> None:
        self._capability = capability
        self._users = Counter(operand for value in values for operand in value.operands)
        self.computed_once = exactness.computed_once(values)
        self._delays: dict[Value, int] = {}
        self._assign(values)
        self._delays = self._stages_of_first_use(values)
        if self._delays:
            self._assign(values)

    def _assign(self, values: list[Value]) -> None:
        for value in values:
            self[value] = self._fused(value) or self._given(value)

    def _stages_of_first_use(self, values: list[Value]) -> dict[Value, int]:
        """For each array behind a barrier, the stage at which it first meets a later one.

        The backward pass recomputes from those, and one kernel can do that along with its own work.
        """
        meets: dict[Value, int] = {}
        for value in reversed(values):
            role, stage, *_ = self[value]
            if role is not Role.LARGE or value.opcode in SHIFTS:
                continue
            arrays = [each for each in value.operands if self[each].role is not Role.FREE]
            for each in arrays:
                is_earlier = any(self[each].stage < self[other].stage for other in arrays)
                if later := stage if is_earlier else meets.get(value):
                    meets[each] = min(later, meets.get(each, later))
        items = (each for each in meets if each.opcode == "get-tuple-element")
        return {each: meets[each] for each in items if each.operands[0].opcode == "opt-barrier"}

    def _latest(self, value: Value) -> int:
        return max([self[each].stage for each in value.operands], default=0)

    def _fused(self, value: Value) -> Facts | None:
        if value.dtype not in operations.TYPES or not 0 < value.elements <= MOST_ELEMENTS:
            return None
        if value.dtype in operations.FLOAT8 and self._capability < _FIRST_WITH_FLOAT8:
            return None
        if value.opcode == "reduce":
            return self._reduction(value)
        if value.opcode == "broadcast":
            return self._broadcast(value)
        if value.opcode in SHIFTS and value.number is None:
            return self._shift(value)
        if value.opcode == "iota" or value.number is not None:
            return Facts(Role.FREE, 0, indices.row_major(value.sizes))
        if value.opcode not in VIEWS and (not operations.template(value) or self._ends_dot(value)):
            return None
        stage = self._latest(value)
        arrays = [self[each] for each in value.operands if self[each].role is not Role.FREE]
        of_rows = [each for each in arrays if each.role is Role.OF_ROWS and each.stage == stage]
        if not arrays and value in self.computed_once:
            return None
        if not arrays:
            return Facts(Role.FREE, stage, indices.row_major(value.sizes))
        first, *others = of_rows or arrays
        strides = _through(value, first.strides)
        if not of_rows and value.elements < LEAST_ELEMENTS:
            # A small table is cheap to copy, and slow to read in the wrong order.
            if strides is None or value.opcode == "transpose":
                strides = indices.row_major(value.sizes)
            return Facts(Role.GIVEN, stage, strides)
        is_turned = strides is None and value.opcode == "row-major" and len(value.sizes) == 2
        if is_turned and first.role is Role.LARGE:
            return Facts(Role.TURNED, stage + 1, indices.row_major(value.sizes))
        if strides is None or any(each.strides != first.strides for each in others):
            return None
        if of_rows:
            return Facts(Role.OF_ROWS, stage, strides, first.run)
        return Facts(Role.LARGE, stage, strides)

    def _ends_dot(self, value: Value) -> bool:
        """Whether it is a sum that cuBLAS adds to its product, at no cost."""
        if value.opcode != "add":
            return False
        products = sum(map(self._is_unshared_product, value.operands))
        has_bias = any(each.opcode == "broadcast" for each in value.operands)
        # It adds a bias, or overwrites a matrix. One that is needed later would be copied first.
        return products == 2 or (products == 1 and has_bias)

    def _is_unshared_product(self, term: Value) -> bool:
        while term.opcode == "reshape" and self._users[term] == 1:
            term = term.operands[0]
        return term.opcode == "dot" and self._users[term] == 1

    def _shift(self, value: Value) -> Facts | None:
        if value.operands[0].elements > MOST_ELEMENTS:
            return None
        if value.opcode != "slice" and (value.dtype in operations.FLOAT8 or not pieces_of(value)):
            return None
        if all(self[each].role is Role.FREE for each in value.operands):
            return Facts(Role.FREE, self._latest(value), indices.row_major(value.sizes))
        facts = self._given(value)
        return facts._replace(role=Role.LARGE) if value.elements >= LEAST_ELEMENTS else facts

    def _broadcast(self, value: Value) -> Facts:
        role, stage, strides, run = self[value.operands[0]]
        if role is not Role.OF_ROWS or run is None:
            return Facts(Role.FREE, stage + (role is Role.LARGE), indices.row_major(value.sizes))
        kept = dict(zip(value.step.dimensions, strides, strict=True))
        added = [1 if kept.get(d) else size for d, size in enumerate(value.sizes)]
        if math.prod(added) != run.count:
            return Facts(Role.FREE, stage + 1, indices.row_major(value.sizes))
        inner = indices.row_major(added)
        spread = tuple(kept.get(d, 0) * run.count or stride for d, stride in enumerate(inner))
        return Facts(Role.LARGE, stage, spread)

    def _reduction(self, value: Value) -> Facts | None:
        array, kind, dimensions = value.operands[0], value.step.kind, value.step.dimensions
        is_float = value.dtype in ((torch.float32,) if kind == "add" else operations.FLOATS)
        if not (is_float and kind in operations.REDUCTIONS):
            return None
        role, stage, strides, _ = self[array]
        run = Run.of(dimensions, array.sizes, strides)
        if not run or role is Role.OF_ROWS or not LEAST_ELEMENTS <= array.elements <= MOST_ELEMENTS:
            return None
        kept = [stride for d, stride in enumerate(strides) if d not in dimensions]
        strides = tuple(stride if stride < run.step else stride // run.count for stride in kept)
        if value.operands[1].number is None or run.count < SHORTEST:
            return None
        if run.step == 1 and run.count <= _LONGEST_ROW:
            return Facts(Role.OF_ROWS, stage, strides, run)
        return Facts(Role.ACROSS_ROWS, stage + 1, strides, run)

    def _given(self, value: Value) -> Facts:
        stage = max(self._latest(value) + bool(value.operands), self._delays.get(value, 0))
        return Facts(Role.GIVEN, stage, indices.strides_in(self._order(value), value.sizes))

    def _order(self, value: Value) -> list[int]:
        """The layout that XLA is likely to choose. With another, it would transpose the value."""
        rank, instruction = len(value.sizes), value.step.instruction
        order, like = list(range(rank)), value.operands
        if value.opcode == "convolution":
            feature = instruction.convolution.result_feature
            if self._has_channels_last(value):
                return [*order[:feature], *order[feature + 1 :], feature]
            return order
        if value.opcode == "get-tuple-element":
            [whole] = value.operands
            if whole.opcode == "opt-barrier" and whole.operands[0].opcode == "tuple":
                like = (whole.operands[0].operands[instruction.tuple_index],)
            elif whole.step.instruction.constrain_layout:
                shape = whole.step.instruction.shape.tuple_shapes[instruction.tuple_index]
                return [*shape.layout.minor_to_major][::-1]
        if instruction.constrain_layout:
            return [*instruction.shape.layout.minor_to_major][::-1]
        arrays = [self[each] for each in like if len(each.sizes) == rank]
        arrays = [each for each in arrays if each.role is not Role.FREE]
        if not arrays or value.opcode in ("dot", "reshape"):
            return order
        return list(indices.order_of(max(arrays, key=lambda each: each.stage).strides))

    def _has_channels_last(self, convolution: Value) -> bool:
        """As in XLA's `HeuristicLayoutAssignment`."""
        if self._capability >= 90:
            return len(convolution.sizes) <= 4
        return len(convolution.sizes) == 4 and convolution.dtype in operations.NARROW


def _through(value: Value, strides: Strides) -> Strides | None:
    """A value's strides, if each element can lie where it does in an operand with these."""
    if value.opcode == "transpose":
        return tuple(strides[each] for each in value.step.dimensions)
    if value.opcode not in VIEWS:
        return strides
    sizes = value.operands[0].sizes
    if strides == indices.row_major(sizes):
        return indices.row_major(value.sizes)
    if value.opcode != "reshape":
        return None
    plain = indices.row_major(value.sizes)
    try:
        found = [
            indices.moved(
                indices.counting("own", size, stride), sizes, indices.row_major(sizes), strides
            ).digits
            for size, stride in zip(value.sizes, plain, strict=True)
        ]
    except indices.Unfusable:
        return None
    if any(len(digits) > 1 for digits in found):
        return None
    return tuple(digits[0].factor if digits else 0 for digits in found)
