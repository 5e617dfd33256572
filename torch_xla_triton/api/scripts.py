"""Runs a program that was written for CUDA, unedited: `python -m torch_xla_triton train.py`.

The program gets what plain Python would give it: `sys.argv`, `sys.path[0]`, its own `__main__`,
tracebacks with only its frames, and its exit status. See Note [As CUDA] for the rest.
"""

import builtins
import functools
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from torch_xla_triton.api.initialization import init
from torch_xla_triton.cuda.as_cuda import importing, whole_program
from torch_xla_triton.patching import Function, patch

# Python would clear the globals of a `__main__` that nothing refers to.
_replaced_mains: list[ModuleType] = []


def run_script(path: str, arguments: Sequence[str]) -> None:
    """`path` is a file, or a folder or zip file that has a `__main__.py`."""
    sys.argv[:] = [path, *arguments]
    path = os.path.join(os.getcwd(), path)
    if pkgutil.get_importer(path) is not None:
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        _run(functools.partial(runpy._run_module_as_main, "__main__", False))  # type: ignore[attr-defined]
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    _run(functools.partial(_run_file, path))


def run_module(name: str, arguments: Sequence[str]) -> None:
    sys.argv[:] = ["-m", *arguments]
    _run(functools.partial(runpy._run_module_as_main, name))  # type: ignore[attr-defined]


def _start() -> None:
    init()
    whole_program.start()


def _run(program: Callable[[], None]) -> None:
    _start()
    _replace_main("__main__")
    try:
        program()
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"] in (__name__, importing.__name__):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        # Python still has to choose the exit status, which for Ctrl-C is a signal.
        sys.excepthook = lambda *_: None
        raise


def _replace_main(name: str) -> None:
    main = ModuleType(name)
    vars(main).update(__builtins__=builtins, __annotations__={})
    _replaced_mains.append(sys.modules["__main__"])
    # multiprocessing knows the main module by both names.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main


def _run_file(path: str) -> None:
    namespace = vars(sys.modules["__main__"])
    loader = SourceFileLoader(namespace["__name__"], path)
    namespace.update(__file__=path, __cached__=None, __loader__=loader)
    exec(importing.compile_source(loader.get_data(path), path), namespace)


class _StartWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return _start, ()


@patch("multiprocessing.spawn", "get_preparation_data")
def start_in_children(get_data: Function) -> Function:
    """A spawned process starts a plain Python, in which "cuda" would mean CUDA again."""

    @functools.wraps(get_data)
    def wrapper(name: str) -> dict[str, Any]:
        start = {__name__: _StartWhenUnpickled()} if importing.is_whole_program else {}
        return get_data(name) | start

    return wrapper


@patch("multiprocessing.spawn", "_fixup_main_from_path")
def rewrite_main_in_children(load_main: Function) -> Function:
    """A spawned process loads the script again, and not through the import system."""

    @functools.wraps(load_main)
    def wrapper(path: str) -> None:
        if not importing.is_whole_program:
            return load_main(path)
        _replace_main("__mp_main__")
        _run_file(path)

    return wrapper
