"""Keeps the launches of kernels that only print or assert.

torch_xla runs what a live tensor depends on, and nothing else refers to such a kernel's result.
"""

import atexit
import threading

import torch

from torch_xla_triton.xla import xlac

_results: list[torch.Tensor] = []
_lock = threading.Lock()


def keep_until_computed(result: torch.Tensor) -> None:
    with _lock:
        _forget_computed()
        _results.append(result)


def _forget_computed() -> None:
    # A sync computes them all, so if the oldest is pending, the rest are too.
    while _results and not xlac.are_pending(_results[:1])[0]:
        del _results[0]


@atexit.register
def _compute_the_rest() -> None:
    _forget_computed()
    for result in _results:
        xlac.compute([result])
    xlac.wait_for_device()
