"""Jit functions made from text, and a kernel's source as plain data from which it can be remade.

In that data, a value that JSON lacks is a list: the name of its kind, then its parts.
"""

import ast
import collections
import functools
import hashlib
import importlib
import linecache
import operator
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime.jit import ConstexprFunction

# What every process has, and so is stored by name.
_PACKAGES = ("builtins", "math", "torch", "triton", "typing")
# Those that change what a kernel computes or takes.
_OPTIONS = (
    "debug",
    "default_dot_input_precision",
    "num_ctas",
    "num_stages",
    "num_warps",
    "sanitize_overflow",
)
# Two threads may define the same text.
_defining = threading.Lock()


def define(
    text: str, name: str, scope: dict[str, Any], decorate: Callable[[Any], Any] = triton.jit
) -> Any:
    """The function that `text` defines, after one of Triton's decorators."""
    file = f"<{name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    scope, defined = {"__name__": __name__, **scope}, dict[str, Any]()
    exec(compile(text, file, "exec"), scope, defined)
    # The decorator reads the source through `inspect`, and keeps a copy.
    with _defining:
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        try:
            return decorate(defined[name])
        finally:
            linecache.cache.pop(file, None)


def describe(compiled: Any) -> dict[str, Any] | None:
    """None if the kernel has no source, or an argument that cannot be written down."""
    source, writer = compiled.src, _Writer()
    if not isinstance(source, ASTSource):
        return None
    try:
        parts = writer.write(
            (source.fn, tuple(source.signature.items()), tuple(source.constants.items()))
        )
    except _Unwritable:
        return None
    options = {name: getattr(compiled.metadata, name) for name in _OPTIONS}
    return {"functions": writer.functions, "kernel": parts, "options": options}


def recompile(description: dict[str, Any], target: Any) -> Any:
    """The `CompiledKernel` of a result of `describe`. It runs the text, as an import would."""
    functions: list[Any] = []
    for function in description["functions"]:
        scope = {name: _read(value, functions) for name, value in function["scope"].items()}
        decorate = triton.constexpr_function if function["is_constexpr"] else triton.jit
        functions.append(define(function["text"], function["name"], scope, decorate))
    kernel, signature, constants = _read(description["kernel"], functions)
    source = ASTSource(kernel, dict(signature), dict(constants))
    return triton.compile(source, target, description["options"])


class _Unwritable(Exception):
    pass


def _is_everywhere(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _PACKAGES


class _Writer:
    def __init__(self) -> None:
        # Each comes after those that it uses.
        self.functions: list[dict[str, Any]] = []
        self._positions: dict[int, int | None] = {}

    def write(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, tl.constexpr):
            return ["constexpr", self.write(value.value)]
        if type(value) is tl.dtype:
            return ["dtype", value.name]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["record", self.write(type(value)), *map(self.write, value)]
        if isinstance(value, tuple | list):
            return ["list" if isinstance(value, list) else "tuple", *map(self.write, value)]
        if isinstance(value, type) and hasattr(value, "_fields"):
            return ["record type", value.__name__, *value._fields]
        if isinstance(value, ModuleType) and _is_everywhere(value.__name__):
            return ["import", value.__name__]
        if _is_everywhere(getattr(value, "__module__", None)) and hasattr(value, "__name__"):
            inner = getattr(value, "fn", value)
            if _is_everywhere(inner.__module__):
                return ["import", inner.__module__, value.__name__]
        if isinstance(value, triton.JITFunction | ConstexprFunction):
            return ["function", self._position_of(value)]
        raise _Unwritable

    def _position_of(self, function: Any) -> int:
        if id(function) not in self._positions:
            self._positions[id(function)] = None  # It is being written.
            entry = {
                "name": function.__name__,
                "text": function.src,
                "is_constexpr": isinstance(function, ConstexprFunction),
                "scope": self._scope_of(function),
            }
            self._positions[id(function)] = len(self.functions)
            self.functions.append(entry)
        if (position := self._positions[id(function)]) is None:
            raise _Unwritable
        return position

    def _scope_of(self, function: Any) -> dict[str, Any]:
        nodes = list(ast.walk(ast.parse(function.src)))
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        names -= {node.arg for node in nodes if isinstance(node, ast.arg)}
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        return self._members(function.get_capture_scope(), names, attributes)

    def _members(
        self, scope: dict[str, Any], names: set[str], attributes: set[str]
    ) -> dict[str, Any]:
        members = {}
        for name in sorted(names.intersection(scope)):
            value = scope[name]
            try:
                members[name] = self.write(value)
            except _Unwritable:
                # Anything but a module is hidden by a local variable, or Triton would refuse it.
                if isinstance(value, ModuleType):
                    rest = attributes - {name}
                    members[name] = ["module", self._members(vars(value), rest, rest)]
        return members


@functools.cache
def _record_type(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields)


def _read(data: Any, functions: list[Any]) -> Any:
    read = functools.partial(_read, functions=functions)
    match data:
        case ["constexpr", value]:
            return tl.constexpr(read(value))
        case ["dtype", name]:
            return tl.dtype(name)
        case ["record", kind, *items]:
            return read(kind)(*map(read, items))
        case ["record type", name, *fields]:
            return _record_type(name, *fields)
        case ["tuple", *items]:
            return tuple(map(read, items))
        case ["list", *items]:
            return list(map(read, items))
        case ["import", module]:
            return importlib.import_module(module)
        case ["import", module, name]:
            return operator.attrgetter(name)(importlib.import_module(module))
        case ["function", position]:
            return functions[position]
        case ["module", members]:
            module = ModuleType("stored")
            vars(module).update({name: read(value) for name, value in members.items()})
            return module
    return data
