"""Positions in an array, as sums of multiples of the digits of a kernel's counters."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Strides = tuple[int, ...]


class Unfusable(Exception):
    """A kernel cannot compute this group, so XLA does."""


class Digit(NamedTuple):
    """`counter // divisor % size * factor`."""

    counter: str
    divisor: int
    size: int
    factor: int


class Index(NamedTuple):
    """Equal positions are equal tuples, if `combined` made them."""

    digits: tuple[Digit, ...] = ()
    offset: int = 0

    @property
    def counters(self) -> frozenset[str]:
        return frozenset(digit.counter for digit in self.digits)

    def text(self, extents: Mapping[str, int]) -> str:
        """An expression for it, where each counter is below its extent."""
        terms = []
        for counter, divisor, size, factor in self.digits:
            term = counter + f" // {divisor}" * (divisor > 1)
            term += f" % {size}" * (divisor * size < extents[counter])
            terms.append(term + f" * {factor}" * (factor > 1))
        return " + ".join([*terms, *[str(self.offset)] * bool(self.offset or not terms)])


def counting(counter: str, extent: int, factor: int = 1) -> Index:
    return Index((Digit(counter, 1, extent, factor),) if extent > 1 else ())


def combined(parts: Iterable[Index], factors: Iterable[int]) -> Index:
    """The sum of their products."""
    scaled, offset = [], 0
    for part, factor in zip(parts, factors, strict=True):
        scaled += [d._replace(factor=d.factor * factor) for d in part.digits if factor]
        offset += part.offset * factor
    digits: list[Digit] = []
    for digit in sorted(each for each in scaled if each.size > 1):
        if digits and _continues(digits[-1], digit):
            digits[-1] = digits[-1]._replace(size=digits[-1].size * digit.size)
        else:
            digits.append(digit)
    return Index(tuple(digits), offset)


def _continues(low: Digit, high: Digit) -> bool:
    return high == Digit(low.counter, low.divisor * low.size, high.size, low.factor * low.size)


def by_dimension(flat: Index, sizes: Sequence[int], strides: Strides) -> list[Index]:
    """The position along each dimension, from that in memory."""
    parts = [_along(flat, size, stride) for size, stride in zip(sizes, strides, strict=True)]
    is_inside = all(_greatest(part) < size for part, size in zip(parts, sizes, strict=True))
    if not is_inside or combined(parts, strides) != flat:
        raise Unfusable
    return parts


def moved(flat: Index, sizes: Sequence[int], old: Strides, new: Strides) -> Index:
    """The same element's position under other strides."""
    return flat if old == new else combined(by_dimension(flat, sizes, old), new)


def _along(flat: Index, size: int, stride: int) -> Index:
    if size == 1:
        return Index()
    digits = []
    for counter, divisor, own_size, factor in flat.digits:
        low, high = max(factor, stride), min(factor * own_size, stride * size)
        if low < high:
            digits.append(Digit(counter, divisor * (low // factor), high // low, low // stride))
    return Index(tuple(digits), flat.offset // stride % size)


def _greatest(index: Index) -> int:
    return index.offset + sum((digit.size - 1) * digit.factor for digit in index.digits)


def strides_in(order: Sequence[int], sizes: Sequence[int]) -> Strides:
    """`order` goes from the slowest dimension to the fastest. One of size 1 gets the stride 0."""
    strides, step = [0] * len(sizes), 1
    for dimension in reversed(order):
        strides[dimension] = step if sizes[dimension] > 1 else 0
        step *= sizes[dimension]
    return tuple(strides)


def row_major(sizes: Sequence[int]) -> Strides:
    return strides_in(range(len(sizes)), sizes)


def order_of(strides: Strides) -> tuple[int, ...]:
    """Dimensions of size 1 stay in their places."""
    rest = iter(sorted((d for d, s in enumerate(strides) if s), key=lambda d: -strides[d]))
    return tuple(next(rest) if stride else own for own, stride in enumerate(strides))


class Run(NamedTuple):
    """The elements that a reduction joins: `count` of them, `step` apart in memory."""

    step: int
    count: int  # type: ignore[assignment]

    @staticmethod
    def of(dimensions: Iterable[int], sizes: Sequence[int], strides: Strides) -> "Run | None":
        spans = [(strides[each], sizes[each]) for each in dimensions if sizes[each] > 1]
        if not spans:
            return None
        run = Run(min(spans)[0], math.prod(size for _, size in spans))
        return run if math.prod(max(spans)) == run.span else None

    @property
    def span(self) -> int:
        return self.step * self.count
