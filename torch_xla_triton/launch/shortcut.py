"""Repeats a launch that was seen before, without Triton's binder or our own analysis.

It takes only the plainest launches: whole tensors that share no memory, and simple values. Those
are compared exactly, so nothing of Triton's specialization is guessed here.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from torch_xla_triton.hlo import counters
from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.launch import launcher
from torch_xla_triton.tensors import fresh, geometry, storage

_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_EXACT = frozenset((int, bool, str, type(None), tl.dtype))
_MAX_ENTRIES = 1024


class _Entry(NamedTuple):
    kernel: Kernel
    # Where the buffers' tensors stand among the launch's tensors, and the written ones among those.
    buffers: tuple[int, ...]
    written: tuple[int, ...]
    # By the grid, and by which written tensors are fresh.
    launches: dict[Hashable, tuple[Any, Any]]


class Shortcut:
    """One attempt to launch `function`. After a miss, `remember` makes the next one a hit."""

    __slots__ = ("_entries", "_key", "_tensors", "grid")

    def __init__(
        self, function: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.grid = grid
        self._key: Hashable = None
        self._tensors: list[torch.Tensor] = []
        tensors = self._tensors
        key = [jit.compile_state(function), *kwargs]
        for value in (*args, *kwargs.values()):
            kind = type(value)
            if kind is tl.constexpr:
                key.append(kind)
                value = value.value
                kind = type(value)
            if kind in _TENSORS:
                if not (value.is_xla and storage.is_wrapper(value) and geometry.is_whole(value)):
                    return
                tensors.append(value)
                key += value.dtype, value.shape, value.get_device()
            elif kind in _EXACT:
                key += kind, value
            elif kind is float:
                key += kind, value.hex()
            else:
                return
        if tensors and len({id(tensor.untyped_storage()) for tensor in tensors}) == len(tensors):
            self._key = tuple(key)
            self._entries: dict[Hashable, _Entry] = function.__dict__.setdefault(
                "_xla_shortcuts", {}
            )

    def take(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The compiled kernel, if it was launched."""
        entry = self._key and self._entries.get(self._key)
        if not entry or launcher.this_thread.trial or jit.needs_tritons_checks(function):
            return None
        if callable(self.grid):
            self.grid = self.grid(arguments.bind(function, args, kwargs))
        tensors = self._tensors
        are_fresh = [fresh.is_fresh(tensors[position]) for position in entry.written]
        site, plan = entry.launches.get(self._variant(are_fresh), (None, None))
        if site is None or site.varying:
            return None

        counters.add("TritonLaunches")
        inputs = [tensors[entry.buffers[buffer]] for buffer in plan.inputs or plan.outputs[:1]]
        for position, is_fresh, result in zip(
            entry.written, are_fresh, plan.call(inputs), strict=False
        ):
            (storage.overwrite if is_fresh else storage.update)(tensors[position], result)
            storage.drop_old_value(tensors[position])
        return entry.kernel.compiled

    def remember(self, kernel: Kernel, launched: launcher.Launched) -> None:
        site, plan, memory = launched
        positions = {id(tensor): position for position, tensor in enumerate(self._tensors)}
        if (
            not self._key
            or site.varying
            or not plan.outputs
            or not all(id(t) in positions for t in memory.tensors)
        ):
            return
        if len(self._entries) >= _MAX_ENTRIES:
            self._entries.clear()
        buffers = tuple(positions[id(tensor)] for tensor in memory.tensors)
        written = tuple(buffers[buffer] for buffer in plan.outputs)
        entry = self._entries.setdefault(self._key, _Entry(kernel, buffers, written, {}))
        if variant := self._variant([buffer not in plan.inputs for buffer in plan.outputs]):
            entry.launches[variant] = site, plan

    def _variant(self, are_fresh: list[bool]) -> Hashable:
        if type(self.grid) is not tuple or any(type(size) is not int for size in self.grid):
            return None
        return self.grid, *are_fresh
