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

A varying part is often new, so it is not compiled if that can be helped. See varying_parts.py.

A graph with collectives or shardings is not cut.
"""

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.runtime import varying_parts


def mark_count(tensor: torch.Tensor) -> torch.Tensor:
    """For a result whose length depends on values. What has that size runs apart from a model."""
    _tensors.note_count(len(tensor))
    return tensor


def mark_padded_input(tensor: torch.Tensor) -> torch.Tensor:
    """For a graph that runs at rounded-up sizes. What makes the input runs apart from it."""
    _tensors.mark_edge(tensor, False)
    varying_parts.note_padded(tensor.shape)
    return tensor


def mark_padded_result(tensor: torch.Tensor) -> torch.Tensor:
    """The same for what uses a result of that graph."""
    _tensors.mark_edge(tensor, True)
    varying_parts.note_padded(tensor.shape)
    return tensor
