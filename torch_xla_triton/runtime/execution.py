"""Our rules for running a graph. csrc/torch/executor.cc applies them.

Note [Ownership]

A graph may overwrite an input's buffer only if nothing else can still read that buffer.

torch_xla proposes donors by itself: the old buffer of each tensor that was updated in place. It
does not know who else has the buffer. So just before each execution, the references to every input
are counted. Those from the graph's own nodes end with it. Any other is a reader: a copy, a pending
operator that is not part of this graph, a recording, or an export. An input with a reader is not
donated, and XLA copies it instead. The compiled program is the same either way.

An alias that a write has made stale is no reader, since it takes a new value at its next use. Its
old value is dropped first.

Note [What runs]

A sync computes the pending tensors of its own thread, and of threads that never run a graph
themselves. Cutting another thread's step wherever it happens to be would compile a new graph each
time. A read computes only what it needs.

Either one also computes every pending tensor that follows from a launch which it runs. Otherwise
the launch would run again for those, and could give them other results.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_xla_triton import _C, _tensors
from torch_xla_triton.xla import xlac

Function = Callable[..., Any]


def install(recover: Callable[[int], str]) -> None:
    """`recover` is called after a graph has failed to start, and gives what to tell the user."""
    libtorch = os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cpu.so")
    sync = partial(xlac.BINDINGS._xla_sync_live_tensors, "", [], True)
    _tensors.install_executor(
        xlac.BINDINGS.__file__,
        libtorch,
        _C.SET_EXECUTION_REQUEST,
        sync,
        _forget_collectives,
        recover,
    )


def _forget_collectives() -> None:
    getattr(xlac.BINDINGS, xlac.END_OF_COLLECTIVES)("", None)


def sync_by_our_rules(sync: Function) -> Function:
    return lambda *args, **kwargs: _tensors.sync(partial(sync, *args, **kwargs))


def compute_first(read: Function) -> Function:
    """For a binding that would compute its first argument, a tensor or a list of them."""

    def wrapper(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        _tensors.compute([tensors] if isinstance(tensors, torch.Tensor) else tensors)
        return read(tensors, *args, **kwargs)

    return wrapper
