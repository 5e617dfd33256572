"""The one lock behind XLA tensors.

Note [Threads]

torch_xla guards nothing. Tracing an operator changes its operands, a sync changes every pending
tensor, and PyTorch releases the GIL for both. So each operator on an XLA tensor, each question
about its sizes and each function of torch_xla that takes one holds this lock.

Python code holds it too while it changes a setting that torch_xla has once for the process, or
state that an operator's kernel also uses. A second lock for such state could deadlock with this.
The device runs graphs without the lock, but a read holds it while it waits.
"""

import contextlib

from torch_xla_triton import _tensors


class _Lock(contextlib.ContextDecorator):
    """A thread may take it again, and does not hold the GIL while it waits."""

    def __enter__(self) -> None:
        _tensors.acquire_lock()

    def __exit__(self, *_: object) -> None:
        _tensors.release_lock()


exclusive = _Lock()
