"""Rewrites modules that Python has begun to run before `init()`. See Note [As CUDA]."""

import __future__

import ast
import gc
import inspect
import linecache
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, FunctionType
from typing import Any, NoReturn

from torch_xla_triton.cuda.as_cuda import expressions, importing, rewriting
from torch_xla_triton.patching import at_init

Globals = dict[str, Any]


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _signature(code: CodeType) -> tuple[Any, ...]:
    return code.co_filename, code.co_qualname, code.co_firstlineno, code.co_freevars


def _update_functions(modules: Sequence[tuple[Globals, CodeType]]) -> None:
    """Gives the functions that each module has defined their counterparts in its rewritten code."""
    counterparts: dict[tuple[Any, ...], list[CodeType]] = {}
    for namespace, module_code in modules:
        namespace[rewriting.HELPER] = expressions
        for code in _nested(module_code):
            counterparts.setdefault(_signature(code), []).append(code)
    for function in gc.get_objects() if modules else ():
        if type(function) is FunctionType and rewriting.HELPER in function.__globals__:
            found = counterparts.get(_signature(function.__code__), [])
            if len(found) == 1:  # Two lambdas on one line cannot be told apart.
                function.__code__ = found[0]


@at_init()
def catch_up_with_default_packages() -> None:
    """Programs usually import the default `as_cuda` packages before they call `init()`.

    Their functions get rewritten code. Values that their modules have computed stay as they are.
    """
    modules = [
        (vars(module), importing.rewritten_code(module.__loader__))
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in importing.DEFAULT_PACKAGES
        and type(getattr(module, "__loader__", None)) is SourceFileLoader
    ]
    _update_functions(modules)


def take_over_main() -> None:
    """Code that is running cannot be changed, so this runs the rest of the script, and exits."""
    frames = [
        frame.frame
        for frame in inspect.stack(0)
        if frame.frame.f_globals.get("__name__") in ("__main__", "__mp_main__")
    ]
    namespace = frames[0].f_globals if frames else vars(sys.modules["__main__"])
    if rewriting.HELPER in namespace:
        return
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        namespace[rewriting.HELPER] = expressions
        shell.ast_transformers.append(_CellRewriter())
        return
    if not frames or frames[0].f_code.co_name != "<module>":
        _refuse()

    frame, path = frames[0], frames[0].f_code.co_filename
    source = _source_of(frame)
    whole = importing.compile_source(source, path)
    if namespace["__name__"] == "__mp_main__":
        _update_on_return(frame, whole)
        return
    tree = ast.parse(source, path)
    # The imports tell the rewriter what each name is.
    imports: list[ast.stmt] = [s for s in tree.body if isinstance(s, ast.Import | ast.ImportFrom)]
    earlier = [statement for statement in imports if statement.lineno < frame.f_lineno]
    tree.body = [ast.Pass(), *_after_call(tree.body, frame)]
    rest = rewriting.rewrite(tree, after=earlier)
    _update_functions([(namespace, whole)])
    flags = frame.f_code.co_flags & __future__.annotations.compiler_flag
    exec(compile(rest, path, "exec", flags, dont_inherit=True), namespace)
    sys.exit()


def _source_of(frame: FrameType) -> str:
    if sys.argv[0] == "-c":
        return sys.orig_argv[-len(sys.argv)]
    return "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)) or _refuse()


def _after_call(body: list[ast.stmt], frame: FrameType) -> list[ast.stmt]:
    """The statements that Python would run after the call that `frame` is making."""
    where = inspect.getframeinfo(frame, 0).positions
    assert where is not None
    end = where.end_lineno, where.end_col_offset
    for position, statement in enumerate(body):
        if (statement.end_lineno, statement.end_col_offset) < end:
            continue
        if isinstance(statement, ast.If):
            last = statement.body[-1]
            is_in_body = end <= (last.end_lineno, last.end_col_offset)
            branch = statement.body if is_in_body else statement.orelse
            return _after_call(branch, frame) + body[position + 1 :]
        if isinstance(statement, ast.Expr):
            return body[position + 1 :]
        break
    _refuse()


def _update_on_return(frame: FrameType, code: CodeType) -> None:
    """A process that multiprocessing spawns loads the script, and then calls a function of it."""

    def watch(returning: FrameType, event: str, value: Any) -> None:
        if returning is frame and event == "return":
            sys.setprofile(None)
            _update_functions([(frame.f_globals, code)])

    sys.setprofile(watch)


class _CellRewriter:
    visit = staticmethod(rewriting.rewrite)


def _refuse() -> NoReturn:
    raise RuntimeError(
        'init(as_cuda=["__main__"]) must be a statement of its own at the top level of a script or'
        " a notebook, or under an `if` there. Move it out of any function, loop, `try` or `with`."
    )
