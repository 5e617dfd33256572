"""How each kind of instruction runs on padded arrays. See Note [Padded parts].

A rule is given the builder, the step and its operands. Its result has the step's capacities.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_xla_triton.xla.arrays import ELEMENT_TYPES
from torch_xla_triton.xla.padding.builder import S32, S64, Builder, Value, replaced
from torch_xla_triton.xla.padding.families import Size, Step, Unpaddable, name_of, total


class Operand(NamedTuple):
    value: Value
    # The true ones.
    sizes: tuple[int, ...]


Rule = Callable[..., Value]
RULES: dict[str, Rule] = {}

_INDEX_TYPES = {S32, S64, *(ELEMENT_TYPES[each].number for each in (torch.uint32, torch.uint64))}


def _rule(opcodes: str) -> Callable[[Rule], Rule]:
    def declare(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(opcodes.split(), function))
        return function

    return declare


def changes(*numbers: int) -> bool:
    return any(isinstance(number, Size) for number in numbers)


def _are_same(first: int, second: int) -> bool:
    return name_of(first) == name_of(second)


def _require(condition: Any, step: Step) -> None:
    if not condition:
        raise Unpaddable(f"this {step.instruction.opcode}")


@_rule(
    """abs add and atan2 broadcast cbrt ceil clamp compare complex convert copy cosine
    count-leading-zeros divide erf exponential exponential-minus-one floor get-tuple-element imag
    iota is-finite log log-plus-one logistic maximum minimum multiply negate not opt-barrier or
    popcnt power real reduce-precision remainder round-nearest-afz round-nearest-even rsqrt select
    shift-left shift-right-arithmetic shift-right-logical sign sine sqrt subtract tan tanh transpose
    tuple xor"""
)
def unchanged(build: Builder, step: Step, *operands: Operand) -> Value:
    """No real element of the result follows from padding."""
    return build.copy(step, [each.value for each in operands])[0]


@_rule("bitcast-convert")
def _bitcast(build: Builder, step: Step, x: Operand) -> Value:
    _require(len(step.sizes) == len(x.sizes), step)
    return unchanged(build, step, x)


@_rule("sort")
def _sort(build: Builder, step: Step, *operands: Operand) -> Value:
    _require(not changes(operands[0].sizes[step.instruction.dimensions[0]]), step)
    return unchanged(build, step, *operands)


@_rule("reduce")
def _reduce(build: Builder, step: Step, *operands: Operand) -> Value:
    """XLA itself may put the initial value in any number of times."""
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    filled = [
        build.filled(x.value, x.sizes, step.instruction.dimensions, start.value)
        for x, start in zip(arrays, starts, strict=True)
    ]
    return build.copy(step, [*filled, *(start.value for start in starts)])[0]


@_rule("reduce-window")
def _running_total(build: Builder, step: Step, x: Operand, *rest: Operand) -> Value:
    """Along a size that changes, each window must be one element, or all up to that element."""
    _require(len(rest) == 1, step)
    value, new = build.copy(step, [x.value, rest[0].value])
    for side, size, own in zip(new.window.sides, x.sizes, step.sizes, strict=True):
        if changes(size, own):
            _require(side.stride == side.window_dilation == side.base_dilation == 1, step)
            _require(side.size in (1, size) and (side.low, side.high) == (side.size - 1, 0), step)
            _require(_are_same(size, own), step)
            if side.size > 1:
                side.size, side.low = build.capacity(size), build.capacity(size) - 1
    return value


@_rule("dot")
def _dot(build: Builder, step: Step, left: Operand, right: Operand) -> Value:
    """Both need zeros, since zero times NaN is NaN."""
    numbers = step.instruction.dot_dimensions
    pairs = (left, numbers.left_summed), (right, numbers.right_summed)
    filled = [build.filled(x.value, x.sizes, axes, build.zero(x.value.type)) for x, axes in pairs]
    return build.copy(step, filled)[0]


@_rule("reverse")
def _reverse(build: Builder, step: Step, x: Operand) -> Value:
    value = x.value
    for axis in step.instruction.dimensions:
        places = build.binary("multiply", build.iota(value.shape[axis]), -1)
        value = build.taken(value, axis, build.binary("add", places, total([x.sizes[axis], -1])))
    return value


@_rule("slice")
def _slice(build: Builder, step: Step, x: Operand) -> Value:
    value, windows, shape = x.value, [], []
    for axis, (start, size) in enumerate(zip(step.settings, step.sizes, strict=True)):
        stride, room = step.instruction.slices[axis].stride, x.value.shape[axis]
        count = build.capacity(size, -(-room // stride) if changes(x.sizes[axis]) else 0)
        if changes(start):
            places = build.binary("multiply", build.iota(count), stride)
            value = build.taken(value, axis, build.binary("add", places, start))
            start, room, stride = 0, count, 1
        limit = min(room, start + count * stride)
        windows.append({"start": start, "limit": limit, "stride": stride})
        shape.append(len(range(start, limit, stride)))
    value = build.add("slice", value.type, shape, value, slices=windows)
    return build.resized(value, build.capacities(step.sizes))


def _placed(build: Builder, part: Operand, starts: dict[int, Value | int], into: Value) -> Value:
    """`into`, with the real elements of `part` from these positions of some axes on."""
    value, is_inside = part.value, {}
    for axis, start in starts.items():
        places = build.binary("subtract", build.iota(into.shape[axis]), start)
        value = build.taken(value, axis, places)
        is_before_end = build.binary("LT", places, part.sizes[axis])
        is_inside[axis] = build.binary("and", build.binary("GE", places, 0), is_before_end)
    return build.where(is_inside, value, into)


@_rule("pad")
def _pad(build: Builder, step: Step, x: Operand, filler: Operand) -> Value:
    sides, shape, moving = [], [], {}
    for axis, (low, size) in enumerate(zip(step.settings, step.sizes, strict=True)):
        interior, room = step.instruction.padding.sides[axis].interior, x.value.shape[axis]
        if changes(low):
            _require(not interior, step)
            moving[axis], low, count = low, 0, room
        else:
            count = build.capacity(size)
        high = count - low - room - (room - 1) * interior
        sides.append({"low": low, "high": high, "interior": interior})
        shape.append(count)
    value = build.filled(x.value, x.sizes, range(len(shape)), filler.value)
    value = build.add("pad", value.type, shape, value, filler.value, padding={"sides": sides})
    if not moving:
        return value
    into = build.spread(filler.value, build.capacities(step.sizes))
    return _placed(build, Operand(value, x.sizes), {**moving}, into)


@_rule("concatenate")
def _concatenate(build: Builder, step: Step, *parts: Operand) -> Value:
    [axis] = step.instruction.dimensions
    sizes, room = [x.sizes[axis] for x in parts], sum(x.value.shape[axis] for x in parts)
    build.capacity(step.sizes[axis], room)
    shape, first = build.capacities(step.sizes), parts[0].value
    if not changes(*sizes[:-1]):
        values = (x.value for x in parts)
        joined = build.add(
            "concatenate", first.type, replaced(shape, axis, room), *values, dimensions=[axis]
        )
        return build.resized(joined, shape)
    value = build.resized(first, shape)
    for count, part in enumerate(parts[1:], 1):
        value = _placed(build, part, {axis: total(sizes[:count])}, value)
    return value


def _starts(
    build: Builder, whole: Sequence[int], part: Sequence[int], given: Sequence[Operand]
) -> dict[int, Value | int]:
    """Of a window, which XLA moves inside the true array. An axis that it fills has none."""
    starts: dict[int, Value | int] = {}
    for axis, (size, own, start) in enumerate(zip(whole, part, given, strict=True)):
        if not _are_same(size, own):
            if start.value.type not in (S32, S64):
                raise Unpaddable("an unusual type of index")
            last = build.convert(build.binary("subtract", build.number(size), own), S64)
            first = build.binary("maximum", build.convert(start.value, S64), 0)
            starts[axis] = build.convert(build.binary("minimum", first, last), S32)
    return starts


@_rule("dynamic-slice")
def _dynamic_slice(build: Builder, step: Step, x: Operand, *starts: Operand) -> Value:
    value = x.value
    for axis, start in _starts(build, x.sizes, step.sizes, starts).items():
        places = build.binary("add", build.iota(build.capacity(step.sizes[axis])), start)
        value = build.taken(value, axis, places)
    return value


@_rule("dynamic-update-slice")
def _update(build: Builder, step: Step, x: Operand, part: Operand, *starts: Operand) -> Value:
    return _placed(build, part, _starts(build, x.sizes, part.sizes, starts), x.value)


def _factors(sizes: Sequence[int]) -> list[int]:
    """With each run of fixed sizes as one, and a fixed one last."""
    factors = [1]
    for size in (*sizes, 1):
        if changes(size, factors[-1]):
            factors.append(size)
        else:
            factors[-1] *= size
    return factors


@_rule("reshape")
def _reshape(build: Builder, step: Step, x: Operand) -> Value:
    """Padding lies between the rows that it joins, so a gather moves them."""
    old, new = ([n for n in sizes if changes(n) or n > 1] for sizes in (x.sizes, step.sizes))
    outer = inner = 1
    while old and new and _are_same(old[0], new[0]):
        outer, old, new = outer * build.capacity(old[0]), old[1:], new[1:]
    while old and new and _are_same(old[-1], new[-1]):
        inner, old, new = inner * build.capacity(old[-1]), old[:-1], new[:-1]
    if not changes(*old, *new):
        return build.reshape(x.value, build.capacities(step.sizes))

    old, new = _factors(old), _factors(new)
    row = math.gcd(old[-1], new[-1])
    old[-1], new[-1] = old[-1] // row, new[-1] // row
    rows = math.prod(build.capacities(old))
    if len(unknown := [n for n in new if changes(n)]) == 1:
        build.capacity(unknown[0], -(-rows // math.prod(n for n in new if not changes(n))))
    places = build.iota(math.prod(build.capacities(new)))
    build.number(rows)  # It refuses more than 32 bits can count.
    places = _renumbered(build, places, build.capacities(new), new)
    places = _renumbered(build, places, old, build.capacities(old))
    value = build.taken(build.reshape(x.value, [outer, rows, row * inner]), 1, places)
    return build.reshape(value, build.capacities(step.sizes))


def _renumbered(build: Builder, places: Value, old: Sequence[int], new: Sequence[int]) -> Value:
    """From row-major positions among the sizes `old`, those of the same indices among `new`."""
    pairs = [pair for pair in zip(old, new, strict=True) if changes(*pair) or pair != (1, 1)][1:]
    indices = []
    for size, _ in reversed(pairs):
        indices.append(build.binary("remainder", places, size))
        places = build.binary("divide", places, size)
    for (_, size), index in zip(pairs, reversed(indices), strict=True):
        places = build.binary("add", build.binary("multiply", places, size), index)
    return places


@_rule("gather")
def _gather(build: Builder, step: Step, x: Operand, indices: Operand) -> Value:
    """XLA clamps an index to the array, and that has to be the true one."""
    numbers, window, places = step.instruction.gather, step.settings, indices.value
    axis = numbers.index_vector_dim
    _require(not (numbers.operand_batching_dims or changes(*indices.sizes[axis : axis + 1])), step)
    _require(places.type in _INDEX_TYPES, step)
    pairs = zip(window, x.sizes, strict=True)
    _require(all(_are_same(own, size) or not changes(own) for own, size in pairs), step)
    if changes(*(x.sizes[each] for each in numbers.start_index_map)):
        lasts = [
            build.binary("subtract", build.number(x.sizes[each]), window[each])
            for each in numbers.start_index_map
        ]
        vectors = (build.reshape(last, [1]) for last in lasts)
        limit = build.add("concatenate", S32, [len(lasts)], *vectors, dimensions=[0])
        limit = build.spread(limit, places.shape, axis) if axis < len(places.shape) else lasts[0]
        places = build.binary("minimum", places, build.convert(limit, places.type))
    value, new = build.copy(step, [x.value, places])
    new.gather_slice_sizes[:], new.indices_are_sorted = build.capacities(window), False
    return value


@_rule("scatter")
def _scatter(build: Builder, step: Step, x: Operand, indices: Operand, *rest: Operand) -> Value:
    """XLA skips a write that is out of range, so that is where the padding's indices point."""
    numbers, places = step.instruction.scatter, indices.value
    axis = numbers.index_vector_dim
    _require(len(rest) == 1 and places.type in _INDEX_TYPES and numbers.indexed_dims, step)
    _require(not (numbers.input_batching_dims or changes(*indices.sizes[axis : axis + 1])), step)
    spanned = (each for each in range(len(x.sizes)) if each not in numbers.inserted_window_dims)
    for each, own in zip(spanned, numbers.update_window_dims, strict=True):
        size, width = x.sizes[each], rest[0].sizes[own]
        # A window that sticks out of the true array must not find room in the padding.
        stays = not changes(width) and (width == 1 or each not in numbers.indexed_dims)
        _require(_are_same(size, width) or stays or not changes(size, width), step)
    outside = build.convert(build.number(max(x.value.shape)), places.type)
    places = build.filled(places, indices.sizes, range(len(indices.sizes)), outside)
    value, new = build.copy(step, [x.value, places, rest[0].value])
    new.indices_are_sorted = new.unique_indices = False
    return value
