"""Slices whose positions move. csrc/torch/positions.cc finds them, and window.cc calls on this.

Note [Positions]

A slice's position is part of its graph, so `data[i : i + 4]` would compile one for each `i`. A
*moving* slice is a dynamic slice instead, whose start is uploaded. That costs an upload, and hides
the position from XLA, so a model's own slices stay *fixed*. Both forms give the same values.

Slices and selects in a row count as one, as in `cache[layer, :, i]`. Its *shape* is its source's
sizes and its own. Slices of one shape start to move:

- in one storage, when a later graph has a new position in it, as for a data set. The first time
  that a graph only adds to the old positions does not count;
- in all storages, when two later graphs have had new positions in new ones, as for activations;
- for the rest of a graph, once it has had very many positions, as in a long loop. The loop's rounds
  are then alike, and can share a graph;
- when a graph finds many unused pieces of one tensor, as `for row in data` leaves. These *wait*
  without values, and give them up again after each use, unless many are used at once.

In a backward pass, a slice also moves if the last one of its shape before that pass did.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch_xla
from torch_xla.core import xla_builder

from torch_xla_triton import _tensors
from torch_xla_triton.patching import at_init, leave_uncompiled
from torch_xla_triton.xla import counters, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES, dtype_problem
from torch_xla_triton.xla.locking import exclusive

Mode = _tensors.PositionMode
Sizes = tuple[int, ...]

# Notes a use of a view's memory, and says whether the view's offset should be data.
is_moving = _tensors.is_moving
is_waiting_piece = _tensors.is_waiting_piece


@contextlib.contextmanager
def mode(chosen: Mode) -> Iterator[None]:
    """For the views that are read or written meanwhile. Other threads wait."""
    with exclusive:
        before = _tensors.set_position_mode(chosen)
        try:
            yield
        finally:
            _tensors.set_position_mode(before)


@at_init()
def _install() -> None:
    """torch_xla builds a slice's position into the graph, and so compiles again when it moves."""
    _tensors.install_moving_slices(*map(leave_uncompiled, (_are_possible, _take, _put)))


def _are_possible(dtype: torch.dtype) -> bool:
    """Under SPMD, a dynamic slice of a sharded dimension would gather the whole tensor."""
    return _is_carried(dtype) and not torch_xla.runtime.is_spmd()


@functools.cache
def _is_carried(dtype: torch.dtype) -> bool:
    return dtype_problem(dtype) is None


def _take(source: torch.Tensor, starts: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return _apply([source], starts, tuple(sizes))


def _put(source: torch.Tensor, starts: Sequence[int], part: torch.Tensor) -> torch.Tensor:
    return _apply([source, part], starts, tuple(part.shape))


def _apply(operands: list[torch.Tensor], starts: Sequence[int], part: Sizes) -> torch.Tensor:
    counters.add("TritonMovingSlices")
    source = operands[0]
    element = ELEMENT_TYPES[source.dtype].name
    computation = _computation(element, tuple(source.shape), part, len(operands) == 2)
    # A buffer of its own: one that it shared with an equal number would change the graph.
    uploaded = xlac.upload(torch.from_numpy(np.array(starts, np.int64)), source.device)
    types = (element,) * len(operands) + ("s64",)
    [result] = xlac.apply_computation(computation, types, [*operands, uploaded])
    # torch_xla calls a node's unsigned results signed.
    return result if result.dtype == source.dtype else result.to(source.dtype)


@functools.lru_cache(maxsize=1024)
def _computation(element: str, whole: Sizes, part: Sizes, writes: bool) -> Any:
    name = "put_slice" if writes else "take_slice"
    builder = xla_builder.create_builder(name)
    shapes = [(element, whole), *[(element, part)] * writes, ("s64", [len(whole)])]
    source, *written, uploaded = (
        xla_builder.mkparam(builder, number, xla_builder.mkshape(*shape))
        for number, shape in enumerate(shapes)
    )
    starts = [
        uploaded.slice([dim], [dim + 1]).reshape([])
        if part[dim] < size
        else xlac.scalar(builder, 0, "s64")
        for dim, size in enumerate(whole)
    ]
    if writes:
        return source.dynamic_update_slice(written[0], starts).build(name)
    return source.dynamic_slice(starts, part).build(name)
