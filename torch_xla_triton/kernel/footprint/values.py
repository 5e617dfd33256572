"""What is known of a kernel's values, and the rules of its arithmetic."""

import itertools
from typing import NamedTuple

from torch_xla_triton.kernel.footprint.sums import Derived, Move, Programs, Sum, Unknown
from torch_xla_triton.kernel.footprint.ttir import Unproved

# Larger sums are forgotten. A chain of products would double in size at each step.
_MAX_TERMS = 64
# No integer type holds all numbers of so many bits, so nothing is ever concluded from one.
_TOO_WIDE = 72

Facts = tuple[Sum, ...]


class Condition(NamedTuple):
    """The facts that follow where it holds, and where it does not."""

    if_true: Facts = ()
    if_false: Facts = ()

    def negated(self) -> "Condition":
        return Condition(self.if_false, self.if_true)


TRUE = Condition(if_false=(Sum(1),))


class Pointer(NamedTuple):
    # Which of the kernel's pointer arguments it comes from.
    argument: int
    byte_offset: Sum
    item_bytes: int


# None is anything else, such as a float.
Value = Sum | Condition | Pointer | None


def signed(number: int, width: int) -> int:
    half = 1 << width - 1
    return (number + half) % (2 * half) - half


def moved(value: Value, move: Move) -> Value:
    if isinstance(value, Pointer):
        return value._replace(byte_offset=value.byte_offset.moved(move))
    if isinstance(value, Condition):
        return Condition(*(tuple(fact.moved(move) for fact in facts) for facts in value))
    return None if value is None else value.moved(move)


def logic(name: str, left: Value, right: Value) -> Value:
    a, b = (each if isinstance(each, Condition) else Condition() for each in (left, right))
    if name == "andi":
        return Condition(if_true=tuple(dict.fromkeys(a.if_true + b.if_true)))
    if name == "ori":
        return Condition(if_false=tuple(dict.fromkeys(a.if_false + b.if_false)))
    return a.negated() if name == "xori" and b == TRUE else None


class Arithmetic:
    """Each rule holds in every program of the grid, and in lanes that are masked off too."""

    def __init__(self, grid: Programs) -> None:
        self.grid = grid
        self._identities = itertools.count()

    def unknown(self, width: int = _TOO_WIDE) -> Sum:
        half = 1 << width - 1
        return Sum.of(Unknown(next(self._identities), (-half, half - 1)))

    def counter(self, last: int) -> Sum:
        return Sum.of(Unknown(next(self._identities), (0, last), moves=None))

    def forgotten(self, value: Value) -> Value:
        """A pointer keeps its argument."""
        if isinstance(value, Pointer):
            return value._replace(byte_offset=self.unknown())
        return self.unknown() if isinstance(value, Sum) else None

    def exact(self, value: Value, width: int) -> Sum:
        """The value itself, as a signed number of `width` bits, and not one that wraps to it."""
        if isinstance(value, Sum):
            if not value.terms:
                return Sum(signed(value.constant, width))
            if all(signed(end, width) == end for end in self.grid.bounds(value)):
                return value
        return self.unknown(width)

    def are_natural(self, *values: Sum) -> bool:
        return all(self.grid.bounds(value)[0] >= 0 for value in values)

    def _derived(self, kind: str, left: Sum, right: Sum) -> Sum:
        if left.size + right.size > _MAX_TERMS:
            return self.unknown()
        result = Sum.of(Derived(kind, left, right, self.unknown() if kind == "either" else None))
        low, high = self.grid.bounds(result)
        return Sum(low) if low == high else result

    def either(self, left: Value, right: Value) -> Value:
        if isinstance(left, Pointer) or isinstance(right, Pointer):
            first, second = same_argument(left, right)
            offset = self._derived("either", first.byte_offset, second.byte_offset)
            return first._replace(byte_offset=offset)
        if isinstance(left, Sum) and isinstance(right, Sum):
            return self._derived("either", left, right)
        return None

    def binary(self, name: str, left: Value, right: Value, width: int) -> Value:
        if not (isinstance(left, Sum) and isinstance(right, Sum)):
            return None
        # These three give the same bits whether or not their operands have wrapped.
        if name == "addi":
            return left + right
        if name == "subi":
            return left - right
        if name == "muli":
            if left.terms and right.terms:
                return self._derived("product", left, right)
            return left * right.constant if left.terms else right * left.constant

        left, right = self.exact(left, width), self.exact(right, width)
        is_shift = not right.terms and 0 <= right.constant < width
        if name == "shli" and is_shift:
            return left * (1 << right.constant)
        if name in ("minsi", "maxsi"):
            return self._derived(name[:3], left, right)
        if not self.are_natural(left, right):
            return None
        if name in ("minui", "maxui"):
            return self._derived(name[:3], left, right)
        if name in ("shrsi", "shrui") and is_shift:
            return self._derived("quotient", left, Sum(1 << right.constant))
        if name == "andi" and not right.terms and (right.constant + 1).bit_count() == 1:
            return self._derived("remainder", left, right + 1)
        if name in ("divsi", "divui", "remsi", "remui") and self.are_natural(right - 1):
            return self._derived("quotient" if name[0] == "d" else "remainder", left, right)
        return None

    def compare(self, predicate: str, left: Value, right: Value, width: int) -> Condition:
        left, right = self.exact(left, width), self.exact(right, width)
        if predicate in ("eq", "ne"):
            equal = Condition(if_true=(left - right, right - left))
            return equal if predicate == "eq" else equal.negated()
        if predicate[0] == "u" and not self.are_natural(left, right):
            return Condition()
        excess = left - right if predicate[1] == "l" else right - left
        if predicate[2] == "t":
            excess += 1
        return Condition((excess,), (excess * -1 + 1,))


def same_argument(left: Value, right: Value) -> tuple[Pointer, Pointer]:
    if isinstance(left, Pointer) and isinstance(right, Pointer) and left.argument == right.argument:
        return left, right
    raise Unproved("chooses between pointers to different arguments")
