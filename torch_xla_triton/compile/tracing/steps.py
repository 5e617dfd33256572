"""Describes the steps of Dynamo's graph in terms that mean the same in any process."""

import inspect
import sys
import types
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch.autograd_function import AutogradFunctionApply
from torch._higher_order_ops.wrap import tag_activation_checkpoint

from torch_xla_triton import patching
from torch_xla_triton.ops import library

_TORCH, _OURS = (Path(package.__file__ or "").parent for package in (torch, patching))
# Their functions refer to kernels that this process has loaded.
_OF_LAUNCHES = _OURS / "compile", _OURS / "launch"
_BUILT_IN = ("torch", "_operator", "math", "builtins")
_CONSTANTS = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Opaque(Exception):
    """No description would cover all that the trace depends on."""


def of_module(module: Any) -> tuple[Hashable, ...]:
    if not isinstance(module, fx.GraphModule) or "_checkpoint_context_fn" in module.meta:
        raise Opaque("a constant, or a checkpoint's policy")
    if [*module.parameters(), *module.buffers()]:
        raise Opaque("a module's own tensors")
    numbers = {step: number for number, step in enumerate(module.graph.nodes)}
    return tuple(describe(step, numbers.__getitem__) for step in numbers)


def describe(step: Any, name_of: Callable[[fx.Node], Hashable]) -> Hashable:
    """`name_of` stands for each of the steps that it takes."""
    if step.op == "placeholder":
        return step.op
    if step.op == "get_attr":
        return of_module(getattr(step.graph.owning_module, step.target, None))
    return _target(step), _arguments(step, name_of)


def _arguments(step: fx.Node, name_of: Callable[[fx.Node], Hashable]) -> Hashable:
    def argument(value: Any) -> Hashable:
        if isinstance(value, fx.Node):
            return name_of(value)
        if isinstance(value, list | tuple):
            return type(value).__name__, *map(argument, value)
        if isinstance(value, dict):
            return "dict", *map(argument, value.items())
        if isinstance(value, slice):
            return "slice", *map(argument, (value.start, value.stop, value.step))
        if type(value) in _CONSTANTS:
            return repr(value)
        raise Opaque(f"an argument of {type(value)}")

    return argument(step.args), argument(step.kwargs)


def _target(step: Any) -> str:
    target = step.target
    if step.op == "output" or _takes_graphs(target):
        return str(target)
    if step.op == "call_method":
        if not _is_known(getattr(torch.Tensor, target, len)):
            raise Opaque(f"the method {target}")
        return f".{target}"
    if step.op == "call_function" and is_known_operator(target):
        return str(target)
    if step.op != "call_function" or not _is_known(target):
        raise Opaque(f"a call of {target}")
    if inspect.isfunction(target) and not _file_of(target).is_relative_to(_OURS):
        try:
            # Some of PyTorch's own functions read global state.
            autograd_cache.check_node_safe(step)
        except autograd_cache.BypassAOTAutogradCache as reason:
            raise Opaque(reason) from None
    return _name(target)


def _name(function: Any) -> str:
    if isinstance(function, _METHODS):
        return function.__qualname__
    if "<locals>" not in function.__qualname__:
        return f"{function.__module__}.{function.__qualname__}"
    # The functions from one factory, such as all kinds of max pooling, share a qualified name.
    name = function.__name__
    if getattr(sys.modules.get(function.__module__), name, None) is not function:
        raise Opaque(f"a closure, {function}")
    return f"{function.__module__}.{name}"


def _takes_graphs(target: Any) -> bool:
    """Dynamo has traced the user's code in these, and passes it as arguments."""
    return isinstance(target, AutogradFunctionApply) or any(
        target is each for each in (tag_activation_checkpoint, torch.autograd.function.FunctionCtx)
    )


def is_known_operator(target: Any) -> bool:
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    name = target._qualified_op_name if isinstance(target, torch._ops.OpOverloadPacket) else ""
    return name.startswith(("aten::", "prims::", "xla::max_pool")) or library.defines(name)


def _file_of(function: Any) -> Path:
    return Path(function.__code__.co_filename)


def _is_known(function: Any) -> bool:
    """Whether it is PyTorch's, Python's or ours. A wrapper may have taken another's name."""
    if inspect.isfunction(function):
        file = _file_of(function)
        is_ours = file.is_relative_to(_OURS) and not any(map(file.is_relative_to, _OF_LAUNCHES))
        return is_ours or file.is_relative_to(_TORCH)
    if inspect.isbuiltin(function):
        return (function.__module__ or "").partition(".")[0] in _BUILT_IN
    return isinstance(function, _METHODS) or function is torch.Size


def expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def metadata(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that an operator's trace can depend on, apart from autograd's state."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Opaque("a tensor that is not strided")
    return (
        *(tuple(map(expression, numbers)) for numbers in (tensor.shape, tensor.stride())),
        *(expression(tensor.storage_offset()), tensor.dtype, tensor.device),
        *(tensor.is_conj(), tensor.is_neg()),
    )
