"""Which Python functions a step has run. Of a library, snapshots watch only those."""

import contextlib
import functools
import io
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._dynamo import callback_handler
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import ExactWeakKeyDictionary, orig_code_map
from torch.optim.lr_scheduler import LRScheduler

from torch_xla_triton.patching import leave_uncompiled, patch
from torch_xla_triton.steps import sources
from torch_xla_triton.steps.sources import Origin

# Code in these files, and whatever it calls, has no effect on what a step computes.
_ASIDE = (
    *("<frozen importlib", "/logging/", "/warnings.py", "/traceback.py", "/tqdm/"),
    *("/triton/compiler/", "/torch_xla_triton/host/"),
)
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_DRIVER = "torch_xla_triton.steps.driver"
# A frame tells its code but not its function, and hundreds of decorated functions may share one
# wrapper's code. So many of those are watched at most.
_MAX_ALIKE = 8
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "clock_gettime")
# By name, the built-in functions whose answers come from outside the program.
_OUTSIDE = {
    **{name + unit: "the clock" for name in _CLOCKS for unit in ("", "_ns")},
    **dict.fromkeys(("now", "utcnow", "today", "localtime", "gmtime", "ctime"), "the clock"),
    **dict.fromkeys(("open", "stat", "lstat", "access", "listdir", "scandir"), "a file"),
    **dict.fromkeys(("read", "readline", "readlines", "readinto", "input"), "a file"),
    **dict.fromkeys(("urandom", "getrandom"), "the system's random numbers"),
}


# Maps the code of a frame that Dynamo has compiled to the code that it has inlined there.
_inlined = ExactWeakKeyDictionary()


@patch(OutputGraph, "call_user_compiler")
def remember_inlined(call_user_compiler: Callable[..., Any]) -> Callable[..., Any]:
    """`replay` watches the code that a step runs, but code that Dynamo inlines has no frame."""

    def wrapper(self: Any, *args: Any) -> Any:
        root = self.root_tx.f_code
        inlined = (code for code in self.tracing_context.traced_code if code is not root)
        _inlined[root] = {*_inlined.get(root, ()), *inlined}
        return call_user_compiler(self, *args)

    return wrapper


class Executed:
    """The code that one or more calls have run, apart from that of frameworks."""

    # `observing` takes all the objects of these types that exist.
    KINDS = (types.FunctionType, LRScheduler, torch.nn.Module)

    def __init__(self) -> None:
        # By id, which is faster to hash.
        self.codes: dict[int, types.CodeType] = {}
        # The names that this code uses, and those that the user's own part of it uses.
        self.names: set[str] = set()
        self.users_names: set[str] = set()
        # The functions that have one of these codes, and were there before the call.
        self._functions: list[types.FunctionType] = []
        # By id, the modules that were called, and were there before the call.
        self.modules: dict[int, torch.nn.Module] = {}
        # Something outside the program that it has read, such as "the clock".
        self.outside: str | None = None

    def add(self, codes: Iterable[types.CodeType]) -> None:
        for code in codes:
            if (origin := sources.origin_of_code(code)) is not Origin.FRAMEWORK:
                self.codes[id(code)] = code
                self.names |= sources.names_in(code)
            if origin is Origin.USER:
                self.users_names |= sources.names_in(code)

    @contextlib.contextmanager
    def observing(self, existing: list[Any]) -> Iterator[None]:
        functions = [each for each in existing if type(each) is types.FunctionType]
        others = [each for each in existing if type(each) is not types.FunctionType]
        modules = set(map(id, others))
        # A scheduler's `step` is called again for each run, so what it reads need not be watched.
        steps = (type(each).step for each in others if isinstance(each, LRScheduler))
        repeated = {id(getattr(step, "__code__", None)) for step in steps}
        seen: dict[int, types.CodeType] = {}

        def counts(frame: types.FrameType) -> bool:
            codes = (each.f_code for each in _callers(frame))
            return not any(id(code) in repeated or _is_aside(code.co_filename) for code in codes)

        @leave_uncompiled
        def note(frame: types.FrameType, event: str, called: Any) -> None:
            if event == "call" and (code := frame.f_code) is _MODULE_CALL:
                # A global forward hook would be simpler, but makes Dynamo compile again.
                if id(module := frame.f_locals["self"]) in modules:
                    self.modules[id(module)] = module
            elif event == "call" and id(code) not in seen:
                if (source := orig_code_map.get(code)) is not None:
                    seen[id(code)] = code
                    self.add([source, *_inlined.get(source, ())])
                elif sources.origin_of_code(code) is Origin.FRAMEWORK:
                    seen[id(code)] = code
                elif counts(frame):
                    seen[id(code)] = code
                    self.add([code])
            elif event == "c_call" and called.__name__ in _OUTSIDE:
                is_read = _is_the_systems(called) and _is_for_the_user(frame)
                if is_read and counts(frame):
                    self.outside = _OUTSIDE[called.__name__]

        # A running profiler may be written in C and impossible to reinstall, so tracing is used.
        is_profiled = sys.getprofile() is not None
        install: Callable[[Any], None] = sys.settrace if is_profiled else sys.setprofile
        before = sys.gettrace() if is_profiled else None
        thread = threading.get_ident()

        def switch(hook: Any, _: Any) -> None:
            if threading.get_ident() == thread:
                install(hook)

        # The hook is paused while Dynamo compiles, which it would make more than twice as slow.
        pause, resume = functools.partial(switch, before), functools.partial(switch, note)
        with contextlib.ExitStack() as stack:
            for callbacks, callback in (
                (callback_handler.start_callbacks, pause),
                (callback_handler.end_callbacks, resume),
            ):
                callbacks.append(callback)
                stack.callback(_remove, callbacks, callback)
            stack.callback(install, before)
            install(note)
            yield
        self._functions = [each for each in functions if id(each.__code__) in self.codes]

    def functions_besides(self, known: Iterable[Any]) -> list[types.FunctionType]:
        """The functions that may have run, except where one with the same code is `known`."""
        counts = Counter(
            {id(f.__code__): _MAX_ALIKE for f in known if type(f) is types.FunctionType}
        )
        found = []
        for function in reversed(self._functions):
            counts[id(function.__code__)] += 1
            if counts[id(function.__code__)] <= _MAX_ALIKE:
                found.append(function)
        return found


def _remove(callbacks: list[Any], callback: Any) -> None:
    """`torch.compiler.reset()` may have removed it already."""
    if callback in callbacks:
        callbacks.remove(callback)


@functools.lru_cache(maxsize=8192)
def _is_aside(path: str) -> bool:
    return any(part in path for part in _ASIDE)


def _callers(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """This frame and its callers, up to the step's own."""
    while frame is not None and frame.f_globals.get("__name__") != _DRIVER:
        yield frame
        frame = frame.f_back


def _is_the_systems(function: Any) -> bool:
    owner = function.__self__
    if isinstance(owner, types.ModuleType | type):
        return owner.__name__ in ("time", "posix", "io", "_io", "builtins", "datetime", "date")
    return isinstance(owner, io.IOBase)


def _is_for_the_user(frame: types.FrameType) -> bool:
    """Whether the user's code makes this call, directly or through the standard library."""
    for each in _callers(frame):
        if not sources.is_standard(each.f_code.co_filename):
            return sources.origin_of_code(each.f_code) is Origin.USER
    return False
