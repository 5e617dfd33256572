"""A model's recorded steps, kept for as long as it lives and stays as it was."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch_xla
from torch.utils import _pytree as pytree

from torch_xla_triton.steps.recorder import Recorder, undisturbed
from torch_xla_triton.steps.recording import Expired, Recording
from torch_xla_triton.steps.watching import Snapshot
from torch_xla_triton.xla import graphs, xlac

_MAX_RECORDINGS = 64
_recordings: weakref.WeakKeyDictionary[Any, dict[Hashable, Recording]] = weakref.WeakKeyDictionary()


class Watched:
    """A model for the length of one `generate`, during which only recording may change it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.look()

    def look(self) -> None:
        self.facts = Snapshot({"model": self.model}).facts


class Graph:
    """`step(*args)`, with no Python but this."""

    def __init__(self, watched: Watched, step: Callable[..., Any], key: Hashable) -> None:
        self._watched, self._model, self._step, self._key = watched, watched.model, step, key
        self._recording: Recording | None = None
        self._tensors: list[torch.Tensor] = []
        # For each argument that the graph reads, its position in `_tensors` and its own.
        self._arguments: list[tuple[int, int]] = []

    def __call__(self, *args: Any, consumed: Sequence[torch.Tensor] = ()) -> Any:
        """The buffers of `consumed`, which are among `args`, are reused for the results."""
        given = [leaf for leaf in pytree.tree_leaves(args) if leaf is not None]
        if self._recording is None:
            self._recording = self._prepared(args, given, consumed, self._full_key(given))
        try:
            return self._run(self._recording, given)
        except Expired:
            self._recording = self._prepared(args, given, consumed, None)
            return self._run(self._recording, given)

    def _prepared(
        self,
        args: Sequence[Any],
        given: Sequence[torch.Tensor],
        consumed: Sequence[torch.Tensor],
        key: Hashable,
    ) -> Recording:
        known = _recordings.setdefault(self._model, {})
        if (recording := known.get(key)) is None:
            recording = self._record(args, given, consumed)
            self._watched.look()
            known[self._full_key(given)] = recording
            if len(known) > _MAX_RECORDINGS:
                del known[next(iter(known))]
        self._tensors = []
        return recording

    def _full_key(self, given: Sequence[torch.Tensor]) -> Hashable:
        return self._key, self._watched.facts, *(t.shape for t in given)

    def _run(self, recording: Recording, given: Sequence[torch.Tensor]) -> Any:
        is_first = not self._tensors
        if is_first:
            self._tensors = recording.gather(given)
            owners = enumerate(place.owner for place in recording.places)
            self._arguments = [(i, owner) for i, owner in owners if isinstance(owner, int)]
        for position, argument in self._arguments:
            self._tensors[position] = given[argument]
        if is_first:
            torch_xla.sync()
        return recording.run(self._tensors, given)

    @undisturbed()
    def _record(
        self, args: Sequence[Any], given: Sequence[torch.Tensor], consumed: Sequence[torch.Tensor]
    ) -> Recording:
        name = type(self._model).__name__
        xlac.compute([*self._model.parameters(), *self._model.buffers()])
        # A model may set something up in its first call, but not in every call.
        for _ in range(2):
            recorder, before = Recorder(given), Snapshot({"model": self._model}, detailed=True)
            try:
                with recorder.tracing():
                    result = self._step(*args)
            except BaseException as error:
                recorder.undo()
                if graphs.REFUSED_EXECUTION not in str(error):
                    raise
                raise NotImplementedError(
                    f"decode: {name} reads a tensor on the host, so its steps cannot be graphs."
                ) from error
            changed = before.differences(Snapshot({"model": self._model}, detailed=True))
            if recorder.has_effects():
                changed.append("one of its tensors")
            if not changed:
                return recorder.finish(result, len(given), (), consumed)
            recorder.undo()
            del recorder, result
        raise NotImplementedError(f"decode: each step of {name} changes {changed[0]}.")
