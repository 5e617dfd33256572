"""Tells the user about compilations: their progress, and once, that there are too many. Also
about an operator that keeps going to the CPU.

All of it runs only when something is compiled, or goes there.
"""

import collections
import contextlib
import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch._dynamo.callback import CompilationCallbackHandler

from torch_xla_triton import _C
from torch_xla_triton.dispatch import cpu_trips
from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.steps import progress, recompiling, sources
from torch_xla_triton.xla import proto

# None once the warning has been given.
watch: recompiling.Watch | None = recompiling.Watch()

# From this many trips to the CPU on, a line is taken to make one in each step.
_RECURRING_TRIPS = 5
_MAX_COUNTED = 1024
_trips: collections.Counter[Any] = collections.Counter()
# The operators, and the lines, that a warning has named.
warned_of_trips: set[Any] = set()


def _users_line(frame: FrameType | None) -> tuple[str, int] | None:
    """The innermost line of the user's own code, or failing that, of a library's."""
    frames = list(traceback.walk_stack(frame)) if frame else []
    for origin in (sources.Origin.USER, sources.Origin.LIBRARY):
        for each, line in frames:
            if sources.origin_of_code(each.f_code) is origin:
                return each.f_code.co_filename, line
    return None


def _for(where: tuple[str, int] | None) -> str:
    return f" for {os.path.basename(where[0])}:{where[1]}" if where else ""


@at_init()
def _watch_xla() -> None:
    """XLA compiles in silence, for minutes at times, and again for every new graph."""
    _C.watch_compilations(_start)


def _start(program: bytes, thread: int) -> Callable[[], None]:
    """`thread` waits for this compilation. The result is called when it has ended."""
    global watch
    where, module = _users_line(sys._current_frames().get(thread)), proto.Module.FromString(program)
    if watch and where and (found := watch.note(where, module)):
        watch, (count, change) = None, found
        warnings.warn_explicit(
            f"This line has compiled {count} XLA graphs, because {change.what}. {change.remedy}",
            UserWarning,
            *where,
        )
    size = sum(len(each.instructions) for each in module.computations)
    shown = contextlib.ExitStack()
    shown.enter_context(progress.showing(f"XLA is compiling {size:,} operations{_for(where)}"))
    return shown.close


@patch(CompilationCallbackHandler, "install_callbacks")
def show_tracing(install_callbacks: Function) -> Function:
    """Dynamo traces in silence, and `torch.compiler.reset` would remove a callback of ours."""

    @functools.wraps(install_callbacks)
    @contextlib.contextmanager
    def wrapper(*args: Any, **kwargs: Any) -> Iterator[None]:
        what = f"torch.compile is tracing{_for(_users_line(sys._getframe()))}"
        with install_callbacks(*args, **kwargs), progress.showing(what):
            yield

    return wrapper


@at_init()
def _watch_trips() -> None:
    """An operator that runs on the CPU slows every step in silence."""
    cpu_trips.listeners.append(_note_trip)


def _note_trip(name: str) -> None:
    if name in warned_of_trips:
        return
    where = _users_line(sys._getframe())
    if where is None or where in warned_of_trips:
        return
    if len(_trips) >= _MAX_COUNTED:
        _trips.clear()
    _trips[name, where] += 1
    if _trips[name, where] >= _RECURRING_TRIPS:
        del _trips[name, where]
        warned_of_trips.update((name, where))
        warnings.warn_explicit(
            f"This line keeps running {name} on the CPU. Each such fallback cuts the step's graph"
            " and waits for the device. docs/limits.md lists these operators, and what to use"
            " instead.",
            UserWarning,
            *where,
        )
