"""Notices a program that keeps compiling, and works out what changes between its graphs.

Graphs are counted for each line of the user's that runs them. Those with the same operations in the
same order are *variants* of one graph. A few of those are normal, and so are many small ones beside
a large graph that stays.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_xla_triton.xla import proto
from torch_xla_triton.xla.arrays import Array

# How many graphs one line may compile: variants of one, or ever larger ones.
_MAX_VARIANTS = 16
# The same for unrelated graphs, and for variants that run in buckets, which end by themselves.
_MAX_GRAPHS = 64
_MAX_SMALL_VARIANTS = 256
# A graph with this many operations is never small.
_LARGE = 2000
_MAX_REMEMBERED = 1024
# The name that compile/buckets gives its nodes.
_IN_BUCKETS = "padded"
_POSITIONS = ("slice", "pad", "dynamic-slice", "dynamic-update-slice")


class Change(NamedTuple):
    what: str
    remedy: str


_SHAPE_REMEDY = (
    "Run that work under torch.compile, where sizes share graphs, or pad to a few fixed sizes."
)
_OFFSET = Change(
    "an offset changes",
    "Take the part with a slice or an index, whose positions share a graph, or with a tensor.",
)
_NUMBER = Change(
    "a number that is built into the graph changes",
    "Pass it as a tensor on the device, or compute with it under torch.compile.",
)
_GROWTH = Change(
    "the graph keeps growing",
    "Keep each step's work the same. Write results into a tensor of a fixed size, instead of"
    " joining all earlier ones.",
)
_OPERATIONS = Change(
    "its operations change",
    "Run the same operators in each step, with torch.where in place of a branch. If sizes change,"
    " use torch.compile.",
)


@dataclass
class _Line:
    # By the hash of their opcodes.
    variants: Counter[int] = field(default_factory=Counter)
    # The latest of each whose next will be one too many.
    latest: dict[int, Any] = field(default_factory=dict)
    # Of those that are not small.
    count: int = 0
    last_size: int = 0
    growths: int = 0


class Watch:
    def __init__(self) -> None:
        self._lines: dict[Any, _Line] = {}
        self._largest = 0
        self._has_buckets = False

    def note(self, where: Any, module: Any) -> tuple[int, Change] | None:
        """Takes each new HloModuleProto. Once `where` has had too many: how many, and why."""
        opcodes = tuple(each.opcode for each in instructions_of(module))
        is_in_buckets = any(_IN_BUCKETS in each.name for each in module.computations)
        self._has_buckets |= is_in_buckets
        if len(self._lines) >= _MAX_REMEMBERED:
            self._lines.clear()
        line = self._lines.setdefault(where, _Line())
        if line.variants:  # A line's first graph may also make the model.
            self._largest = max(self._largest, len(opcodes))

        is_small = len(opcodes) < min(self._largest / 2, _LARGE) and not is_in_buckets
        limit: float = _MAX_GRAPHS if is_in_buckets else _MAX_VARIANTS
        if is_small:
            limit = math.inf if self._has_buckets else _MAX_SMALL_VARIANTS
        if len(line.variants) >= _MAX_REMEMBERED:
            line.variants.clear()
            line.latest.clear()
        kind = hash(opcodes)
        line.variants[kind] += 1
        if line.variants[kind] > limit and kind in line.latest:
            return line.variants[kind], _difference(line.latest.pop(kind), module)
        if line.variants[kind] >= limit:
            line.latest[kind] = module
        if is_small:
            return None

        line.count += 1
        line.growths = line.growths + 1 if len(opcodes) > line.last_size else 0
        line.last_size = len(opcodes)
        if line.growths > limit:
            return line.count, _GROWTH
        return (line.count, _OPERATIONS) if line.count > 2 * _MAX_GRAPHS else None


def instructions_of(module: Any) -> list[Any]:
    return [each for computation in module.computations for each in computation.instructions]


def _difference(before: Any, after: Any) -> Change:
    pairs = list(zip(instructions_of(before), instructions_of(after), strict=True))
    reshaped = [(old, new) for old, new in pairs if old.shape.dimensions != new.shape.dimensions]
    if reshaped:
        # An input is what the user is most likely to recognize.
        old, new = min(reshaped, key=lambda pair: pair[1].opcode != "parameter")
        dtype = Array.from_proto(new.shape).dtype
        sizes = " to ".join(str(list(each.shape.dimensions)) for each in (old, new))
        return Change(f"a shape changes: that of a {dtype} tensor from {sizes}", _SHAPE_REMEDY)
    changed = [new for old, new in pairs if _settings(old) != _settings(new)]
    starts = {i for _, new in pairs if new.opcode in _POSITIONS[2:] for i in new.operand_ids[1:]}
    if any(each.opcode in _POSITIONS or each.id in starts for each in changed):
        return _OFFSET
    return _NUMBER if changed else _OPERATIONS


def _settings(instruction: Any) -> bytes:
    copy = proto.Instruction()
    copy.CopyFrom(instruction)
    for name in ("name", "id", "metadata", "operand_ids", "called_computation_ids"):
        copy.ClearField(name)
    return copy.SerializeToString()
