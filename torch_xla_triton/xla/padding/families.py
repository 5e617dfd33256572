"""The steps of a graph, and which of their numbers change. See Note [Padded parts]."""

import itertools
import json
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch_xla_triton.xla import checks

# A graph with more is no small part, and would take long to rewrite.
_MAX_STEPS = 4096
_MAX_FAMILIES = 256


class Unpaddable(Exception):
    """The graph has to be compiled for its true sizes."""


class Size(int):
    """A number that changes. Those with one `symbol` have been equal in all graphs of a family."""

    symbol: Hashable

    def __new__(cls, value: int, symbol: Hashable) -> "Size":
        size = super().__new__(cls, value)
        size.symbol = symbol
        return size


def name_of(number: int) -> Hashable:
    """Numbers with one name are equal, and are likely to be so in the next graph."""
    return ("size", number.symbol) if isinstance(number, Size) else number


def total(numbers: Sequence[int]) -> int:
    if not any(isinstance(number, Size) for number in numbers):
        return sum(numbers)
    return Size(sum(numbers), ("sum", *map(name_of, numbers)))


class Step(NamedTuple):
    instruction: Any
    # Positions of earlier steps.
    operands: tuple[int, ...]
    # The sizes of its result, or of all arrays in a tuple, end to end.
    sizes: tuple[int, ...]
    # Such as where a slice starts. A constant has one, which only tells whether its value changes.
    settings: tuple[int, ...]


def arrays_in(shape: Any) -> Iterator[Any]:
    if shape.tuple_shapes:
        for each in shape.tuple_shapes:
            yield from arrays_in(each)
    else:
        yield shape


def _settings(instruction: Any) -> tuple[int, ...]:
    match instruction.opcode:
        case "constant":
            return (int.from_bytes(instruction.literal.SerializeToString()),)
        case "slice":
            return tuple(each.start for each in instruction.slices)
        case "pad":
            return tuple(side.low for side in instruction.padding.sides)
        case "gather":
            return tuple(instruction.gather_slice_sizes)
    return ()


def steps_of(module: Any) -> list[Step]:
    """With all calls inlined. The last is the tuple of results."""
    computations = {each.id: each for each in module.computations}
    steps: list[Step] = []

    def add(computation: Any, arguments: Sequence[int] | None) -> int:
        places: dict[int, int] = {}
        for each in computation.instructions:
            operands = tuple(places[operand] for operand in each.operand_ids)
            if each.opcode == "call":
                places[each.id] = add(computations[each.called_computation_ids[0]], operands)
            elif each.opcode == "parameter" and arguments is not None:
                places[each.id] = arguments[each.parameter_number]
            else:
                sizes = tuple(n for array in arrays_in(each.shape) for n in array.dimensions)
                places[each.id] = len(steps)
                steps.append(Step(each, operands, sizes, _settings(each)))
        return places[computation.root_id]

    if sum(len(each.instructions) for each in module.computations) > _MAX_STEPS:
        raise Unpaddable("a large graph")
    root = add(computations[module.entry_computation_id], None)
    if root != len(steps) - 1 or steps[root].instruction.opcode != "tuple":
        raise Unpaddable("results that are no tuple")
    return steps


class _Family:
    """Graphs that differ only in their numbers."""

    def __init__(self, numbers: list[int]) -> None:
        self._first = list(map(hash, numbers))
        self._changes = [False] * len(numbers)
        self._symbols = [0] * len(numbers)
        # Of each check. Its own label has true sizes, which only serve to find the user's line.
        self.labels: dict[int, str] = {}

    def _learn(self, numbers: list[int]) -> None:
        """Numbers that shared a symbol keep sharing one if they are still equal."""
        names: dict[tuple[int, int], int] = {}
        pairs = zip(self._symbols, numbers, strict=True)
        self._symbols = [names.setdefault(pair, len(names)) for pair in pairs]
        triples = zip(self._changes, self._first, numbers, strict=True)
        self._changes = [changes or first != hash(now) for changes, first, now in triples]

    def marked(self, numbers: list[int]) -> Iterator[int]:
        self._learn(numbers)
        for number, changes, symbol in zip(numbers, self._changes, self._symbols, strict=True):
            yield Size(number, symbol) if changes else number


_families: dict[Hashable, _Family] = {}


def _kind(instruction: Any) -> str:
    """For a check, its message and its dtype."""
    is_check = checks.is_mark(instruction)
    return repr(json.loads(instruction.metadata.op_name)[:2]) if is_check else instruction.opcode


def compared(steps: list[Step]) -> list[Step]:
    """With a `Size` for each number that has differed among the graphs of its family."""
    key = tuple(
        (_kind(each), each.shape.element_type, operands, len(sizes), len(settings))
        for each, operands, sizes, settings in steps
    )
    numbers = [number for step in steps for number in step.sizes + step.settings]
    if key not in _families:
        if len(_families) == _MAX_FAMILIES:
            del _families[next(iter(_families))]
        _families[key] = _Family(numbers)
    family = _families[key]
    for position, (each, *_) in enumerate(steps):
        if checks.is_mark(each):
            each.metadata.op_name = family.labels.setdefault(position, each.metadata.op_name)
    marked = family.marked(numbers)

    def following(like: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(itertools.islice(marked, len(like)))

    return [s._replace(sizes=following(s.sizes), settings=following(s.settings)) for s in steps]
