"""Keeps threads, forked processes and the end of the process from crashing XLA."""

import atexit
import contextlib
import os
import types

import torch_xla

from torch_xla_triton import _C, _tensors
from torch_xla_triton.patching import at_init
from torch_xla_triton.xla import xlac

_VISIT_ALL_TENSORS = ("_xla_step_marker", "_xla_sync_live_tensors", "_clear_pending_irs")

_is_forked = False


@at_init(first=True)
def guard_bindings() -> None:
    """torch_xla has no lock, and its threads survive neither a fork nor Python's shutdown.

    The built-in functions are changed in place, so this comes before any of them is patched.
    """
    for name, function in vars(xlac.BINDINGS).items():
        is_binding = isinstance(function, types.BuiltinFunctionType)
        if is_binding and ("Tensor" in str(function.__doc__) or name in _VISIT_ALL_TENSORS):
            _tensors.guard_function(function)
    os.register_at_fork(after_in_child=_leave_xla_to_parent)
    # Python drops an exit handler's arguments after it has run all the handlers.
    atexit.register(id, _LastWords())


def is_forked() -> bool:
    """Whether this process was forked from one in which XLA had started."""
    return _is_forked


class _LastWords:
    """Daemon threads, and graphs that are still running, must not meet Python's shutdown."""

    def __del__(self) -> None:
        if not _is_forked:
            _tensors.stop_other_threads()
            with contextlib.suppress(RuntimeError):
                xlac.wait_for_device()


def _leave_xla_to_parent() -> None:
    global _is_forked
    if xlac.runtime_is_initialized():
        _is_forked = True
        atexit.unregister(torch_xla._prepare_to_exit)
        _tensors.refuse_operators()
        _tensors.allow_repeats(False)
        _C.leave_plugin_to_parent()
