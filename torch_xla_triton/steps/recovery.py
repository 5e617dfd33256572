"""Leaves a program able to go on after a graph that could not start.

Note [Failed graphs]

On CUDA, the operator that runs out of memory raises, and the statements after it never run. Here
they have all been traced by the time that XLA refuses the graph. Nothing has been donated yet, so
the program is taken back to a *point of failure*:

- That is the start of the last training step, or else the first write that cannot be computed.
  A step is kept if it can run by itself, and what failed was a read of something made after it.
- Earlier writes are computed and stay, such as a model's initialization or a loaded checkpoint.
- Later writes are undone, and so is what optimizers and schedulers did on the host.
- Other pending tensors are *set aside*. No sync computes them unless something else needs them. A
  read tries again, and gives the right value or the error.
"""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_xla_triton import _tensors, dispatch
from torch_xla_triton.patching import at_init, leave_uncompiled
from torch_xla_triton.runtime import execution, varying_parts
from torch_xla_triton.steps import training_steps
from torch_xla_triton.steps.recorder import live_objects
from torch_xla_triton.steps.training_steps import HostState
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import checks, graphs, xlac

_ADVICE = (
    "\nNothing of that graph has run. Writes in place and optimizers' steps are undone from the"
    " point of failure on. Its other results are not computed, and using one tries again."
)

# Only read and written under the lock of Note [Threads].
_is_recovering = False


class _Written(NamedTuple):
    base: torch.Tensor
    # Each value that it has had, with the time from which it had it. The last is the current one.
    versions: list[tuple[int, torch.Tensor]]
    starts_plain: bool

    def before(self, time: int) -> torch.Tensor | None:
        """Its value just before `time`, or None if it did not exist yet."""
        return next((value for since, value in reversed(self.versions) if since < time), None)


def recover(newest_read: int) -> str:
    """`newest_read` is the time of what was being read, or 0 for a sync.

    A step that is being recorded undoes its own writes.
    """
    global _is_recovering
    if _is_recovering or not xlac.may_execute():
        return ""
    _is_recovering = True
    try:
        with dispatch.as_in_a_new_thread():
            _go_back(newest_read)
    finally:
        _is_recovering = False
    return _ADVICE


def _go_back(newest_read: int) -> None:
    spans, host_states = training_steps.take()
    if (chain := checks.assertions()) is not None and xlac.are_pending([chain])[0]:
        checks.swap_assertions(None)  # The next read would try the failed work again.
    _tensors.settle_deferred()  # Otherwise the next sync would compute views of failed work.
    writes = [_Written(*each) for each in _tensors.take_writes()]
    _tensors.set_pending_aside()
    leaves = [
        tensor
        for tensor in live_objects(torch.Tensor)
        if storage.is_lazy(tensor) and tensor.is_leaf and tensor.grad is not None
    ]

    point, values = _tensors.now() + 1, None
    if spans and newest_read > spans[-1][1]:
        # The fault may lie in what was read after the step, such as a metric.
        grads = [storage.base_of(each.grad) for each in leaves if _tensors.is_set_aside(each.grad)]
        values = _values_before(point, writes, grads)
    if values is None:
        point, values = _point_of_failure(writes, spans)
    # The next backward pass would add to these. An early part of the graph may have computed some.
    kept = {write.base.untyped_storage() for write in writes if write.before(point) is not None}
    for leaf in leaves:
        is_new = graphs.tensor_id(storage.unwrap(storage.base_of(leaf.grad))) >= point
        if is_new and leaf.grad.untyped_storage() not in kept:
            leaf.grad = None
    for write, value in zip(writes, values, strict=True):
        made, first = write.versions[0]
        if value is not None:
            storage.overwrite(write.base, value)
        elif write.starts_plain and made > point:  # State that the step created, such as zeros.
            storage.overwrite(write.base, first)
    for state in reversed(_not_yet_applied(host_states, writes)):
        if state.start >= point:
            state.restore()
    for leaf in leaves:
        if leaf.grad is not None and _tensors.is_set_aside(leaf.grad):
            leaf.grad = None
    _tensors.take_writes()
    _tensors.set_pending_aside()


def _not_yet_applied(states: list[HostState], writes: list[_Written]) -> list[HostState]:
    """An early part of the graph may have run an update. Its counts and schedulers then stay."""
    pending = {write.base.untyped_storage() for write in writes}
    found, is_applied = [], False
    for state in states:
        if state.groups is not None:
            weights = (each for group in state.groups for each in group["params"])
            is_pending = any(each.untyped_storage() in pending for each in weights)
            is_applied = math.isfinite(state.end) and not is_pending
        if not is_applied:
            found.append(state)
    return found


def _point_of_failure(
    writes: list[_Written], spans: list[list[int]]
) -> tuple[int, list[torch.Tensor | None]]:
    """The time, and each storage's computed value just before it."""
    latest = spans[-1][0] if spans else _tensors.now() + 1
    if (values := _values_before(latest, writes)) is not None:
        return latest, values
    times = sorted({since for write in writes for since, _ in write.versions if since < latest})
    # Finds the first write whose value cannot be computed.
    index = bisect.bisect(times, False, key=lambda time: _values_before(time + 1, writes) is None)
    point = times[min(index, len(times) - 1)]
    point = next((start for start, end in spans if start <= point <= end), point)
    return point, _values_before(point, writes) or [write.before(point) for write in writes]


def _values_before(
    time: int, writes: list[_Written], also: Sequence[torch.Tensor] = ()
) -> list[torch.Tensor | None] | None:
    """Computes each storage's value before `time`, and `also`. None if that fails."""
    values = [write.before(time) for write in writes]
    pending = [i for i, v in enumerate(values) if v is not None and xlac.are_pending([v])[0]]
    # Copies, so that a trial that is not used leaves no buffers behind.
    copies = {i: storage.wrap(values[i]).clone() for i in pending}  # type: ignore[arg-type]
    try:
        xlac.compute([*copies.values(), *also])
    except RuntimeError:
        return None
    return [copies.get(i, value) for i, value in enumerate(values)]


def _run_varying(
    values: list[torch.Tensor], earlier_runs: int, may_pad: bool
) -> list[torch.Tensor]:
    with dispatch.as_in_a_new_thread():
        return varying_parts.run(values, earlier_runs, may_pad)


@at_init()
def _install_executor() -> None:
    """torch_xla donates buffers that others still read, cuts other threads' steps, gives different
    graphs one hash, and loses every pending tensor if a graph cannot start.
    """
    execution.install(recover, leave_uncompiled(_run_varying))
