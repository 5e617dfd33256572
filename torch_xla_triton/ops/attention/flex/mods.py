"""A `score_mod`, its gradient and a `mask_mod`, as one list of steps on scalars."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Unfusable(Exception):
    """The kernels cannot take this call. The message says why."""


class Step(NamedTuple):
    # "input", "constant", "load", or one of the operations in printing.py.
    operation: str
    # Triton's name for the type of its result. Floats of 16 bits are held in float32.
    type: str
    # The numbers of earlier steps. A load's are its indices.
    operands: tuple[int, ...] = ()
    # A constant's value, or the position of a load's tensor among the captured ones.
    value: Any = None


# Every list of steps starts with these. The last is the gradient of the modified score.
SCORE, BATCH, HEAD, QUERY, KEY, UPSTREAM = range(6)
INPUTS = tuple(Step("input", name) for name in ("float32", *["int32"] * 4, "float32"))


class Mods(NamedTuple):
    """All fields but the first hold the numbers of steps."""

    steps: tuple[Step, ...]
    score: int
    # None if it hides nothing.
    mask: int | None
    # None if the call needs no gradient.
    score_grad: int | None
    # Each load from a tensor that needs a gradient, with the gradient of what it loaded.
    load_grads: tuple[tuple[int, int], ...]

    @staticmethod
    def from_lists(fields: list[Any]) -> "Mods":
        """As JSON gives it back."""
        steps, score, mask, score_grad, load_grads = fields
        steps = tuple(Step(name, type, tuple(of), value) for name, type, of, value in steps)
        return Mods(steps, score, mask, score_grad, tuple(map(tuple, load_grads)))

    @property
    def learned(self) -> list[int]:
        """The positions of the captured tensors that get a gradient."""
        return sorted({self.steps[load].value for load, _ in self.load_grads})

    def needed_for(self, results: Iterable[int]) -> list[int]:
        """`results` and all that they follow from, in order."""
        needed = set(results)
        for number in reversed(range(len(self.steps))):
            if number in needed:
                needed.update(self.steps[number].operands)
        return sorted(needed)

    def tables(self) -> list[int]:
        """For each load that reads a whole tile, the position of its tensor."""
        return [
            step.value
            for number, step in enumerate(self.steps)
            if step.operation == "load" and {QUERY, KEY} <= set(self.needed_for([number]))
        ]
