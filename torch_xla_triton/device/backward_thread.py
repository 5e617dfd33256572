"""Runs a backward pass on XLA in the thread that asks for it.

Autograd hands each device's work to a thread of its own, so that devices run side by side. Here the
work is only tracing, which the handover makes slower.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_xla


def stay_in_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        first: Any = outputs[0] if outputs else None
        # Autograd's own thread would make the tensor's device the current one.
        if not (getattr(first, "is_xla", False) and first.device == torch_xla.device()):
            return run_backward(outputs, *args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(outputs, *args, **kwargs)

    return wrapper
