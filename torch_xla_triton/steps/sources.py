"""Reads bytecode: whether a function is the user's, and which variables it can look up."""

import dis
import enum
import functools
import os
import sys
import types
from pathlib import Path
from typing import Any

# The globals of these packages are not watched, being mostly caches and counters. Their settings
# that matter are in Note [Modes].
_FRAMEWORKS = frozenset(
    (
        *("torch", "functorch", "torchgen", "triton", "torch_xla", "torch_xla_triton", "numpy"),
        *("sympy", "mpmath", "networkx", "optree", "google", "tqdm", "typing_extensions.py"),
        *("_pytest", "pytest", "pluggy", "coverage"),
    )
)
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
_IMPORTERS = frozenset(("import_module", "modules", "__import__"))
_READERS_OF_ALL_GLOBALS = frozenset(("globals", "eval", "exec"))


class Origin(enum.Enum):
    USER = enum.auto()
    # Any installed package that is no framework.
    LIBRARY = enum.auto()
    FRAMEWORK = enum.auto()


def is_standard(path: str) -> bool:
    return path.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in path


@functools.lru_cache(maxsize=256)
def _installed_in(folder: str) -> frozenset[str]:
    """The files that an installer has put in a folder, as `pip install --target` does."""
    records = Path(folder).glob("*.dist-info/RECORD")
    lines = (line for record in records for line in record.read_bytes().splitlines())
    return frozenset(os.fsdecode(line.partition(b",")[0]) for line in lines)


def _installed_as(path: str) -> str | None:
    """An installed file's path, from its package on."""
    for folder in ("site-packages", "dist-packages"):
        if inside := path.partition(folder + os.sep)[2]:
            return inside
    for folder in map(str, sys.path):
        inside = path.removeprefix(os.path.join(os.path.abspath(folder), ""))
        if inside != path and inside in _installed_in(folder):
            return inside
    return None


@functools.lru_cache(maxsize=8192)
def _origin_of_file(path: str) -> Origin:
    if inside := _installed_as(path):
        return Origin.FRAMEWORK if inside.split(os.sep)[0] in _FRAMEWORKS else Origin.LIBRARY
    is_framework = is_standard(path) or path.startswith((_OUR_FOLDER, "<eval_with_key"))
    return Origin.FRAMEWORK if is_framework else Origin.USER


def origin_of_code(code: types.CodeType) -> Origin:
    """Code from a string is the user's, as with `python -c`, unless a known generator made it."""
    is_generated = code.co_filename == "<string>" and (
        code.co_qualname.startswith(("__create_fn__", "___make_guard_fn"))
        or "_tuple_new" in code.co_names
    )
    return Origin.FRAMEWORK if is_generated else _origin_of_file(code.co_filename)


def origin_of_module(module: Any) -> Origin:
    attributes = getattr(module, "__dict__", {})
    if isinstance(path := attributes.get("__file__"), str):
        return _origin_of_file(path)
    name = str(attributes.get("__name__"))
    is_built_in = name in sys.builtin_module_names or name.partition(".")[0] in _FRAMEWORKS
    return Origin.FRAMEWORK if is_built_in else Origin.USER


@functools.lru_cache(maxsize=8192)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The names of the globals, attributes and free variables that it or its inner functions use.

    A string counts too, since `getattr` may take it.
    """
    names = {*code.co_names, *code.co_freevars}
    constants = list(code.co_consts)
    for constant in constants:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant)
        elif isinstance(constant, tuple | frozenset):
            constants += constant
        elif isinstance(constant, str) and constant.replace(".", "_").isidentifier():
            names.add(constant)
    return frozenset(names)


def _opcodes_and_names(code: types.CodeType) -> set[tuple[str, Any]]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    own = {(i.opname, i.argval) for i in dis.get_instructions(code) if i.opcode in dis.hasname}
    return own.union(*map(_opcodes_and_names, inner))


@functools.lru_cache(maxsize=8192)
def _globals_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals that `code` reads or assigns."""
    used = _opcodes_and_names(code)
    return tuple(sorted({name for op, name in used if op.endswith(("_GLOBAL", "LOAD_NAME"))}))


@functools.lru_cache(maxsize=8192)
def _imports_in(code: types.CodeType, package: str) -> tuple[str, ...]:
    """Names under which `sys.modules` may have a module that it imports while it runs."""
    imported = {name for op, name in _opcodes_and_names(code) if op == "IMPORT_NAME"}
    if not _IMPORTERS.isdisjoint(names_in(code)):
        imported |= names_in(code)
    parts = package.split(".")
    parents = [parts[:count] for count in range(len(parts) + 1)]
    return tuple(sorted({".".join([*p, name]).strip(".") for p in parents for name in imported}))


def only_appends(code: types.CodeType, name: str) -> bool:
    """Whether each use of this variable or attribute is like `name.append` or `name[k].append`."""
    if name not in names_in(code):
        return True
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for position, step in enumerate(steps):
        if step.argval == name and step.opname in _LOADS:
            following = steps[position + 1 : position + 4]
            is_item = len(following) == 3 and following[1].opname == "BINARY_SUBSCR"
            if following[2 if is_item else 0].argval not in ("append", "extend"):
                return False
    return True


def _closure(function: types.FunctionType) -> list[tuple[str, Any]]:
    if (cells := function.__closure__) is None:
        return []
    names = function.__code__.co_freevars
    return [(n, c.cell_contents) for n, c in zip(names, cells, strict=True) if _is_assigned(c)]


def _is_assigned(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def variables_of(function: Any) -> list[tuple[str, Any]]:
    """The name and value of all that `function` can read, apart from its arguments."""
    code, scope, builtins = function.__code__, function.__globals__, function.__builtins__
    names = _globals_in(code)
    if not _READERS_OF_ALL_GLOBALS.isdisjoint(names):
        names = tuple(name for name in scope if not name.startswith("_"))
    found = [(name, scope[name]) for name in names if name in scope]
    found += [(n, builtins[n]) for n in names if n in builtins and not callable(builtins[n])]
    imports = _imports_in(code, scope.get("__package__") or "")
    found += [(name, sys.modules[name]) for name in imports if name in sys.modules]
    if function.__defaults__ or function.__kwdefaults__:
        found.append(("defaults", (function.__defaults__, function.__kwdefaults__)))
    return [*found, *_closure(function), *vars(function).items()]


def wrapped_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    if "__wrapped__" in vars(function):
        return [("__wrapped__", vars(function)["__wrapped__"])]
    return [item for item in _closure(function) if isinstance(item[1], types.FunctionType)]
