"""A backward pass on the CPU before the first XLA tensor breaks every later one on XLA.

Autograd starts one thread for each device at its first pass, and torch_xla 2.9 reports no device
until it has started. Threads are shared by index, so those of the GPUs that torch sees will do.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.xla import xlac


def start_xla_first(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not xlac.runtime_is_initialized() and not torch.cuda.is_available():
            xlac.start_runtime()
        return run_backward(*args, **kwargs)

    return wrapper
