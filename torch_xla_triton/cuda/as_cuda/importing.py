"""Which modules are rewritten, and how they are loaded. See Note [As CUDA]."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import marshal
import os
import re
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from torch_xla_triton.cuda.as_cuda import rewriting
from torch_xla_triton.patching import Function, patch

# The packages that need only `init()`, each with the settings that spare it a search for a GPU.
DEFAULT_PACKAGES: dict[str, dict[str, str]] = {
    "fla": {},
    "flag_gems": {"GEMS_VENDOR": "nvidia"},
    "liger_kernel": {},
}

# These have to tell XLA tensors from CUDA tensors.
NEVER = ("torch", "torch_xla", "torch_xla_triton")
_NOT_IN_A_WHOLE_PROGRAM = {*NEVER, "triton", "functorch", "torchgen", "numpy", "jax", "jaxlib"}
# A module with none of these has no tensors, and its "cuda" may be meant for another library.
_USES_TENSORS = re.compile(rb"torch|\.to\(|\.cuda\(|\.is_cuda|device\.type")

packages = set(DEFAULT_PACKAGES)
is_whole_program = False
# Some packages import their own files under other names, or generate files.
_folders: set[str] = set()
_files: set[str] = set()


def is_in(name: str, package: str) -> bool:
    return name == package or name.startswith(f"{package}.")


def also_rewrite(path: str) -> None:
    _files.add(path)


def _is_chosen(name: str, path: str) -> bool:
    if name in packages and os.path.basename(path) == "__init__.py":
        _folders.add(os.path.dirname(path) + os.sep)
    return (
        any(is_in(name, package) for package in packages)
        or path in _files
        or path.startswith(tuple(_folders))
        or (is_whole_program and _is_part_of_program(name, path))
    )


def _is_part_of_program(name: str, path: str) -> bool:
    if name.partition(".")[0] in _NOT_IN_A_WHOLE_PROGRAM:
        return False
    return bool(_USES_TENSORS.search(Path(path).read_bytes()))


@patch(SourceFileLoader, "get_code")
def rewrite_chosen_modules(get_code: Function) -> Function:
    """Packages written for CUDA are rewritten as they are imported. See Note [As CUDA]."""

    @functools.wraps(get_code)
    def wrapper(self: Any, fullname: str) -> CodeType:
        if not _is_chosen(fullname, os.fspath(self.path)):
            return get_code(self, fullname)
        for variable, value in DEFAULT_PACKAGES.get(fullname, {}).items():
            os.environ.setdefault(variable, value)
        return rewritten_code(self)

    return wrapper


def compile_source(source: str | bytes, path: str) -> CodeType:
    tree: Any = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    return compile(rewriting.rewrite(tree), path, "exec", dont_inherit=True)


def rewritten_code(loader: Any) -> CodeType:
    """Kept in `__pycache__` under a name of its own, after a digest of all that it depends on."""
    path = os.fspath(loader.path)
    source = loader.get_data(path)
    digest = hashlib.sha256(_version() + os.fsencode(path) + source).digest()
    stored = importlib.util.cache_from_source(path, optimization=f"ascuda{sys.flags.optimize}")
    with contextlib.suppress(OSError, EOFError, ValueError):
        if (data := loader.get_data(stored)).startswith(digest):
            return marshal.loads(data[len(digest) :])
    code = compile_source(source, path)
    if not sys.dont_write_bytecode:
        loader.set_data(stored, digest + marshal.dumps(code))
    return code


@functools.cache
def _version() -> bytes:
    return hashlib.sha256(
        importlib.util.MAGIC_NUMBER + Path(rewriting.__file__).read_bytes()
    ).digest()
