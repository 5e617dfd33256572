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
time.

Either a sync or a read also computes every pending tensor that follows from a launch which it runs.
Otherwise the launch would run again for those, and could give them other results.

Nor should a read leave work to be done twice. So of its own thread's tensors, it also computes
those that lie on its way, such as what autograd has saved, and those that follow from its matrix
products. A read of anything that a pending training step computes runs all that a sync would.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import _C, _tensors
from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.runtime import backend
from torch_xla_triton.xla import graphs, xlac

# Each computes its first argument, a tensor or a list of them.
_READS = ("_xla_sync_multi", xlac.READ_ALL, "_unsafe_buffer_pointer", "_get_local_shards")
_CORES_TO_SPIN = 4
# Taken before steps/sync.py patches it.
_sync = functools.partial(xlac.BINDINGS._xla_sync_live_tensors, "", [])


def install(recover: Callable[[int], str], run_varying: Function) -> None:
    """`recover` is called after a graph has failed to start, and gives what to tell the user."""
    _tensors.install_executor(
        xlac.BINDINGS.__file__,
        _library("torch_cpu"),
        _C.SET_EXECUTION_REQUEST,
        _sync_if_allowed,
        _forget_collectives,
        recover,
        run_varying,
    )
    _tensors.allow_queueing_in_caller(prompt_wait())


def prompt_wait() -> float:
    """In seconds. A program that does more between a sync and a wait gains from the overlap."""
    # With several GPUs, queueing changes the thread's CUDA device, and may wait for another thread.
    return 300e-6 if backend.current().on_gpu and len(_C.list_devices()) == 1 else 0


def prepare_to_wait() -> None:
    """Comes before a wait for the device. A small graph ends meanwhile, so the wait won't sleep."""
    _tensors.note_wait()
    if _may_spin():
        _C.spin_while_running()


@functools.cache
def _may_spin() -> bool:
    """The threads that end an execution need cores too."""
    return backend.current().on_gpu and len(os.sched_getaffinity(0)) >= _CORES_TO_SPIN


def _sync_if_allowed(wait: bool) -> None:
    """torch_xla refuses too, but first prints an analysis, even for an error that we then catch."""
    if not xlac.may_execute():
        raise RuntimeError(
            f"{graphs.REFUSED_EXECUTION}: a tensor is read, or an operator runs on the CPU, in a"
            " function that has to be one graph."
        )
    _sync(wait)


@at_init()
def _reuse_small_blocks() -> None:
    """glibc's allocator would take a quarter of the time of tracing. See small_blocks.h."""
    torchs = map(_library, ("c10", "torch_cpu", "torch_python"))
    _tensors.reuse_small_blocks([xlac.BINDINGS.__file__, *torchs])


def _library(name: str) -> str:
    return os.path.join(os.path.dirname(torch.__file__), "lib", f"lib{name}.so")


def _forget_collectives() -> None:
    xlac.BINDINGS._set_all_reduce_token("", None)


@patch(xlac.BINDINGS, *_READS)
def compute_first(read: Function) -> Function:
    """These bindings would run a graph by torch_xla's rules, and not by Note [What runs]."""

    def wrapper(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        _tensors.compute([tensors] if isinstance(tensors, torch.Tensor) else tensors)
        return read(tensors, *args, **kwargs)

    return wrapper
