"""The Python state that a step can see, as something to compare.

Whatever skips a step's Python must notice when that Python would now do something else. This walks
from the step through its closure and the globals that it names, into containers, objects, classes
and modules, and notes every number, string, flag and tensor on the way.

The user's functions are followed wherever they are met. A library's are followed only if the step
has run them. Of a class or a module, only the attributes that such a function names are looked at.
"""

import contextlib
import ctypes
import enum
import functools
import gc
import os
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from torch_xla_triton import _tensors
from torch_xla_triton.steps import facts, sources
from torch_xla_triton.steps.executed import Executed
from torch_xla_triton.steps.sources import Origin
from torch_xla_triton.xla import modes

_BUILT_IN_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
# A larger container is taken for a data set or a log, and is compared only if the step names it.
_SMALL_CONTAINER = 4096
_LARGEST_CONTAINER = 1 << 17
_MAX_DEPTH = 64
# The objects of these packages keep counts and caches. Only what the step names is looked at.
_BUSY_PACKAGES = (
    *("triton.", "torch_xla.", "torch_xla_triton.", "torch._dynamo."),
    *("logging.", "tqdm.", "_pytest."),
)
# With one of these, code can read an attribute or a global that it does not name.
_DYNAMIC_LOOKUPS = frozenset(("getattr", "hasattr", "vars", "__dict__", "attrgetter"))
# These are watched even if no watched code names them, since PyTorch calls them.
_CALLED_BY_PYTORCH = frozenset(("forward", "backward", "__call__"))
_HEAP_TYPE = 1 << 9
_NOTHING_EXECUTED = Executed()
_GLOBAL_HOOKS = tuple(
    table
    for module in ("torch.nn.modules.module", "torch.optim.optimizer")
    for name, table in vars(sys.modules[module]).items()
    if name.startswith("_global_") and name.endswith("_hooks") and "registration" not in name
)


class _Path(NamedTuple):
    name: str
    # The id of each object on the way, and `(id, key)` for each item.
    through: frozenset[Any]


class _Namespace(NamedTuple):
    """A class or a module, which is walked last, once all the names are known."""

    attributes: Mapping[str, Any]
    origin: Origin
    is_module: bool
    path: _Path | None
    done: set[str]


class _WalkState(NamedTuple):
    """What a `Snapshot` shares with csrc/torch/state_walk.cc, which walks the common cases."""

    facts: list[Any]
    objects: dict[int, Any]
    exact_types: Collection[Any]
    # The classes met so far whose objects have a dictionary and no other state.
    plain_classes: set[type]
    skipped: Collection[Any]
    # The ids of the dictionaries of which some items are skipped.
    filtered: set[int]
    # The names in the user's functions, and in the libraries' functions that have run.
    names: set[str]


class Snapshot:
    """`facts` is equal for equal states. A `detailed` one is slower, and can say what differs.

    `skipped` has the id of each object to leave out, and `(id, key)` for an item of a dictionary.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        skipped: Collection[Any] = (),
        detailed: bool = False,
        executed: Executed = _NOTHING_EXECUTED,
    ) -> None:
        state = {**modes.of_python(), "an environment variable": _environment()}
        self._facts: list[Any] = list(state.values())
        self._paths = [_Path(name, frozenset()) for name in state] if detailed else []
        # What the walk has met, by id, apart from tensors.
        self.objects: dict[int, Any] = {}
        # In a detailed one: the attribute or variable that holds each container, and its length.
        self.lengths: dict[int, tuple[str, int]] = {}
        # The name of something that the step reads, and that is too large or deep to compare.
        self.beyond_reach: str | None = None
        self._skipped, self._executed = skipped, executed
        filtered = {key[0] for key in skipped if isinstance(key, tuple)}
        self._users_names = {*executed.users_names, *_CALLED_BY_PYTORCH}
        names = self._users_names | executed.names
        self._state = _WalkState(
            self._facts, self.objects, facts.EXACT, set(), skipped, filtered, names
        )
        self._namespaces: list[_Namespace] = []
        self._depth_left = _MAX_DEPTH
        roots = {**roots, "a global hook": _GLOBAL_HOOKS}
        self._attributes(roots, roots.items(), _Path("", frozenset()) if detailed else None)
        self._walk_namespaces()
        self.facts = tuple(self._facts)

    def differences(self, other: "Snapshot", skipped: Collection[Any] = ()) -> list[str]:
        """The names of the facts that differ, the most exact first. Both must be detailed."""
        mine, theirs = (snapshot._by_name(skipped) for snapshot in (self, other))
        return [name for name in mine | theirs if mine.get(name) != theirs.get(name)]

    def _by_name(self, skipped: Collection[Any]) -> dict[str, list[Any]]:
        named: dict[str, list[Any]] = {}
        for path, fact in zip(self._paths, self.facts, strict=True):
            if path.through.isdisjoint(skipped):
                named.setdefault(path.name, []).append(fact)
        return named

    def _note(self, fact: Any, path: _Path | None) -> None:
        self._facts.append(fact)
        if path is not None:
            self._paths.append(path)

    def _attributes(self, owner: Any, items: Iterable[tuple[str, Any]], path: _Path | None) -> None:
        self._items(owner, items, path, None)

    def _items(
        self, owner: Any, items: Iterable[tuple[Any, Any]], path: _Path | None, name: str | None
    ) -> None:
        """`name` is that of the attribute or variable that holds a container."""
        if id(owner) in self._state.filtered:
            items = [item for item in items if (id(owner), item[0]) not in self._skipped]
        if path is None:
            return _tensors.note_items(self._state, self._visit_at, items, name, self._depth_left)
        for key, value in items:
            self._visit(value, _extended(path, owner, key, value, name is None), name or key)

    def _visit_at(self, value: Any, name: str, depth_left: int) -> None:
        outer, self._depth_left = self._depth_left, depth_left
        self._visit(value, None, name)
        self._depth_left = outer

    def _visit(self, value: Any, path: _Path | None, name: str) -> None:
        kind: Any = type(value)
        if kind in facts.PLAIN:
            self._note(facts.of_plain(value), path)
        elif id(value) in self._skipped:
            self._note(None, path)
        elif id(value) in self.objects and kind is not tuple:
            self._note(id(value), path)
        elif self._depth_left < 0:
            self._give_up(path, name)
        else:
            self._depth_left -= 1
            walk = _walk_of(kind)
            if walk is not Snapshot._tensor:
                self.objects[id(value)] = value
            walk(self, value, path, name)
            self._depth_left += 1

    def _is_read(self, name: str) -> bool:
        return name in self._executed.users_names or name == "arguments"

    def _give_up(self, path: _Path | None, name: str) -> None:
        self._note(None, path)
        if self._is_read(name):
            self.beyond_reach = path.name if path else name

    def _most_bytes(self, name: str) -> int:
        return facts.LARGEST_BUFFER if self._is_read(name) else facts.SMALL_BUFFER

    def _tensor(self, tensor: torch.Tensor, path: _Path | None, name: str) -> None:
        self._note(facts.of_tensor(tensor, self._most_bytes(name)), path)
        hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        if any(hooks):
            self._attributes(tensor, [("hooks", [list((h or {}).values()) for h in hooks])], path)
        if attributes := vars(tensor):
            self._named(attributes, self._state.names, path)

    def _container(self, value: Any, path: _Path | None, name: str) -> None:
        kind = type(value)
        self.lengths[id(value)] = name, (size := len(value))
        self._note((kind, size) if size else 0, path)
        is_dict = isinstance(value, dict)
        if size > _SMALL_CONTAINER:
            if size > _LARGEST_CONTAINER or not self._is_read(name):
                return self._give_up(path, name)
            flat = (*value, *value.values()) if is_dict else tuple(value)
            if set(map(type, flat)) <= facts.PLAIN:
                return self._note(flat, path)
        if kind is set and not self._is_read(name) and all(isinstance(i, type) for i in value):
            return self._note(frozenset(value), path)  # A library's register of classes.
        # A subclass's own `items` could run anything.
        plain = OrderedDict if isinstance(value, OrderedDict) else dict
        items = list(plain.items(value) if is_dict else enumerate(value))
        self._items(value, items, path, name)
        if is_dict and (keys := [key for key, _ in items if type(key) is not str]):
            self._items(keys, enumerate(keys), path, name)
        if kind not in _BUILT_IN_CONTAINERS and kind is not OrderedDict:
            self._object(value, path, name)

    def _value(self, value: Any, path: _Path | None, name: str) -> None:
        self._note((type(value), value if value == value else "nan"), path)

    def _buffer(self, value: Any, path: _Path | None, name: str) -> None:
        if (fact := facts.of_buffer(value, self._most_bytes(name))) is None:
            self._note(id(value), path)
            return self._give_up(path, name)
        self._note(fact, path)
        if isinstance(value, np.ndarray) and value.dtype == object:
            self._visit(value.tolist(), path, name)

    def _hidden(self, value: Any, path: _Path | None, name: str) -> None:
        # The state of a generator that the step does not name is ignored: others may draw from it.
        if issubclass(type(value), facts.GENERATORS) and not self._is_read(name):
            return self._note(id(value), path)
        self._visit(facts.hidden_state(value), path, name)

    def _iterator(self, iterator: Iterator[Any], path: _Path | None, name: str) -> None:
        position = facts.of_iterator(iterator)
        is_wrapper = isinstance(iterator, map | zip | enumerate | types.GeneratorType)
        if not self._is_read(name):
            return self._note(position, path)
        # An iterator that does not tell its position counts as changed each time.
        self._note(object() if position is None and not is_wrapper else position, path)
        self._referents(iterator, path, name)

    def _referents(self, value: Any, path: _Path | None, name: str) -> None:
        self._items(value, enumerate(gc.get_referents(value)), path, name)

    def _function(self, function: types.FunctionType, path: _Path | None, name: str) -> None:
        code = function.__code__
        origin = sources.origin_of_code(code)
        self._note(code, path)
        if origin is Origin.USER:
            self._users_names |= sources.names_in(code)
            self._state.names.update(sources.names_in(code))
        if origin is Origin.USER or id(code) in self._executed.codes:
            self._attributes(function, sources.variables_of(function), path)
        elif wrapped := sources.wrapped_by(function):
            self._attributes(function, wrapped, path)

    def _method(self, method: Any, path: _Path | None, name: str) -> None:
        function = getattr(method, "__func__", method.__name__)
        self._attributes(method, [("__self__", method.__self__), ("__func__", function)], path)

    def _wrapper(self, wrapper: Any, path: _Path | None, name: str) -> None:
        parts = ("func", "args", "keywords", "__func__", "fget")
        self._attributes(wrapper, [(part, getattr(wrapper, part, None)) for part in parts], path)

    def _module(self, module: Any, path: _Path | None, name: str) -> None:
        self._note(id(module), path)
        origin = sources.origin_of_module(module)
        self._namespaces.append(_Namespace(vars(module), origin, True, path, set()))

    def _class(self, kind: type, path: _Path | None, name: str) -> None:
        self._note(kind, path)
        if kind.__flags__ & _HEAP_TYPE and not _is_busy(kind):
            origin = _origin_of_class(kind)
            self._namespaces.append(_Namespace(vars(kind), origin, False, path, set()))
            for base in kind.__bases__:
                self._visit(base, path and path._replace(name=base.__name__), name)

    def _busy(self, value: Any, path: _Path | None, name: str) -> None:
        self._note(type(value), path)
        names = self._executed.users_names
        if "get_last_lr" in names:
            names = names | {"_last_lr"}
        attributes = getattr(value, "__dict__", {})
        plain = {k: v for k, v in attributes.items() if type(v) in facts.PLAIN or k == "_last_lr"}
        self._named(plain, names, path)

    def _named(self, attributes: dict[str, Any], names: set[str], path: _Path | None) -> None:
        self._attributes(
            attributes, [item for item in attributes.items() if item[0] in names], path
        )

    def _object(self, value: Any, path: _Path | None, name: str) -> None:
        kind: Any = type(value)
        self._visit(kind, path and _Path(kind.__name__, frozenset()), "")
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            # A few classes of Python 3.12, such as TypeVar, have a dictionary but do not show it.
            attributes = {}
            with contextlib.suppress(TypeError):
                attributes = vars(value)
                is_plain = _walk_of(kind) is Snapshot._object and not _slots_of(kind)
                if is_plain and id(kind) in self.objects:
                    self._state.plain_classes.add(kind)
            self._attributes(attributes, list(attributes.items()), path)
        if slots := _slots_of(kind):
            self._attributes(value, [(n, _slot_value(slot, value)) for n, slot in slots], path)

    def _opaque(self, value: Any, path: _Path | None, name: str) -> None:
        """An object of a class that is written in C."""
        try:
            return self._buffer(value, path, name)
        except (TypeError, ValueError):
            pass
        if type(value).__hash__ not in (None, object.__hash__) and not gc.is_tracked(value):
            return self._value(value, path, name)
        self._note(type(value) if gc.is_tracked(value) else id(value), path)
        self._referents(value, path, name)

    def _walk_namespaces(self) -> None:
        """An attribute may be a function that names further ones, so this repeats."""
        name_count = 0
        while name_count < len(self._users_names):
            name_count = len(self._users_names)
            all_names = self._state.names
            is_dynamic = not _DYNAMIC_LOOKUPS.isdisjoint(self._users_names)
            for space in self._namespaces:
                attributes = space.attributes
                is_framework = space.origin is Origin.FRAMEWORK
                names = attributes.keys() & (self._users_names if is_framework else all_names)
                if space.origin is Origin.USER:
                    names |= _implicit_names(space, is_dynamic)
                if not (new_names := names - space.done):
                    continue
                items = [(name, attributes[name]) for name in sorted(new_names)]
                space.done.update(names)
                if is_framework and space.is_module:
                    items = [(name, _unless_internal(value)) for name, value in items]
                self._attributes(attributes, items, space.path)


def _environment() -> Any:
    """The variables as bytes, since decoding them would take longer than a small step."""
    return frozenset(os.environ._data.items())  # type: ignore[attr-defined]


def _extended(path: _Path, owner: Any, key: Any, value: Any, is_attribute: bool) -> _Path:
    label = f"tensor {id(key):x}" if isinstance(key, torch.Tensor) else key
    through = path.through | {(id(owner), label)}
    through |= set() if type(value) in facts.PLAIN else {id(value)}
    name = f"{path.name}.{label}".lstrip(".") if is_attribute else f"{path.name}[{label!r}]"
    return _Path(name, through)


@functools.lru_cache(maxsize=4096)
def _is_busy(kind: type) -> bool:
    """Includes schedulers, whose effect on a step shows in their optimizers' settings."""
    is_theirs = f"{kind.__module__}.".startswith(_BUSY_PACKAGES)
    return issubclass(kind, LRScheduler) or (is_theirs and not issubclass(kind, torch.nn.Module))


@functools.lru_cache(maxsize=4096)
def _origin_of_class(kind: type) -> Origin:
    return sources.origin_of_module(sys.modules.get(kind.__module__))


@functools.lru_cache(maxsize=4096)
def _walk_of(kind: type) -> Callable[[Snapshot, Any, _Path | None, str], None]:
    walks: list[tuple[Any, Any]] = [
        (torch.Tensor, Snapshot._tensor),
        (_BUILT_IN_CONTAINERS, Snapshot._container),
        ((enum.Enum, np.generic, int, float, str, bytes, PurePath), Snapshot._value),
        (np.ndarray, Snapshot._buffer),
        (types.FunctionType, Snapshot._function),
        ((types.MethodType, types.BuiltinMethodType, types.MethodWrapperType), Snapshot._method),
        (types.ModuleType, Snapshot._module),
        (type, Snapshot._class),
        (facts.HAVE_HIDDEN_STATE, Snapshot._hidden),
        ((functools.partial, staticmethod, classmethod, property), Snapshot._wrapper),
        ((ctypes.Array, ctypes.Structure, ctypes._SimpleCData), Snapshot._opaque),
    ]
    if found := next((walk for kinds, walk in walks if issubclass(kind, kinds)), None):
        return found
    if _is_busy(kind) or kind is type(os.environ):
        return Snapshot._busy
    if kind.__dictoffset__ or _slots_of(kind) or issubclass(kind, threading.local):
        return Snapshot._object
    return Snapshot._iterator if issubclass(kind, Iterator) else Snapshot._opaque


@functools.lru_cache(maxsize=4096)
def _slots_of(kind: type) -> list[tuple[str, Any]]:
    with_slots = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (item for base in with_slots for item in vars(base).items())
    return [item for item in members if isinstance(item[1], types.MemberDescriptorType)]


def _slot_value(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return ...


def _implicit_names(space: _Namespace, is_dynamic: bool) -> set[str]:
    """What code may read of the user's own class or module without naming it."""
    return {
        name
        for name, value in space.attributes.items()
        if (is_dynamic and not name.startswith("__"))
        or (
            isinstance(value, types.FunctionType) and (not space.is_module or name == "__getattr__")
        )
    }


def _unless_internal(value: Any) -> Any:
    """Of a framework's module, only its flags and what the user has put there are followed."""
    if type(value) in facts.PLAIN or isinstance(value, types.ModuleType) or value is sys.argv:
        return value
    owner = value if isinstance(value, type | types.FunctionType) else type(value)
    origin = sources.origin_of_module(sys.modules.get(owner.__module__))
    return id(value) if origin is Origin.FRAMEWORK else value
