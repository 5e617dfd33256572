"""`torch.autocast("cuda")` and `custom_fwd` would silently leave XLA tensors in float32.

Up to torch_xla 2.8 both applied to them on a GPU, and accelerate and Lightning still rely on that.
"""

import functools
from typing import Any

import torch
import torch_xla.amp

from torch_xla_triton.patching import Function, at_init, leave_uncompiled, patch, replace

_CUSTOM_FWD_CODE = torch.amp.custom_fwd(lambda: None, device_type="cuda").__code__


def _set(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("xla", enabled)
    torch.set_autocast_dtype("xla", dtype)


@replace(torch_xla.amp.autocast, "__init__")
@leave_uncompiled
def _on_any_device(
    self: Any,
    device: Any,
    enabled: bool = True,
    dtype: torch.dtype | None = None,
    cache_enabled: bool = True,
) -> None:
    """2.9's `torch_xla.amp.autocast` knows only TPUs. On GPUs, 2.8's default was float16."""
    kind = torch.device(device).type
    torch.autocast.__init__(self, kind, dtype or torch.float16, enabled, cache_enabled)


@patch(torch.autocast, "__init__")
def without_checks(init: Function) -> Function:
    """PyTorch would turn "cuda" autocast off where it sees no GPU, and refuse float32 for "xla"."""

    @functools.wraps(init)
    def wrapper(
        self: Any,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
        *,
        _for_cuda_too: bool = False,
    ) -> None:
        if device_type not in ("cuda", "xla"):
            return init(self, device_type, dtype, enabled, cache_enabled)
        init(self, "cpu", None, False, cache_enabled)
        # With no dtype, a region takes that of the one around it.
        outer = "xla" if torch.is_autocast_enabled("xla") else device_type
        self.device, self._enabled = "cuda" if _for_cuda_too else device_type, enabled
        self.fast_dtype = dtype or torch.get_autocast_dtype(outer)

    return wrapper


@patch(torch.autocast, "__enter__", cause=__doc__)
def enter_for_xla_too(enter: Function) -> Function:
    @functools.wraps(enter)
    def wrapper(self: Any) -> Any:
        result = enter(self)
        if self.device == "cuda":
            self._xla_before = torch.is_autocast_enabled("xla"), torch.get_autocast_dtype("xla")
            _set(self._enabled, self.fast_dtype)
        return result

    return wrapper


@patch(torch.autocast, "__exit__", cause=__doc__)
def exit_for_xla_too(exit: Function) -> Function:
    @functools.wraps(exit)
    def wrapper(self: Any, *exception: Any) -> Any:
        if self.device == "cuda" and hasattr(self, "_xla_before"):
            _set(*self._xla_before)
        return exit(self, *exception)

    return wrapper


@patch("torch.utils.checkpoint", "_get_autocast_kwargs")
def recompute_in_the_same_region(get_arguments: Function) -> Function:
    """A checkpoint restores autocast only for its tensors' device, but code may ask about CUDA."""

    @functools.wraps(get_arguments)
    def wrapper(device_type: str = "cuda") -> Any:
        for_device, for_cpu = get_arguments(device_type)
        if device_type == "xla" and for_device["enabled"] and torch.is_autocast_enabled("cuda"):
            for_device["_for_cuda_too"] = True
        return for_device, for_cpu

    return wrapper


@at_init()
def _extend_existing_functions() -> None:
    """A library applies `custom_fwd` when it is imported, which is often before `init()`."""
    pending: list[type] = [torch.autograd.Function]
    while pending:
        _extend_custom_fwd(kind := pending.pop())
        pending += kind.__subclasses__()


def _extend_new_function(kind: Any, **options: Any) -> None:
    super(torch.autograd.Function, kind).__init_subclass__(**options)
    _extend_custom_fwd(kind)


replace(torch.autograd.Function, "__init_subclass__", cause=__doc__)(
    classmethod(_extend_new_function)
)


def _extend_custom_fwd(kind: type) -> None:
    """Changes the decorated function in place, since other decorators may lie around it."""
    function: Any = getattr(kind, "forward", None)
    while function is not None and getattr(function, "__code__", None) is not _CUSTOM_FWD_CODE:
        function = getattr(function, "__wrapped__", None)
    if function is None:
        return
    cells = dict(zip(_CUSTOM_FWD_CODE.co_freevars, function.__closure__, strict=True))
    forward, dtype = cells["fwd"], cells["cast_inputs"]
    is_untouched = forward.cell_contents is function.__wrapped__
    if is_untouched and cells["device_type"].cell_contents == "cuda":
        forward.cell_contents = _for_either_device(forward.cell_contents, dtype.cell_contents)
        dtype.cell_contents = None


def _for_either_device(forward: Function, dtype: torch.dtype | None) -> Function:
    """`custom_bwd` needs no change: it enters the "cuda" region that `custom_fwd` has recorded."""
    for_cuda = torch.amp.custom_fwd(forward, device_type="cuda", cast_inputs=dtype)
    # A function that casts its inputs runs with neither device's autocast.
    inner = forward if dtype is None else for_cuda
    for_xla = torch.amp.custom_fwd(inner, device_type="xla", cast_inputs=dtype)

    def either(*args: Any, **kwargs: Any) -> Any:
        has_cuda = any(isinstance(arg, torch.Tensor) and arg.is_cuda for arg in args)
        return (for_cuda if has_cuda else for_xla)(*args, **kwargs)

    return either
