"""Chooses the bucket for each call of a graph. See Note [Buckets].

A new bucket costs a compilation, and a loose one costs time and memory in every step. The choice
follows from the sizes of the graph's earlier calls, and never from timing or from a cache, so a
seeded run repeats.
"""

import collections
import contextvars
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from torch_xla_triton import _tensors
from torch_xla_triton.compile.buckets.sizes import formula_of

Sizes = tuple[int, ...]
# A capacity for each symbol, or None for one that keeps its true size.
Capacities = tuple[int | None, ...]

# Work is counted in the elements of all results. An operator takes a GPU as long to start as this
# many take to compute.
_WORK_TO_START = 1 << 19
# Padding may double the work, up to this much, which takes a GPU some tens of milliseconds.
_AFFORDABLE_WORK = 1 << 33
# It may always add this share.
_AFFORDABLE_SHARE = 0.25
# A bucket that is too loose still serves, until it has wasted this much for each of the graph's
# results. That takes a GPU about a third as long as compiling a tighter one takes the host.
_WORK_TO_COMPILE = 1 << 30
_LEAST_CAPACITY = 32
# Sizes that have had this many steps, and most of all steps, get their exact graph.
_STEADY_STEPS = 100
# A small function may be given the same few shapes in every step, as an optimizer's helper is.
# Those of its first step run exactly, up to so many, and so many operators in all their graphs.
_MAX_INITIAL_SHAPES, _MAX_INITIAL_OPERATORS = 12, 1024
_MAX_REMEMBERED = 1 << 14

Step = tuple[int, int]
# As a first step, it lets no call run exactly. See first_batch.py.
_NO_STEP = (-2, -2)
expects_other_sizes = contextvars.ContextVar("expects_other_sizes", default=False)
# By Dynamo's number for a function, the step in which it was first compiled.
_first_steps: dict[int | None, Step] = {}
_last_backward_pass = -1


def _current_step() -> Step:
    """Changes when a graph runs, and with each backward pass through a compiled function."""
    return _tensors.last_settled(), _last_backward_pass


def note_backward_pass() -> None:
    global _last_backward_pass
    _last_backward_pass = max(_last_backward_pass, torch._C._current_graph_task_id())


class Origin(NamedTuple):
    """Of a graph: when its function was first compiled, and how many graphs that had before."""

    first_step: Step
    earlier_graphs: int


def note_compilation() -> Origin:
    """For each graph that Dynamo compiles."""
    own = torch._guards.CompileContext.current_compile_id()
    frame, earlier = (own.frame_id, own.frame_compile_id or 0) if own else (None, 0)
    if not earlier or frame not in _first_steps:
        if len(_first_steps) >= _MAX_REMEMBERED:
            _first_steps.clear()
        _first_steps[frame] = _current_step()
    if expects_other_sizes.get():
        _first_steps[frame] = _NO_STEP
    return Origin(_first_steps[frame], earlier)


def _rounded_up(size: int, rungs: int) -> int:
    """To one of `rungs` evenly spaced sizes after each power of two."""
    spacing = max((1 << max(size - 1, 1).bit_length() - 1) // rungs, 1)
    return -(-size // spacing) * spacing


class Ladder:
    """`limits` has the greatest value that Dynamo's guards allow for each symbol.

    A graph with no backward pass `is_quick_to_compile`.
    """

    def __init__(
        self, graph: fx.Graph, limits: Mapping[str, int], origin: Origin, is_quick_to_compile: bool
    ) -> None:
        self._is_quick_to_compile = is_quick_to_compile
        self._limits, self._first_step = limits, origin.first_step
        examples = tree_leaves([step.meta.get("val") for step in graph.nodes])
        self._shapes = collections.Counter(
            tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in each.shape)
            for each in examples
            if isinstance(each, torch.Tensor)
        )
        # Under `dynamic=True` every size has a symbol. Otherwise only those that have changed do.
        self._is_changing = [torch._dynamo.config.assume_static_by_default] * len(limits)
        self._first_sizes: Sizes | None = None
        self._open: list[Capacities] = []
        self._chosen: dict[Sizes, Capacities | None] = {}
        # For sizes whose bucket is too loose: a tighter one, and the work that it would save.
        self._loose: dict[Sizes, tuple[Capacities, int]] = {}
        self._wasted: collections.Counter[Capacities] = collections.Counter()
        self._steps: collections.Counter[Sizes] = collections.Counter()
        self._step, self._step_count = origin.first_step, 0
        self._in_this_step: set[Sizes] = set()
        self._initial: set[Sizes] = set()
        self._most_initial = min(_MAX_INITIAL_SHAPES, _MAX_INITIAL_OPERATORS // len(graph.nodes))
        # The first step's shapes that went to the function's earlier graphs will come here later.
        self._unseen_initial = origin.earlier_graphs * (origin.first_step == _current_step())

    def choose(self, sizes: Sizes, given: Capacities) -> Capacities | None:
        """None for the exact graph. `given` has the capacities of inputs that are padded."""
        self._count(sizes)
        if sizes in self._initial and self._open:
            self._initial.remove(sizes)
            self._forget(sizes)
        if sizes not in self._chosen:
            if len(self._chosen) >= _MAX_REMEMBERED:
                self._forget(next(iter(self._chosen)))
            self._chosen[sizes] = self._for_new(sizes, given)
        if sizes in self._loose:
            self._count_waste(sizes)
        return self._chosen[sizes]

    def refuse(self, sizes: Sizes) -> None:
        """These run exactly from now on."""
        self._forget(sizes)
        self._chosen[sizes] = None

    def _forget(self, sizes: Sizes) -> None:
        self._chosen.pop(sizes, None)
        self._loose.pop(sizes, None)

    def _count_waste(self, sizes: Sizes) -> None:
        tighter, saving = self._loose[sizes]
        self._wasted[tighter] += saving
        if self._wasted[tighter] >= _WORK_TO_COMPILE * self._shapes.total():
            if tighter not in self._open:
                self._open.append(tighter)
            for each in list(self._loose):
                self._forget(each)
            self._chosen[sizes] = tighter

    def _count(self, sizes: Sizes) -> None:
        if (step := _current_step()) != self._step:
            self._step, self._step_count, self._in_this_step = step, self._step_count + 1, set()
        if sizes in self._in_this_step:
            return
        if len(self._steps) >= _MAX_REMEMBERED:
            self._steps.clear()
            self._in_this_step.clear()
        self._in_this_step.add(sizes)
        self._steps[sizes] += 1
        if self._steps[sizes] >= max(_STEADY_STEPS, self._step_count / 2):
            self.refuse(sizes)

    def _is_initial(self) -> bool:
        """For sizes that are new."""
        if self._open or len(self._initial) >= self._most_initial:
            return False
        self._unseen_initial -= self._step != self._first_step
        return self._unseen_initial >= 0

    def _for_new(self, sizes: Sizes, given: Capacities) -> Capacities | None:
        self._first_sizes = self._first_sizes or sizes
        is_padded = [own not in (None, size) for own, size in zip(given, sizes, strict=True)]
        for i, size in enumerate(sizes):
            self._is_changing[i] |= is_padded[i] or size != self._first_sizes[i]
        if not any(self._is_changing) or (not any(is_padded) and self._is_initial()):
            self._initial.add(sizes)
            return None

        def fits(bucket: Capacities) -> bool:
            return all(
                (own is not None and own >= size and wanted in (None, own)) or not is_changing
                for own, size, wanted, is_changing in zip(
                    bucket, sizes, given, self._is_changing, strict=True
                )
            )

        true_work = self._work(sizes, sizes)
        affordable = true_work + max(
            _AFFORDABLE_SHARE * true_work, min(true_work, _AFFORDABLE_WORK)
        )
        known = sorted(filter(fits, self._open), key=lambda bucket: self._work(bucket, sizes))
        for bucket in (*known[:1], *self._candidates(sizes, given)):
            if self._work(bucket, sizes) <= affordable:
                break
        if bucket in self._open:
            return bucket
        if known:
            self._loose[sizes] = bucket, self._work(known[0], sizes) - self._work(bucket, sizes)
            return known[0]
        self._open.append(bucket)
        return bucket

    def _candidates(self, sizes: Sizes, given: Capacities) -> Iterator[Capacities]:
        """From the loosest to the tightest."""
        ladders = [(_LEAST_CAPACITY, 1), (1, 1), (1, 2), (1, 4), (1, 8)]
        is_busy = self._work(sizes, sizes) > 2 * _WORK_TO_START * self._shapes.total()
        for least, rungs in ladders[2:] if self._is_quick_to_compile and is_busy else ladders:
            yield tuple(
                (own or min(_rounded_up(max(size, least), rungs), limit)) if is_changing else None
                for size, own, limit, is_changing in zip(
                    sizes, given, self._limits.values(), self._is_changing, strict=True
                )
            )

    def _work(self, bucket: Capacities, sizes: Sizes) -> int:
        values = {
            name: own or size for name, own, size in zip(self._limits, bucket, sizes, strict=True)
        }

        def count(shape: tuple[object, ...]) -> int:
            return math.prod(n if isinstance(n, int) else formula_of(n)(values) for n in shape)

        return sum(n * (abs(count(shape)) + _WORK_TO_START) for shape, n in self._shapes.items())
