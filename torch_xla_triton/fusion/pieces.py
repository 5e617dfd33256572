"""Reads a concatenation or a padding as equal pieces, side by side along one dimension."""

from typing import NamedTuple

from torch_xla_triton.fusion.graph import Value

# A kernel computes every piece for each element, and keeps one.
_MOST_PIECES = 4


class Pieces(NamedTuple):
    dimension: int
    # Each is an operand. Padding is a scalar.
    values: tuple[Value, ...]


def pieces_of(value: Value) -> Pieces | None:
    """None unless all have one size, so that any position is inside each of them."""
    first = value.operands[0]
    changed = [d for d, size in enumerate(value.sizes) if size != first.sizes[d]]
    if len(changed) != 1 or not first.elements:
        return None
    [dimension] = changed
    size = first.sizes[dimension]
    count, rest = divmod(value.sizes[dimension], size)
    if rest or not 1 < count <= _MOST_PIECES:
        return None
    if value.opcode == "concatenate":
        is_even = all(each.sizes == first.sizes for each in value.operands)
        return Pieces(dimension, value.operands) if is_even else None
    sides = value.step.instruction.padding.sides
    if any(side.interior or min(side.low, side.high) < 0 for side in sides):
        return None
    own, rest = divmod(sides[dimension].low, size)
    values = tuple(first if each == own else value.operands[1] for each in range(count))
    return None if rest else Pieces(dimension, values)
