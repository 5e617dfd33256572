"""Rewrites a module's syntax tree. See Note [As CUDA]."""

import ast
import copy
from collections.abc import Sequence
from typing import Any

import torch

HELPER = "__as_cuda__"

_PREAMBLE = f"global {HELPER}\nimport torch_xla_triton.cuda.as_cuda.expressions as {HELPER}"
# PyTorch's objects, and the names in expressions.py of those that take their place.
_REPLACED = {
    "torch.cuda": "cuda",
    "torch.version.cuda": "cuda_version",
    "torch.accelerator": "accelerator",
    "torch.get_device_module": "get_device_module",
    "torch.set_default_device": "set_default_device",
    "torch.set_default_tensor_type": "set_default_tensor_type",
    "torch.distributed.get_backend": "distributed_backend",
    "torch._C._cuda_getCurrentRawStream": "raw_stream",
    "torch.utils._triton.has_triton": "cuda.is_available",
    "torch.is_autocast_enabled": "autocast.is_enabled",
    "torch.get_autocast_dtype": "autocast.dtype",
    "torch.get_autocast_gpu_dtype": "autocast.dtype",
}
# Classes, which must stay themselves wherever they are not called.
_REPLACED_WHEN_CALLED = {"torch.device": "device", "torch.Generator": "generator"}
_ATTRIBUTES = {"is_cuda": "is_cuda", "type": "type_of"}
_METHODS = {
    "cuda": "to_cuda",
    "type": "to_type",
    **{name: name for name in ("record_stream", "pin_memory", "is_pinned")},
}
_TENSOR_METHODS = ("to", *(name for name in dir(torch.Tensor) if name.startswith("new_")))
_DEVICE_KEYWORDS = ("device", "map_location", "device_map")


def rewrite(tree: ast.Module, after: Sequence[ast.stmt] = ()) -> ast.Module:
    """`after` has imports that have run already. Only the names that they bound are rebound."""
    rewriter = _Rewriter()
    rebinding = [statement for done in after for statement in rewriter.visit(done)[1:]]
    tree = rewriter.visit(tree)
    position = int(ast.get_docstring(tree) is not None)
    while getattr(next(iter(tree.body[position:]), None), "module", None) == "__future__":
        position += 1
    tree.body[position:position] = ast.parse(_PREAMBLE).body + rebinding
    return ast.fix_missing_locations(tree)


def _dotted(name: str) -> ast.expr:
    first, *rest = name.split(".")
    node: ast.expr = ast.Name(first, ast.Load())
    for attribute in rest:
        node = ast.Attribute(node, attribute, ast.Load())
    return node


def _call(helper: str, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(_dotted(f"{HELPER}.{helper}"), list(args), []), args[0])


def _again(original: ast.expr) -> ast.expr:
    """A copy of `a.b.c` or `super().a`, which are safe to evaluate twice. Otherwise `None`."""
    node = original
    while isinstance(node, ast.Attribute):
        node = node.value
    is_super = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"
    return copy.deepcopy(original) if is_super or isinstance(node, ast.Name) else ast.Constant(None)


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        # What each imported name stands for.
        self._imported = {"torch": "torch"}

    def _full_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        return self._imported.get(getattr(node, "id", ""), "")

    def _rebind(self, node: ast.stmt, names: dict[str, str]) -> list[ast.stmt]:
        """After `from torch import cuda`, gives `cuda` the value that `torch.cuda` would have."""
        statements = [node]
        for name, full_name in names.items():
            self._imported[name] = full_name
            starts = [start for start in _REPLACED if f"{full_name}.".startswith(f"{start}.")]
            if start := max(starts, key=len, default=None):
                value = _dotted(f"{HELPER}.{_REPLACED[start]}{full_name.removeprefix(start)}")
                assignment = ast.Assign([ast.Name(name, ast.Store())], value)
                statements.append(ast.copy_location(assignment, node))
        return statements

    def visit_Import(self, node: ast.Import) -> Any:
        return self._rebind(node, {a.asname: a.name for a in node.names if a.asname})

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        aliases = [] if node.level else [alias for alias in node.names if alias.name != "*"]
        return self._rebind(node, {a.asname or a.name: f"{node.module}.{a.name}" for a in aliases})

    def visit_MatchValue(self, node: ast.AST) -> Any:
        return node  # A pattern cannot hold a call.

    visit_MatchClass = visit_MatchMapping = visit_MatchValue

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        is_read = isinstance(node.ctx, ast.Load)
        if is_read and (name := _REPLACED.get(self._full_name(node))):
            return ast.copy_location(_dotted(f"{HELPER}.{name}"), node)
        self.generic_visit(node)
        if is_read and node.attr in _ATTRIBUTES:
            return _call(_ATTRIBUTES[node.attr], node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        target, *others = node.targets
        if others or not isinstance(target, ast.Attribute) or target.attr != "data":
            return node
        return ast.copy_location(ast.Expr(_call("set_data", target.value, node.value)), node)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        self.generic_visit(node)
        if _last_name(node.value) == "device" and node.conversion != ord("r"):
            node.value = _call("shown", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        full_name, name = self._full_name(node.func), _last_name(node.func)
        first = next((arg for arg in node.args[:1] if not isinstance(arg, ast.Starred)), None)
        is_on_torch = first is not None and self._full_name(first) == "torch"
        original = node.func
        self.generic_visit(node)
        is_method = isinstance(original, ast.Attribute) and full_name not in _REPLACED
        owner = original.value if is_method else None  # type: ignore[attr-defined]

        if full_name in _REPLACED_WHEN_CALLED:
            node.func = _dotted(f"{HELPER}.{_REPLACED_WHEN_CALLED[full_name]}")
        elif owner and name in _METHODS:
            node.func, node.args = _dotted(f"{HELPER}.{_METHODS[name]}"), [owner, *node.args]
        elif isinstance(node.func, ast.Name) and first is not None:
            self._rewrite_builtin(node, name, is_on_torch)
            self._rewrite_arguments(node)
        elif not isinstance(node.func, ast.Subscript):  # That would be a launch.
            if owner and name == "to" and first is not None:
                node.args[0] = _call("destination", node.args[0], _again(owner))
            elif owner and name == "to" and node.args:
                starred: Any = node.args[0]
                starred.value = _call("destination_first", starred.value, _again(owner))
            elif name == "spec_from_file_location":
                return _call("generated_module", node)
            self._rewrite_arguments(node)
        return node

    def _rewrite_builtin(self, node: ast.Call, name: str, is_on_torch: bool) -> None:
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        texts = {value.value for value in given if isinstance(value, ast.Constant)}
        if name == "getattr" and (is_on_torch or not texts.isdisjoint(_ATTRIBUTES)):
            node.func = _dotted(f"{HELPER}.attribute")
        elif name == "str" and "device" in _last_name(given[0]):
            node.args[0] = _call("shown", node.args[0])
        elif name == "exec":
            node.args[0] = _call("generated_code", node.args[0])
        elif name == "compile" and "exec" in texts:
            node.args[0] = _call("generated_tree", node.args[0])

    def _is_device(self, node: ast.Call, position: int) -> bool:
        """For the calls in which PyTorch is often given a device by position."""
        if isinstance(node.args[position], ast.Starred):
            return False
        if self._full_name(node.func) == "torch.load":
            return position == 1
        return _last_name(node.func) == "__init__" and _last_name(node.args[position]) == "device"

    def _rewrite_arguments(self, node: ast.Call) -> None:
        if getattr(node.func, "id", None) == "dict":
            return

        # Dynamo cannot ask a tensor's method where it is from.
        is_tensors = isinstance(node.func, ast.Attribute) and node.func.attr in _TENSOR_METHODS

        def with_callee(helper: str, value: ast.expr) -> ast.expr:
            return _call(helper, value, ast.Constant(None) if is_tensors else _again(node.func))

        for keyword in node.keywords:
            if keyword.arg is None:
                keyword.value = with_callee("placed_keywords", keyword.value)
            elif keyword.arg in _DEVICE_KEYWORDS:
                keyword.value = with_callee("placed", keyword.value)
            elif keyword.arg == "pin_memory":
                keyword.value = with_callee("pinning", keyword.value)
        for position, arg in enumerate(node.args):
            if self._is_device(node, position):
                node.args[position] = with_callee("placed", arg)
            method = arg.func if isinstance(arg, ast.Call) else None
            if isinstance(method, ast.Attribute) and method.attr == "data_ptr":
                method.value = with_callee("addressed", method.value)
