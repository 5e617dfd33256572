"""The parsed source of a kernel and of the functions that it calls."""

import ast
import copy
import inspect
from types import ModuleType
from typing import Any

from triton.runtime.jit import JITFunction

from torch_xla_triton.host.builder import MODULE_MAP


class _ExpandAugmentedAssignments(ast.NodeTransformer):
    """Does once what the compiler's front end does, slowly, at each visit."""

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        current = copy.deepcopy(node.target)
        current.ctx = ast.Load()
        assignment = ast.Assign([node.target], ast.BinOp(current, node.op, node.value))
        return ast.fix_missing_locations(ast.copy_location(assignment, node))


def _for_cuda(value: Any) -> Any:
    """Swaps Triton's placeholder libdevice for CUDA's, as the compiler does."""
    if isinstance(value, ModuleType):
        return MODULE_MAP.get(value.__name__, value)
    module = MODULE_MAP.get(getattr(value, "__module__", ""))
    return value if module is None else getattr(module, value.__name__, value)


class Source:
    """One jit function: its statements, and the globals that they name."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.signature = inspect.signature(function.fn)
        definition = _ExpandAugmentedAssignments().visit(function.parse()).body[0]
        self.body: list[ast.stmt] = definition.body
        self.returning_ifs = {
            node
            for node in ast.walk(definition)
            if isinstance(node, ast.If) and any(isinstance(n, ast.Return) for n in ast.walk(node))
        }
        names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
        scope = function.get_capture_scope()
        self.globals = {name: _for_cuda(scope[name]) for name in names if name in scope}

    def describe(self, statement: ast.stmt) -> str:
        """Where a statement is, in the form of a traceback entry."""
        function = self.function
        decorator_lines = next(
            (i for i, line in enumerate(function.raw_src) if line.lstrip().startswith("def ")), 0
        )
        line = function.starting_line_number + decorator_lines + statement.lineno - 1
        text = function.src.splitlines()[statement.lineno - 1].strip()
        file = function.fn.__code__.co_filename
        return f'  File "{file}", line {line}, in {function.__name__}\n    {text}'


class Sources:
    """The sources of one compiled kernel.

    Helpers are read at once: the binary would not see one that is redefined later.
    """

    def __init__(self) -> None:
        self._by_function: dict[int, Source] = {}

    def __getitem__(self, function: Any) -> Source:
        # A jit function's own hash is that of its text, which closures share.
        source = self._by_function.get(id(function))
        if source is None:
            source = self._by_function[id(function)] = Source(function)
            for value in source.globals.values():
                if isinstance(value, JITFunction):
                    self[value]
        return source
