"""All that happens at a sync, in order. No other file patches torch_xla's syncs."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.device import sharing
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.runtime import execution
from torch_xla_triton.steps import training_steps
from torch_xla_triton.xla import checks, random_state, xlac

_parsed = lru_cache(maxsize=64)(torch.device)


@patch(xlac.BINDINGS, "_xla_step_marker")
def _end_step(step_marker: Function) -> Function:
    """`torch_xla.sync()` knows nothing of shared memory, our random state or deferred values."""

    def wrapper(device: str, *args: Any, **kwargs: Any) -> None:
        with sharing.around_sync():
            # The next step's graph must not depend on the draws of this one.
            random_state.end_step(xlac.with_index(_parsed(device or "xla")))
            _run_pending(partial(step_marker, device, *args, **kwargs))
        if waits := bool(kwargs.get("wait")):
            _tensors.note_wait()
        checks.raise_failure(waits)

    return wrapper


@patch(xlac.BINDINGS, "_xla_sync_live_tensors")
def _sync_within_step(sync: Function) -> Function:
    """This sync ends no step, but it too knows nothing of deferred values or of our rules."""
    return lambda *args, **kwargs: _run_pending(partial(sync, *args, **kwargs))


@patch(xlac.BINDINGS, "_xla_wait_device_ops")
def _raise_after_waiting(wait: Function) -> Function:
    """CUDA's `synchronize` raises what the device has found. See Note [Checks]."""

    def wrapper(*args: Any, **kwargs: Any) -> None:
        execution.prepare_to_wait()
        wait(*args, **kwargs)
        checks.raise_failure(waits=True)

    return wrapper


def _run_pending(torch_xlas_sync: Callable[[], None]) -> None:
    # Every tensor needs a value, since torch_xla visits them all. See Note [Deferred values].
    _tensors.settle_deferred()
    # Our rules choose what is computed and donated: see Note [What runs] and Note [Ownership].
    run = partial(_tensors.sync, torch_xlas_sync)
    # A tensor that gets a buffer keeps its formula. See Note [Known values].
    _tensors.keep_labels_across(run)
    # Steps that have run can no longer be undone. See Note [Failed graphs].
    training_steps.forget_computed()
