"""Where each pending training step began, and what it changed on the host.

Note [Failed graphs] says what that is for. Times are those of `_tensors.now`.
"""

import collections
import functools
import math
import threading
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_xla_triton import _tensors
from torch_xla_triton.patching import Function, at_init, leave_uncompiled, patch
from torch_xla_triton.tensors import storage

# How many steps, and calls of optimizers and schedulers, can be undone.
_MAX_KEPT = 32


class HostState:
    """Dictionaries as they are now, with the numbers that they keep in CPU tensors."""

    def __init__(self, dictionaries: list[dict[Any, Any]], groups: Any = None) -> None:
        # The groups of parameters, if this is the state before an optimizer's step.
        self.groups = groups
        self.start, self.end = _tensors.now() + 1, math.inf
        self._dictionaries, self._copies = dictionaries, list(map(dict, dictionaries))
        self._counts = _tensors.counts_among(self._copies)
        self._numbers = _tensors.read_counts(self._counts)

    def restore(self) -> None:
        for dictionary, copy in zip(self._dictionaries, self._copies, strict=True):
            dictionary.clear()
            dictionary.update(copy)
        for count, number in zip(self._counts, self._numbers, strict=True):
            count.fill_(number)


class _Steps(threading.local):
    def __init__(self) -> None:
        # The time at which each step began, and that of its latest backward pass or update.
        self.spans: collections.deque[list[int]] = collections.deque(maxlen=_MAX_KEPT)
        self.host_states: collections.deque[HostState] = collections.deque(maxlen=_MAX_KEPT)
        # The saved state of the optimizer whose step is under way.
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


@patch(torch.autograd, "_engine_run_backward")
def note_backward(run_backward: Function) -> Function:
    """To undo a step whose graph cannot start, we must know when its forward pass began."""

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
    firsts = [group["params"][0] for group in optimizer.param_groups if group["params"]]
    if not firsts or firsts[0].device.type != "xla":
        return False
    # Dynamo inlines an optimizer's hooks. After a break, it calls them in every step instead.
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()
    return storage.is_lazy(firsts[0])


def before_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if _is_traced_for_xla(optimizer):
        if _steps.updating:  # An earlier optimizer's step has raised, or is calling this one.
            _steps.updating.end = _tensors.now()
        entries = [entry for entry in optimizer.state.values() if isinstance(entry, dict)]
        state = HostState(
            [optimizer.state, *entries, *optimizer.param_groups], optimizer.param_groups
        )
        _steps.extend(state.start)
        _steps.host_states.append(state)
        _steps.updating = state


def after_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if _is_traced_for_xla(optimizer) and (state := _steps.updating):
        state.end = _tensors.now()
        _steps.extend(state.start)
        _steps.updating, _steps.has_updated = None, True
        _tensors.note_update()  # See Note [Step boundaries].


def before_scheduler(scheduler: Any) -> None:
    # A scheduler's constructor also calls `step`, and that call is never undone.
    if _is_traced_for_xla(scheduler.optimizer) and vars(scheduler).get("_step_count") != 0:
        _steps.forget_computed()
        if _steps.spans:
            state = HostState([vars(scheduler), *scheduler.optimizer.param_groups])
            state.end = _tensors.now()
            _steps.host_states.append(state)


def note_scheduler(step: Function) -> Function:
    """A scheduler's step is undone along with a training step whose graph cannot start."""
    leave_uncompiled(before_scheduler)

    @functools.wraps(step)
    def wrapper(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        before_scheduler(scheduler)
        return step(scheduler, *args, **kwargs)

    return wrapper


for _kind in vars(lr_scheduler).values():
    _is_scheduler = isinstance(_kind, type) and issubclass(_kind, lr_scheduler.LRScheduler)
    if _is_scheduler and "step" in vars(_kind):
        patch(_kind, "step")(note_scheduler)


@at_init()
def _watch_optimizers() -> None:
    """An optimizer's state on the host is restored if its step's graph cannot start."""
    register_optimizer_step_pre_hook(leave_uncompiled(before_optimizer))
    register_optimizer_step_post_hook(leave_uncompiled(after_optimizer))


def forget_computed() -> None:
    """An optimizer's old state may hold tensors that it has since replaced."""
    _steps.forget_computed()
