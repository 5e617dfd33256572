"""Running one pending graph as several. csrc/torch/cuts.cc does the work.

Note [Cuts]

XLA compiles a graph whole, so its cost grows with a loop's length, and one new size anywhere makes
all of it new. A pending graph that has not been compiled before is therefore looked at first, with
its nodes in the order in which they were traced. It is cut in two ways:

- Between *repetitions*: calls of a model with the same weights, or a long run of equal rounds. The
  parts are then equal, and share one compiled graph. See repetitions.cc.
- Around what *varies*. Graphs that differ only in shapes and attributes are compared node by node.
  If the nodes that differ are the lesser part, they run apart from the rest from then on. A mask's
  count and the edges of a padded graph are expected to vary from the start. See variation.cc.

The parts run in order. After each, the nodes that used its results are changed to read buffers, and
get the hashes that they would have had if they had been traced that way. So each node runs once,
and what follows is as after a read at that point. See split.cc.

A varying part is often new, and compiling even a tiny graph takes longer than copying megabytes. So
one that only moves data or counts is computed on the host. See xla/evaluation.py.

A graph with collectives or shardings is not cut.
"""

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.xla import counters, evaluation, graphs, proto, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES

# Moving this many bytes through the host takes about as long as compiling a small graph. A graph
# that has cost as much there is compiled after all.
_BYTES_PER_COMPILATION = 32 << 20
# Each run also waits for the device, which keeps the host from working ahead.
_BYTES_PER_RUN = 2 << 20


def mark_count(tensor: torch.Tensor) -> torch.Tensor:
    """For a result whose length depends on values. What has that size runs apart from a model."""
    _tensors.note_count(len(tensor))
    return tensor


def mark_padded_input(tensor: torch.Tensor) -> torch.Tensor:
    """For a graph that runs at rounded-up sizes. What makes the input runs apart from it."""
    _tensors.mark_edge(tensor, False)
    return tensor


def mark_padded_result(tensor: torch.Tensor) -> torch.Tensor:
    """The same for what uses a result of that graph."""
    _tensors.mark_edge(tensor, True)
    return tensor


def run_on_host(values: list[torch.Tensor], earlier_runs: int) -> list[torch.Tensor]:
    """The pending values as uploads, or none if their graph should be compiled."""
    if not xlac.may_execute():
        return []
    xlac.wait_for_device()
    try:
        module, inputs = graphs.lower("on_host", values, [])
        program = evaluation.Program(proto.Module.FromString(module))
    except (evaluation.Inexact, RuntimeError):  # If it cannot be lowered, compiling will say why.
        return []
    cost = (earlier_runs + 1) * (program.byte_count + _BYTES_PER_RUN)
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    if (
        cost > _BYTES_PER_COMPILATION
        or any(map(xlac.is_placeholder, tensors))
        or {each.device for each in tensors} != {values[0].device}
        or [each.dtype for each in tensors] != [array.dtype for array in program.inputs]
    ):
        return []
    try:
        results = program(getattr(xlac.BINDINGS, xlac.READ_ALL)(tensors))
    except (evaluation.Inexact, RuntimeError):  # An input may be spoiled. See Note [Checks].
        return []
    uploads = [xlac.upload(result, values[0].device) for result in results]
    # The next graph takes each in the type and shape that torch_xla has declared for it.
    for upload, result, value in zip(uploads, results, values, strict=True):
        name = ELEMENT_TYPES[result.dtype].name
        if not xlac.element_type(upload) == xlac.element_type(value) == name:
            return []
        if upload.shape != value.shape:
            return []
    counters.add("TritonHostGraphs")
    return uploads
