"""The Python state that a step can see, as something to compare.

Whatever skips a step's Python must notice when that Python would now do something else. This walks
from the step through its closure and the globals that it names, into containers, modules,
optimizers and other objects, and notes every number, string, flag and tensor on the way.
"""

import enum
import functools
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

_VALUES = frozenset((int, float, bool, str, bytes, type(None), torch.dtype, torch.device, range))
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
# More than this is a data set or a log, not settings. Only its length is noted.
_MAX_ITEMS = 4096
_MAX_DEPTH = 24
_serials = itertools.count()
# The objects of these packages keep counts and caches that say nothing about a step.
_UNWATCHED = ("triton", "torch_xla", "torch_xla_triton", "logging", "threading", "tqdm", "_pytest")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", sys.base_prefix)


def _modes() -> tuple[Any, ...]:
    cuda = torch.backends.cuda
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        *(torch.is_autocast_enabled("xla"), torch.get_autocast_dtype("xla")),
        *(cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()),
        *(cuda.mem_efficient_sdp_enabled(), xlac.matmul_precision()),
    )


class _Path(NamedTuple):
    name: str
    # The id of each object on the way, and `(id, key)` for each item.
    through: frozenset[Any]


class Snapshot:
    """`facts` is equal for equal states. A `detailed` one is slower, and can say what differs.

    `skipped` has the id of each object to leave out, and `(id, key)` for an item of a dictionary.
    """

    def __init__(
        self, roots: dict[str, Any], skipped: Collection[Any] = (), detailed: bool = False
    ) -> None:
        self._facts: list[Any] = [_modes()]
        self._paths = [_Path("autocast, or another of PyTorch's modes", frozenset())]
        # What the walk has met, by id, apart from tensors.
        self.objects: dict[int, Any] = {}
        self.lengths: dict[int, int] = {}
        self._skipped = skipped
        self._filtered = {key[0] for key in skipped if isinstance(key, tuple)}
        self._items(roots, roots.items(), _Path("", frozenset()) if detailed else None, "{1}", 0)
        self.facts = tuple(self._facts)

    def differences(self, other: "Snapshot", skipped: Collection[Any] = ()) -> list[str]:
        """The names of the facts that differ. Both must be detailed."""
        mine, theirs = (
            {
                path.name: fact
                for path, fact in zip(s._paths, s.facts, strict=True)
                if path.through.isdisjoint(skipped)
            }
            for s in (self, other)
        )
        return [name for name in mine | theirs if mine.get(name, self) != theirs.get(name, self)]

    def _items(
        self,
        owner: Any,
        items: Iterable[tuple[Any, Any]],
        path: _Path | None,
        form: str,
        depth: int,
    ) -> None:
        if id(owner) in self._filtered:
            items = [item for item in items if (id(owner), item[0]) not in self._skipped]
        facts = self._facts
        for key, value in items:
            if path is not None:
                label = f"tensor {id(key):x}" if isinstance(key, torch.Tensor) else key
                through = path.through | {(id(owner), label)}
                through |= set() if type(value) in _VALUES else {id(value)}
                self._visit(value, _Path(form.format(path.name, label), through), depth + 1)
            # A module is mostly plain values and empty tables of hooks, which get no call.
            elif type(value) in _VALUES:
                facts.append(value if value == value else "nan")
            elif isinstance(value, dict | set) and not value:
                facts.append(0)
            else:
                self._visit(value, None, depth + 1)

    def _note(self, fact: Any, path: _Path | None) -> None:
        self._facts.append(fact)
        if path is not None:
            self._paths.append(path)

    def _visit(self, value: Any, path: _Path | None, depth: int) -> None:
        if type(value) in _VALUES or isinstance(value, enum.Enum | np.generic):
            return self._note(value if value == value else "nan", path)
        if isinstance(value, dict | set) and not value:
            return self._note(0, path)
        if id(value) in self._skipped or depth > _MAX_DEPTH:
            return self._note(None, path)
        if isinstance(value, torch.Tensor):
            return self._note(_tensor_fact(value), path)
        if id(value) in self.objects and type(value) is not tuple:
            return self._note(id(value), path)
        self.objects[id(value)] = value

        if isinstance(value, np.ndarray):
            self._note(value.tobytes() if value.size <= _MAX_ITEMS else id(value), path)
        elif isinstance(value, _CONTAINERS):
            self.lengths[id(value)] = len(value)
            self._note(len(value), path)
            if len(value) <= _MAX_ITEMS:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                self._items(value, list(items), path, "{}[{!r}]", depth)
        elif isinstance(value, types.FunctionType):
            self._note(value.__code__, path)
            self._items(value, _variables(value), path, "{}.{}", depth)
        elif isinstance(value, types.MethodType | functools.partial):
            names = (
                ("__self__", "__func__")
                if hasattr(value, "__func__")
                else ("func", "args", "keywords")
            )
            self._items(
                value, [(name, getattr(value, name)) for name in names], path, "{}.{}", depth
            )
        elif isinstance(value, Iterator) and not hasattr(value, "__dict__"):
            self._note(_position(value), path)
        else:
            kind: Any = type(value)
            self._note(kind, path)
            if _is_watched(kind) and hasattr(value, "__dict__"):
                self._items(vars(value), list(vars(value).items()), path, "{}.{}", depth)
                self._items(value, _own_methods(kind), path, "{}.{}", depth)


def _serial(tensor: torch.Tensor) -> int:
    """Unlike an id, never used again. It is on the storage, out of a copy's or pickle's reach."""
    memory = tensor.untyped_storage() if tensor.layout is torch.strided else tensor
    return hash((vars(memory).setdefault("_xla_serial", next(_serials)), id(tensor)))


def _tensor_fact(tensor: torch.Tensor) -> tuple[Any, ...]:
    if storage.is_on_xla(tensor):
        return _serial(tensor), tensor.dtype, tensor.requires_grad
    # Its values become constants of the graph.
    return _serial(tensor), None if tensor.is_inference() else tensor._version


def _position(iterator: Iterator[Any]) -> Any:
    frame = getattr(iterator, "gi_frame", None)
    if frame is None:
        return operator.length_hint(iterator), repr(iterator)
    return frame.f_lasti, *(value for value in frame.f_locals.values() if type(value) in _VALUES)


def _is_users(function: Any) -> bool:
    return not any(folder in function.__code__.co_filename for folder in _LIBRARY_FOLDERS)


@functools.cache
def _is_watched(kind: type) -> bool:
    """A scheduler acts through its optimizer."""
    return (
        not issubclass(kind, type | types.ModuleType | LRScheduler)
        and kind.__module__.partition(".")[0] not in _UNWATCHED
    )


@functools.cache
def _own_methods(kind: type) -> list[tuple[str, Callable[..., Any]]]:
    """Those that the user wrote, which may read globals."""
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [(name, f) for name, f in members if isinstance(f, types.FunctionType) and _is_users(f)]


@functools.cache
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return (*code.co_names, *(name for other in inner for name in _global_names(other)))


def _variables(function: types.FunctionType) -> list[tuple[str, Any]]:
    """A library's function is followed only to what it wraps."""
    if not _is_users(function):
        return [("__wrapped__", function.__dict__.get("__wrapped__"))]
    found = {
        n: function.__globals__[n]
        for n in _global_names(function.__code__)
        if n in function.__globals__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # It has been assigned.
            found[name] = cell.cell_contents
    defaults = function.__defaults__, function.__kwdefaults__
    return [*found.items(), (f"the defaults of {function.__name__}", defaults)]
