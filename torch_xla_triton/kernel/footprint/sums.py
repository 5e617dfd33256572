"""A kernel's integers as sums of terms, and the bounds of those over a range of programs.

These are the integers of mathematics. A kernel's own wrap around, so a sum equals the kernel's
value only up to a multiple of 2**bits, until its bounds have shown that it fits.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

Interval = tuple[int, int]
# For each axis of a tile, where an operation such as a transposition puts it.
Move = tuple[int, ...]

# The search among facts is exponential in their number.
_MAX_FACTS = 8


@dataclass(frozen=True)
class ProgramId:
    axis: int


@dataclass(frozen=True)
class Lane:
    """An element's index along one axis of its tile."""

    axis: int
    size: int


@dataclass(frozen=True)
class Unknown:
    identity: int
    bounds: Interval
    # A tile that has moved has other values in its lanes. None for a scalar.
    moves: tuple[Move, ...] | None = ()


@dataclass(frozen=True)
class Derived:
    """What is not linear. A quotient or a remainder is of a number from 0 by one from 1."""

    # "product", "quotient", "remainder", "min", "max", or "either" of the two.
    kind: str
    left: "Sum"
    right: "Sum"
    # For "either": stands for the condition, so that two choices are never taken for equal.
    choice: "Sum | None" = None


Term = ProgramId | Lane | Unknown | Derived


@dataclass(frozen=True)
class Sum:
    constant: int
    # Each term with its factor, which is not 0.
    terms: frozenset[tuple[Term, int]] = frozenset()

    @staticmethod
    def of(term: Term) -> "Sum":
        return Sum(0, frozenset([(term, 1)]))

    @staticmethod
    def _collected(constant: int, factors: Mapping[Term, int]) -> "Sum":
        return Sum(constant, frozenset(item for item in factors.items() if item[1]))

    def __add__(self, other: "Sum | int") -> "Sum":
        if isinstance(other, int):
            return Sum(self.constant + other, self.terms)
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        return Sum._collected(self.constant + other.constant, factors)

    def __sub__(self, other: "Sum | int") -> "Sum":
        return self + other * -1

    def __mul__(self, scale: int) -> "Sum":
        factors = {term: factor * scale for term, factor in self.terms}
        return Sum._collected(self.constant * scale, factors)

    @property
    def size(self) -> int:
        """How many terms it has, at all depths."""
        inner = (t.left.size + t.right.size for t, _ in self.terms if isinstance(t, Derived))
        return len(self.terms) + sum(inner)

    def moved(self, move: Move) -> "Sum":
        return Sum(self.constant, frozenset((_moved(t, move), factor) for t, factor in self.terms))


def _moved(term: Term, move: Move) -> Term:
    if isinstance(term, Lane):
        return Lane(move[term.axis], term.size)
    if isinstance(term, Derived):
        choice = term.choice and term.choice.moved(move)
        return Derived(term.kind, term.left.moved(move), term.right.moved(move), choice)
    if isinstance(term, Unknown) and term.moves is not None:
        return replace(term, moves=(*term.moves, move))
    return term


def consequences(fact: Sum) -> Iterator[Sum]:
    """A fact is a sum that is at most 0. What is below a minimum is below both its sides."""
    yield fact
    for term, factor in fact.terms:
        if isinstance(term, Derived) and term.kind == ("min" if factor < 0 else "max"):
            for side in term.left, term.right:
                yield fact + (side - Sum.of(term)) * factor


class Programs:
    """A box of program ids."""

    def __init__(self, ids: Sequence[Interval]) -> None:
        self._ids = ids
        self._derived: dict[Derived, Interval] = {}

    def bounds(self, value: Sum) -> Interval:
        low = high = value.constant
        for term, factor in value.terms:
            ends = [end * factor for end in self._term_bounds(term)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def rule_out(self, facts: Sequence[Sum]) -> bool:
        """Whether the facts cannot all hold in any of these programs."""
        return any(self.bounds(fact)[0] > 0 for fact in facts)

    def prove(self, claim: Sum, facts: Sequence[Sum]) -> bool:
        """Whether `claim` is at most 0 wherever all `facts` are.

        Taking a positive multiple of a fact from the claim can only raise it. The multiples that
        are tried are those that cancel a term.
        """
        if self.bounds(claim)[1] <= 0:
            return True
        factors, facts = dict(claim.terms), facts[:_MAX_FACTS]
        return any(
            self.prove(claim - fact * multiple, facts[position + 1 :])
            for position, fact in enumerate(facts)
            for multiple in {factors.get(term, 0) // factor for term, factor in fact.terms}
            if multiple > 0
        )

    def _term_bounds(self, term: Term) -> Interval:
        if isinstance(term, ProgramId):
            return self._ids[term.axis]
        if isinstance(term, Lane):
            return 0, term.size - 1
        if isinstance(term, Unknown):
            return term.bounds
        if term not in self._derived:
            sides = self.bounds(term.left), self.bounds(term.right)
            self._derived[term] = _combined(term.kind, *sides)
        return self._derived[term]


def _combined(kind: str, left: Interval, right: Interval) -> Interval:
    (a, b), (c, d) = left, right
    if kind == "product":
        corners = a * c, a * d, b * c, b * d
        return min(corners), max(corners)
    if kind == "quotient":
        return a // d, b // c
    if kind == "remainder":
        is_one_period = c == d and a // c == b // c
        return (a % c, b % c) if is_one_period else (0, min(b, d - 1))
    if kind == "min":
        return min(a, c), min(b, d)
    if kind == "max":
        return max(a, c), max(b, d)
    return min(a, c), max(b, d)
