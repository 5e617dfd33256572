"""Leaves a program able to go on after a graph that could not start.

Note [Failed graphs]

On CUDA, the operator that runs out of memory raises, and the statements after it never run. Here
they have all been traced by the time that XLA refuses the graph. Nothing has been donated yet, so
the program is taken back to a *point of failure*:

- That is the start of the last training step, or else the first write that cannot be computed.
- Earlier writes are computed and stay, such as a model's initialization or a loaded checkpoint.
- Later writes are undone, and so is what an optimizer did on the host, such as counting its step.
- Other pending tensors are *set aside*. No sync computes them unless something else needs them. A
  read tries again, and gives the right value or the error.
"""

import bisect
import collections
import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.capture.recording import live_objects
from torch_xla_triton.tensors import storage
from torch_xla_triton.tracing import dispatch
from torch_xla_triton.xla import xlac

Function = Callable[..., Any]

# The steps between two syncs that can be undone.
_MAX_STEPS = 16
_ADVICE = (
    "\nNothing of that graph has run. Tensors that it was to update in place, and optimizers, are"
    " as they were before its step. Its other results are not computed, and using one tries again."
)


class _Written(NamedTuple):
    base: torch.Tensor
    # Each value that it has had, with the time from which it had it. The last is the current one.
    versions: list[tuple[int, torch.Tensor]]
    starts_plain: bool

    def before(self, time: int) -> torch.Tensor | None:
        """None if it was made later."""
        return next((value for since, value in reversed(self.versions) if since < time), None)


class _OptimizerState:
    """What an optimizer keeps on the host, as it is before a step."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.start, self.end = _tensors.now() + 1, math.inf
        self._state = optimizer.state
        self._entries = {key: dict(entry) for key, entry in optimizer.state.items()}
        self._counts = [
            value
            for entry in self._entries.values()
            for value in entry.values()
            if getattr(value, "is_cpu", False) and not value.dim()
        ]
        self._numbers = [count.item() for count in self._counts]

    def restore(self) -> None:
        self._state.clear()
        self._state.update(self._entries)
        for count, number in zip(self._counts, self._numbers, strict=True):
            count.fill_(number)


class _Steps(threading.local):
    """This thread's training steps since its last sync."""

    def __init__(self) -> None:
        # When each began, and when it was last heard of.
        self.spans: collections.deque[list[int]] = collections.deque(maxlen=_MAX_STEPS)
        self.optimizers: collections.deque[_OptimizerState] = collections.deque(maxlen=_MAX_STEPS)
        self.has_updated = self.is_updating = self.is_recovering = False

    def forget_computed(self) -> None:
        """A graph that ran after a step's last write has computed that step."""
        settled = _tensors.last_settled()
        while self.spans and self.spans[0][1] < settled:
            self.spans.popleft()
        while self.optimizers and self.optimizers[0].end < settled:
            self.optimizers.popleft()

    def extend(self, start: int, is_new: bool) -> None:
        self.forget_computed()
        if is_new or not self.spans:
            self.spans.append([start, start])
        self.spans[-1] = [min(self.spans[-1][0], start), _tensors.now()]


_steps = _Steps()


def note_backward(run_backward: Function) -> Function:
    @functools.wraps(run_backward)
    def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        first: Any = outputs[0] if outputs else None
        if isinstance(first, torch.Tensor) and storage.is_lazy(first):
            start = _tensors.start_of_forward(first)
            if _steps.is_updating and _steps.optimizers:  # It comes from the optimizer's closure.
                start = min(start, _steps.optimizers[-1].start)
            _steps.extend(start, is_new=_steps.has_updated)
            _steps.has_updated = False
        return run_backward(outputs, *args, **kwargs)

    return wrapper


def _is_traced_for_xla(optimizer: torch.optim.Optimizer) -> bool:
    if torch.compiler.is_compiling():
        return False
    first = next((p for group in optimizer.param_groups for p in group["params"]), None)
    return first is not None and storage.is_lazy(first)


def before_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _is_traced_for_xla(optimizer):
        state = _OptimizerState(optimizer)
        _steps.extend(state.start, is_new=False)
        _steps.optimizers.append(state)
        _steps.is_updating = True


def after_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _is_traced_for_xla(optimizer) and _steps.optimizers:
        state = _steps.optimizers[-1]
        state.end = _tensors.now()
        _steps.extend(state.start, is_new=False)
        _steps.is_updating, _steps.has_updated = False, True


def forget_after(sync: Function) -> Function:
    """An optimizer's old state may hold tensors that it has since replaced."""

    def wrapper(*args: Any, **kwargs: Any) -> None:
        sync(*args, **kwargs)
        _steps.forget_computed()

    return wrapper


def recover() -> str:
    """See Note [Failed graphs]. A step that is being recorded undoes its own writes."""
    if _steps.is_recovering or not xlac.may_execute():
        return ""
    _steps.is_recovering = True
    try:
        with dispatch.as_in_a_new_thread():
            _go_back()
    finally:
        _steps.is_recovering = False
    return _ADVICE


def _go_back() -> None:
    _steps.forget_computed()
    starts, optimizers = [start for start, _ in _steps.spans], list(_steps.optimizers)
    _steps.spans.clear()
    _steps.optimizers.clear()
    writes = [_Written(*each) for each in _tensors.take_writes()]
    _tensors.set_pending_aside()

    point, values = _point_of_failure(writes, starts)
    for write, value in zip(writes, values, strict=True):
        made, first = write.versions[0]
        if value is not None:
            storage.overwrite(write.base, value)
        elif write.starts_plain and made > point:  # State that the step created, such as zeros.
            storage.overwrite(write.base, first)
    for state in reversed(optimizers):
        if state.start >= point:
            state.restore()
    # The next backward pass would add to these.
    for tensor in live_objects(torch.Tensor):
        is_leaf = storage.is_lazy(tensor) and tensor.is_leaf
        if is_leaf and tensor.grad is not None and _tensors.is_set_aside(tensor.grad):
            tensor.grad = None
    _tensors.take_writes()
    _tensors.set_pending_aside()


def _point_of_failure(
    writes: list[_Written], step_starts: list[int]
) -> tuple[int, list[torch.Tensor | None]]:
    """The time, and each storage's computed value just before it."""
    latest = step_starts[-1] if step_starts else _tensors.now() + 1
    if (values := _values_before(latest, writes)) is not None:
        return latest, values
    times = sorted({since for write in writes for since, _ in write.versions if since < latest})
    # The first time that cannot be reached follows the value that cannot be computed.
    index = bisect.bisect(times, False, key=lambda time: _values_before(time + 1, writes) is None)
    point = times[min(index, len(times) - 1)]
    point = max((start for start in step_starts if start <= point), default=point)
    return point, _values_before(point, writes) or [write.before(point) for write in writes]


def _values_before(time: int, writes: list[_Written]) -> list[torch.Tensor | None] | None:
    """None if they cannot be computed."""
    values = [write.before(time) for write in writes]
    pending = [i for i, value in enumerate(values) if value is not None and _is_pending(value)]
    # Copies, so that a trial that is not used leaves no buffers behind.
    copies = {i: storage.wrap(values[i]).clone() for i in pending}  # type: ignore[arg-type]
    try:
        xlac.compute(list(copies.values()))
    except RuntimeError:
        return None
    return [copies.get(i, value) for i, value in enumerate(values)]


def _is_pending(value: torch.Tensor) -> bool:
    return xlac.are_pending([value])[0]
