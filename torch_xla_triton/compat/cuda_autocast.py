"""`torch.autocast("cuda")` silently leaves XLA tensors in float32.

Up to torch_xla 2.8 it applied to them on a GPU, and accelerate and Lightning still rely on that.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def _set(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("xla", enabled)
    torch.set_autocast_dtype("xla", dtype)


def without_cuda(init: Function) -> Function:
    """PyTorch would ask a GPU that it cannot see whether it has bfloat16."""

    @functools.wraps(init)
    def wrapper(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and not torch.cuda.is_available():
            device_type, dtype = "xla", dtype or torch.get_autocast_dtype("cuda")
        init(self, device_type, dtype, *args, **kwargs)

    return wrapper


def enter_for_xla_too(enter: Function) -> Function:
    @functools.wraps(enter)
    def wrapper(self: Any) -> Any:
        result = enter(self)
        if self.device == "cuda":
            self._xla_before = torch.is_autocast_enabled("xla"), torch.get_autocast_dtype("xla")
            _set(torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))
        return result

    return wrapper


def exit_for_xla_too(exit: Function) -> Function:
    @functools.wraps(exit)
    def wrapper(self: Any, *exception: Any) -> Any:
        if self.device == "cuda" and hasattr(self, "_xla_before"):
            _set(*self._xla_before)
        return exit(self, *exception)

    return wrapper
