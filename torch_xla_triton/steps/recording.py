"""One call of a step, traced and compiled so that it can run again on the same tensors."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch_xla
from torch.utils import _pytree as pytree

from torch_xla_triton.steps.shared_results import View
from torch_xla_triton.steps.table_guards import TableGuards
from torch_xla_triton.tensors import layouts, storage
from torch_xla_triton.xla import graphs, random_state
from torch_xla_triton.xla.locking import exclusive

# An item of a step's return value. None stands for the graph's next result, and a tuple wraps a
# Python value.
Leaf = View | tuple[Any] | None

_LARGEST_COMPARED = 64


class Expired(Exception):
    """A tensor that the recording needs is gone or changed, or XLA has dropped the graph."""


class Place(NamedTuple):
    """Where a tensor that the step uses is found before each call."""

    # A position among the call's own tensors, or a tensor that lives on between calls.
    owner: int | weakref.ref[torch.Tensor]
    # "itself", its "grad", or its "base".
    part: str = "itself"

    def find(self, given: Sequence[torch.Tensor]) -> Any:
        owner = given[self.owner] if isinstance(self.owner, int) else held(self.owner())
        if owner is None or self.part == "itself":
            return owner
        return owner.grad if self.part == "grad" else storage.base_of(owner)

    def describe(self, tensor: torch.Tensor, given: Sequence[torch.Tensor]) -> Any:
        """What the graph assumes of the tensor. For a base, also where the view lies in it."""
        own = tensor.shape, tensor.stride(), tensor.dtype
        if self.part != "base" or (view := Place(self.owner).find(given)) is None:
            return own
        return *own, view.shape, view.stride(), view.storage_offset()

    @property
    def identity(self) -> tuple[int, str]:
        return self.owner if isinstance(self.owner, int) else id(self.owner()), self.part


@dataclass
class Recording:
    hash: bytes
    # The tensors that the graph reads or writes, and their descriptions.
    places: list[Place]
    types: list[Any]
    # Each parameter: a position in `places`, a constant, or None for the random root.
    inputs: list[int | torch.Tensor | None]
    # The parameters whose buffers the graph may reuse.
    given_up: list[int]
    # The step's return value, flattened.
    leaves: list[Leaf]
    # The graph's results begin with this many storages, each shared by several returned tensors.
    memory_count: int
    structure: pytree.TreeSpec
    # The tensors that a backward pass reaches, each with whether it had a gradient to add to.
    had_grads: list[tuple[Place, bool]]
    # The tensors whose `grad` the step replaces, each with whether the next result is the new one.
    grads: list[tuple[Place, bool]]
    # The graph's results end with the new values of the tensors at these positions in `places`.
    updated: list[int]
    # The strides of all results but those last ones.
    strides: list[tuple[int, ...]]
    # How far each run moves the random state on.
    draws: int
    # Whether the graph has one more result, which is the report of Note [Checks].
    has_report: bool
    tables: TableGuards

    def gather(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Finds and checks the tensors that `run` takes. Sync between the two calls."""
        tensors = [place.find(given) for place in self.places]
        for place, tensor, expected in zip(self.places, tensors, self.types, strict=True):
            if tensor is None or place.describe(tensor, given) != expected:
                raise Expired
            storage.unwrap(tensor)  # Brings an alias up to date.
        for place, had_grad in self.had_grads:
            owner = place.find(given)
            if owner is None or (owner.grad is not None) != had_grad:
                raise Expired
        return tensors

    @exclusive  # Other threads must not see an updated tensor between its donation and its update.
    def run(self, tensors: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> Any:
        """Changes nothing if it raises Expired."""
        if not self.tables.hold(given):
            raise Expired
        is_random = self.draws or self._takes_root
        drawing = random_state.root_for(torch_xla.device(), self.draws)
        try:
            with drawing if is_random else contextlib.nullcontext() as root:
                inputs = [
                    root if source is None else tensors[source] if type(source) is int else source
                    for source in self.inputs
                ]
                values = graphs.run(self.hash, inputs, self.given_up)
        except RuntimeError as error:
            if graphs.DROPPED_GRAPH in str(error):
                raise Expired from error
            raise
        if self.has_report:
            values.pop()
        results = itertools.chain(
            map(layouts.like, values, self.strides), values[len(self.strides) :]
        )
        memories = list(itertools.islice(results, self.memory_count))

        def value_of(leaf: Leaf) -> Any:
            if isinstance(leaf, View):
                return leaf.take(tensors, memories)
            return next(results) if leaf is None else leaf[0]

        leaves = list(map(value_of, self.leaves))
        for place, has_grad in self.grads:
            place.find(given).grad = next(results) if has_grad else None
        storage.overwrite_all([tensors[position] for position in self.updated], list(results))
        return pytree.tree_unflatten(leaves, self.structure)

    @functools.cached_property
    def arguments(self) -> list[tuple[int, Place]]:
        """The places that belong to the call's own tensors, with their positions."""
        return [(i, place) for i, place in enumerate(self.places) if isinstance(place.owner, int)]

    @functools.cached_property
    def _takes_root(self) -> bool:
        return any(source is None for source in self.inputs)

    @property
    def pattern(self) -> tuple[Any, ...]:
        """Which gradients existed, and where views lay. Each pattern needs a graph of its own."""
        grads = sorted((place.identity, had_grad) for place, had_grad in self.had_grads)
        places = zip(self.places, self.types, strict=True)
        return grads, [described for place, described in places if place.part == "base"]

    def difference(self, earlier: "Recording") -> str | None:
        """How this differs from an earlier recording of the same step, or None if it does not."""
        fields = [
            (r.hash, r.draws, [p.identity for p in r.places], r.updated, r.pattern, r.structure)
            for r in (self, earlier)
        ]
        if fields[0] != fields[1]:
            return "its graph differs from one call to the next"
        if self.leaves != earlier.leaves:
            return "it returns a Python value that changes"
        if not all(map(_same_input, self.inputs, earlier.inputs)):
            return "it sends the device a number or a tensor that changes"
        return None


def _same_input(first: int | torch.Tensor | None, second: int | torch.Tensor | None) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return type(first) is type(second) and first == second
    if len(set(graphs.buffer_handles([first, second]))) == 1:
        return True
    # Python numbers are uploaded anew by each trace.
    if first.numel() > _LARGEST_COMPARED:
        return False
    # Bytes are compared, since a NaN is not equal to itself.
    return torch.equal(*(each.cpu().flatten().view(torch.uint8) for each in (first, second)))


def held(value: Any) -> Any:
    """A tensor that only C++ has been keeping alive must be told that Python holds it again."""
    if isinstance(value, torch.Tensor):
        value._fix_weakref()  # type: ignore[attr-defined]
    return value
