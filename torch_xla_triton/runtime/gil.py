"""Some of torch_xla 2.9's bindings wait for the device while they hold the GIL. The host back end's
interpreter needs the GIL, so a kernel that they wait for would never start.
"""

from typing import Any

import torch

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.runtime import backend
from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.locking import exclusive

_WAITERS = (
    *("_run_cached_graph", "_get_graph_hash", "_get_local_shards", "_prepare_to_exit"),
    *("_to_dlpack", "_unsafe_buffer_pointer"),
)


@patch(xlac.BINDINGS, *_WAITERS, outermost=True, cause=__doc__)
def _wait_without_the_gil(binding: Function) -> Function:
    @exclusive  # Or another thread could start a graph in between.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        xlac.wait_for_device()
        result = binding(*args, **kwargs)
        xlac.wait_for_device()  # Freeing an input of a running graph waits too.
        return result

    return binding if backend.current().on_gpu else wrapper


@patch(xlac.BINDINGS, "_set_all_reduce_token")
def _wait_in_a_process_group(binding: Function) -> Function:
    """Every sync calls this binding. After collectives it waits for them with the GIL held."""
    if backend.current().on_gpu:
        return binding
    waiting = _wait_without_the_gil(binding)
    return lambda *args: (waiting if torch.distributed.is_initialized() else binding)(*args)
