"""Runs a jit function's statements.

Triton's compiler front end walks a function's syntax tree and calls a builder for each operation.
Given the interpreter's builder, which computes instead of emitting IR, the same walk evaluates
expressions with exactly the compiler's rules for types and constants, and `triton.language` needs
no patching. Only control flow is replaced: it is followed instead of emitted.
"""

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from types import FunctionType, MethodType
from typing import Any, ClassVar

import numpy as np
import triton.language as tl
from triton.compiler.code_generator import CodeGenerator, flatten_values_to_ir
from triton.language import core
from triton.runtime.interpreter import TensorHandle

from torch_xla_triton.host.arguments import tuple_of
from torch_xla_triton.host.arithmetic import uniform
from torch_xla_triton.host.builder import WAITS_FOREVER
from torch_xla_triton.host.semantic import HostSemantic
from torch_xla_triton.host.source import Source, Sources

# From Triton 3.7, a function whose returns all give one constant returns it as a constant.
_RETURNS_CONSTANTS = hasattr(CodeGenerator, "decide_return_type")

# A loop that only polls may still be counting towards a limit of its own.
_MAX_IDLE_POLLS = 10_000


def _as_kernel_value(value: Any) -> Any:
    """A Python value as a jit function receives it."""
    if isinstance(value, tuple):
        return tuple_of(map(_as_kernel_value, value), getattr(value, "_fields", None))
    return value if isinstance(value, core.base_value) else tl.constexpr(value)


@cache
def _hidden_parameters(function: Callable) -> tuple[bool, bool]:
    parameters = inspect.signature(function).parameters
    return "_semantic" in parameters, "_generator" in parameters


def _same_handle(old: Any, new: Any) -> bool:
    if old is new:
        return True
    return isinstance(old, TensorHandle) and old.data.tobytes() == new.data.tobytes()


class Evaluator(CodeGenerator):
    """One call of one jit function. An error leaves with a note for each call that it crossed."""

    statically_implemented_functions: ClassVar[dict] = {
        **CodeGenerator.statically_implemented_functions,
        # These two did their work when the kernel was compiled.
        core.static_assert: lambda self, node: None,
        core.static_print: lambda self, node: None,
    }

    def __init__(self, semantic: HostSemantic, sources: Sources, source: Source) -> None:
        # The base constructor would start an MLIR module. These are what its expressions use.
        self.semantic = semantic
        self.builder = semantic.builder
        self.jit_fn = source.function
        self.gscope = source.globals
        self.lscope: dict[str, Any] = {}
        self.local_defs: dict[str, Any] = {}
        self.pending_annotations: dict[str, Any] = {}
        self.file_name = source.function.fn.__code__.co_filename
        self.begin_line = source.function.starting_line_number
        self.cur_node = self.caller_context = self.name_loc_as_prefix = None
        self.is_gluon = False

        self._sources = sources
        self._source = source
        self._statement = source.body[0]
        self._returned = False
        self._result: Any = None
        self._has_several_returns = False

    def run(self, arguments: dict[str, Any]) -> Any:
        self.lscope = {name: _as_kernel_value(value) for name, value in arguments.items()}
        try:
            self.visit_compound_statement(self._source.body)
        except Exception as error:
            error.add_note(self._source.describe(self._statement))
            raise
        return self._result

    def visit(self, node: ast.AST | None) -> Any:
        return None if node is None else getattr(self, f"visit_{type(node).__name__}")(node)

    def visit_compound_statement(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._statement = statement
            self.visit(statement)
            if self._returned:
                return

    def dereference_name(self, name: str) -> Any:
        for scope in (self.lscope, self.gscope, self.builtin_namespace):
            if name in scope:
                return scope[name]
        raise NameError(f"{name} is not defined")

    def _maybe_set_loc_to_name(self, value: Any, name: str) -> None:
        """There is no IR to carry names."""

    # Calls

    def call_Function(self, node: ast.AST, function: Any, args: list, kwargs: dict) -> Any:
        if function is core.map_elementwise:
            return self.semantic.map_lanes(self, *args, **kwargs)
        plain = function.__func__ if isinstance(function, MethodType) else function
        is_method = isinstance(getattr(function, "__self__", None), core.base_value)
        if not (isinstance(plain, FunctionType) and (is_method or core.is_builtin(plain))):
            return super().call_Function(node, function, args, kwargs)
        # As in the base class, but without inspecting the signature at every call.
        takes_semantic, takes_generator = _hidden_parameters(plain)
        if takes_semantic:
            kwargs = {**kwargs, "_semantic": self.semantic}
        if takes_generator:
            kwargs = {**kwargs, "_generator": self}
        result = function(*args, **kwargs)
        return tl.tuple(result) if isinstance(result, tuple) else result

    def call_JitFunction(
        self, function: Any, args: Sequence, kwargs: dict, caller_context: Any = None
    ) -> Any:
        source = self._sources[function]
        bound = source.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return Evaluator(self.semantic, self._sources, source).run(bound.arguments)

    def visit_Return(self, node: ast.Return) -> None:
        result = self.visit(node.value)
        last = self._source.body[-1]
        # The compiler also counts a final return that a constant condition made unreachable.
        several = self._has_several_returns or (isinstance(last, ast.Return) and last is not node)
        self._result = result if _RETURNS_CONSTANTS and not several else self._as_tensors(result)
        self._returned = True

    def _as_tensors(self, value: Any) -> Any:
        if isinstance(value, tl.tuple):
            items = (_as_kernel_value(self._as_tensors(item)) for item in value)
            return tuple_of(items, value.type.fields)
        is_number = isinstance(core._unwrap_if_constexpr(value), int | float)
        return self.semantic.to_tensor(value) if is_number else value

    # Control flow

    def _holds(self, condition: Any) -> bool:
        if isinstance(condition, tl.tensor):
            return bool(uniform(self.semantic.cast(condition, tl.int1).handle.data))
        return bool(core._unwrap_if_constexpr(condition))

    def _run_region(self, statements: Sequence[ast.stmt]) -> None:
        """Runs a loop's body, whose new names end with it."""
        outer = set(self.lscope)
        self.visit_compound_statement(statements)
        for name in self.lscope.keys() - outer:
            del self.lscope[name]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        # A constant may outlive the branch that defined it here, and then be defined again.
        if isinstance(node.target, ast.Name) and isinstance(
            self.lscope.get(node.target.id), tl.constexpr
        ):
            annotation = self.visit(node.annotation)
            if annotation is tl.constexpr:
                del self.lscope[node.target.id]
        return super().visit_AnnAssign(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        # The base class would repeat a deprecation warning at each evaluation on blocks.
        is_or = isinstance(node.op, ast.Or)
        tensors = []
        for value in map(self.visit, node.values):
            if isinstance(value, tl.tensor):
                tensors.append(value)
            elif bool(value) == is_or:
                return value
        join = self.semantic.logical_or if is_or else self.semantic.logical_and
        return reduce(join, tensors) if tensors else value

    def visit_If(self, node: ast.If) -> None:
        condition = self.visit(node.test)
        if isinstance(condition, tl.tensor) and node in self._source.returning_ifs:
            self._has_several_returns = True
        self.visit_compound_statement(node.body if self._holds(condition) else node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.visit(node.test)
        value = self.visit(node.body if self._holds(condition) else node.orelse)
        return self._as_tensors(value) if isinstance(condition, tl.tensor) else value

    def visit_For(self, node: Any) -> None:
        kind = self.visit(node.iter.func)
        arguments = [self.visit(argument) for argument in node.iter.args]
        keywords = dict(map(self.visit, node.iter.keywords))
        bounds = (tl.range if kind is range else kind)(*arguments, **keywords)
        if kind is tl.static_range:
            for index in range(bounds.start.value, bounds.end.value, bounds.step.value):
                self.lscope[node.target.id] = tl.constexpr(index)
                self.visit_compound_statement(node.body)
                if self._returned:
                    return
        else:
            for index in self._loop_indices(bounds.start, bounds.end, bounds.step):
                self.lscope[node.target.id] = index
                self._run_region(node.body)

    def _loop_indices(self, *bounds: Any) -> Iterator:
        counts_down = isinstance(bounds[2], tl.constexpr) and bounds[2].value < 0
        tensors = [self.semantic.to_tensor(bound) for bound in bounds]
        promote = self.semantic.integer_promote_impl
        dtype = promote(promote(tensors[0].dtype, tensors[1].dtype), tensors[2].dtype)
        held_as = dtype.to_ir(self.builder)
        handles = [
            self.builder.create_int_cast(tensor.handle, held_as, dtype.is_int_signed())
            for tensor in tensors
        ]
        start, end, step = (int(uniform(handle.data)) for handle in handles)
        if step <= 0 and not counts_down:
            # The compiled loop tests `index < end` unless its step is a negative constant.
            if start < end:
                raise ValueError(f"the loop from {start} to {end} in steps of {step} never ends")
            return
        for index in range(start, end, step):
            yield tl.tensor(TensorHandle(np.array([index], handles[0].data.dtype), held_as), dtype)

    def visit_While(self, node: ast.While) -> None:
        builder = self.builder
        idle_polls = 0
        while True:
            handles, changes, poll = self._live_handles(), builder.memory.changes, builder.last_poll
            builder.last_poll = None
            self._statement = node
            condition = self.visit(node.test)
            if isinstance(condition, core.condition):
                condition = condition.condition
            if not self._holds(condition):
                return
            self._run_region(node.body)
            self._statement = node
            if builder.memory.changes != changes:
                idle_polls = 0
                continue
            polled_again = poll is not None and np.array_equal(poll, builder.last_poll)
            idle_polls = idle_polls + 1 if polled_again else 0
            unchanged = all(map(_same_handle, handles, self._live_handles()))
            if unchanged or idle_polls >= _MAX_IDLE_POLLS:
                raise RuntimeError(f"this loop makes no progress. It may be that {WAITS_FOREVER}")

    def _live_handles(self) -> list:
        values = (value for value in self.lscope.values() if isinstance(value, core.base_value))
        return flatten_values_to_ir(values)
