"""Where autograd would treat XLA tensors otherwise than CUDA tensors."""

import functools
from typing import Any

import torch
import torch_xla

from torch_xla_triton import _tensors
from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.xla import xlac


@patch(torch.autograd, "_engine_run_backward", outermost=True)
def _choose_thread(run_backward: Function) -> Function:
    """Autograd starts a thread for each device at its first pass, and torch_xla 2.9 reports none
    until it has started. Handing work to that thread also slows a pass that only traces.
    """

    @functools.wraps(run_backward)
    def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Devices share threads by index, so those of the GPUs that torch sees will do.
        if not xlac.runtime_is_initialized() and not torch.cuda.is_available():
            xlac.start_runtime()
        first: Any = outputs[0] if outputs else None
        # Autograd's own thread would make the tensor's device the current one.
        if not (getattr(first, "is_xla", False) and first.device == torch_xla.device()):
            return run_backward(outputs, *args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(outputs, *args, **kwargs)

    return wrapper


@at_init()
def _copy_gradients_of_rebuilt_views() -> None:
    """A leaf's `grad` could share memory with a tensor where on CUDA it does not.

    See csrc/torch/rebuilt_views.h.
    """
    _tensors.copy_gradients_of_rebuilt_views()
