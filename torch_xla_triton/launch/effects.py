"""Keeps the launches of kernels that print or assert.

torch_xla runs what a live tensor depends on, and such a kernel's results may be unused.
"""

import atexit

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.runtime import threads
from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.locking import exclusive

_results: list[torch.Tensor] = []


def keep_until_computed(result: torch.Tensor) -> None:
    with exclusive:
        _forget_computed()
        # Not the result itself, whose buffer the next graph may want to reuse.
        _results.append(xlac.iota([1], result))


def _forget_computed() -> None:
    # A sync computes them all, so if the oldest is pending, the rest are too.
    while _results and not _is_due(_results[0]):
        del _results[0]


def _is_due(result: torch.Tensor) -> bool:
    return xlac.are_pending([result])[0] and not _tensors.is_set_aside(result)


@atexit.register
def _compute_the_rest() -> None:
    if not _results or threads.is_forked():
        return
    _forget_computed()
    for result in _results:
        xlac.compute([result])
    xlac.wait_for_device()
