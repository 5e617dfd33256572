"""Some of torch_xla 2.9's bindings wait for the device while they hold the GIL.

The host back end's interpreter needs the GIL, so a kernel that they wait for would never start.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.locking import exclusive

Function = Callable[..., Any]


def wait_first_in_a_process_group(binding: Function) -> Function:
    waiting = wait_without_the_gil(binding)
    return lambda *args: (waiting if torch.distributed.is_initialized() else binding)(*args)


def wait_without_the_gil(binding: Function) -> Function:
    @exclusive  # Or another thread could start a graph in between.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        xlac.wait_for_device()
        result = binding(*args, **kwargs)
        xlac.wait_for_device()  # Freeing an input of a running graph waits too.
        return result

    return wrapper
