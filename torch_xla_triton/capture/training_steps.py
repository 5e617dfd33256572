"""Where each pending training step began, and what it changed on the host.

Note [Failed graphs] says what that is for. Times are those of `_tensors.now`.
"""

import collections
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from torch_xla_triton import _tensors
from torch_xla_triton.tensors import storage

Function = Callable[..., Any]

# How many steps, and calls of optimizers and schedulers, can be undone.
_MAX_KEPT = 32

SCHEDULERS = [
    each
    for each in vars(lr_scheduler).values()
    if isinstance(each, type)
    and issubclass(each, lr_scheduler.LRScheduler)
    and "step" in vars(each)
]


class HostState:
    """Dictionaries as they are now, with the counts that they keep in CPU tensors."""

    def __init__(self, dictionaries: list[dict[Any, Any]]) -> None:
        self.start, self.end = _tensors.now() + 1, math.inf
        self._copies = [(each, dict(each)) for each in dictionaries]
        self._counts = [
            (value, value.item())
            for each in dictionaries
            for value in each.values()
            if getattr(value, "is_cpu", False) and not value.dim()
        ]

    def restore(self) -> None:
        for dictionary, copy in self._copies:
            dictionary.clear()
            dictionary.update(copy)
        for count, number in self._counts:
            count.fill_(number)


class _Steps(threading.local):
    def __init__(self) -> None:
        # When each began, and when it was last heard of.
        self.spans: collections.deque[list[int]] = collections.deque(maxlen=_MAX_KEPT)
        self.host_states: collections.deque[HostState] = collections.deque(maxlen=_MAX_KEPT)
        # That of the optimizer whose step is under way.
        self.updating: HostState | None = None
        self.has_updated = False

    def forget_computed(self) -> None:
        """A graph that ran after a step's last write has computed that step."""
        settled = _tensors.last_settled()
        while self.spans and self.spans[0][1] < settled:
            self.spans.popleft()
        while self.host_states and self.host_states[0].end < settled:
            self.host_states.popleft()

    def extend(self, start: int, is_new: bool = False) -> None:
        self.forget_computed()
        if is_new or not self.spans:
            self.spans.append([start, start])
        self.spans[-1] = [min(self.spans[-1][0], start), _tensors.now()]


_steps = _Steps()


def take() -> tuple[list[list[int]], list[HostState]]:
    """The span of each pending step of this thread, and the host's earlier states, oldest first."""
    _steps.forget_computed()
    taken = list(_steps.spans), list(_steps.host_states)
    _steps.spans.clear()
    _steps.host_states.clear()
    _steps.updating = None
    return taken


def note_backward(run_backward: Function) -> Function:
    @functools.wraps(run_backward)
    def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        first: Any = outputs[0] if outputs else None
        if isinstance(first, torch.Tensor) and storage.is_lazy(first):
            start = _tensors.start_of_forward(first)
            if _steps.updating:  # It comes from the optimizer's closure.
                start = min(start, _steps.updating.start)
            _steps.extend(start, is_new=_steps.has_updated)
            _steps.has_updated = False
        return run_backward(outputs, *args, **kwargs)

    return wrapper


def _is_traced_for_xla(optimizer: Optimizer) -> bool:
    if torch.compiler.is_compiling():
        return False
    first = next((p for group in optimizer.param_groups for p in group["params"]), None)
    return first is not None and storage.is_lazy(first)


def before_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if _is_traced_for_xla(optimizer):
        if _steps.updating:  # That step has raised, or it calls this one.
            _steps.updating.end = _tensors.now()
        state = HostState([optimizer.state, *optimizer.state.values(), *optimizer.param_groups])
        _steps.extend(state.start)
        _steps.host_states.append(state)
        _steps.updating = state


def after_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if _is_traced_for_xla(optimizer) and (state := _steps.updating):
        state.end = _tensors.now()
        _steps.extend(state.start)
        _steps.updating, _steps.has_updated = None, True


def note_scheduler(step: Function) -> Function:
    @functools.wraps(step)
    def wrapper(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        # Its constructor steps too, and that is never undone.
        is_new = vars(scheduler).get("_step_count") == 0
        if not is_new and _is_traced_for_xla(scheduler.optimizer):
            _steps.forget_computed()
            if _steps.spans:
                state = HostState([vars(scheduler), *scheduler.optimizer.param_groups])
                state.end = _tensors.now()
                _steps.host_states.append(state)
        return step(scheduler, *args, **kwargs)

    return wrapper


def forget_after(sync: Function) -> Function:
    """An optimizer's old state may hold tensors that it has since replaced."""

    def wrapper(*args: Any, **kwargs: Any) -> None:
        sync(*args, **kwargs)
        _steps.forget_computed()

    return wrapper
