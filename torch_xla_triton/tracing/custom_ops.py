"""Keeps views and in-place writes working inside `torch.library.custom_op` and `triton_op`.

PyTorch calls an operator's body with functionalization off. XLA tensors then lose writes through
views, and crash in `data_ptr()`. An operator that mutates its arguments it does not call at all.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch.jit._builtins import _register_builtin
from torch.utils._pytree import tree_leaves

from torch_xla_triton.tensors import storage

Function = Callable[..., Any]

_DEVICES = (None, "xla")


def xla_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    leaves = tree_leaves((args, kwargs))
    tensors: list[Any] = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return [tensor for tensor in tensors if tensor.is_xla]


def _with_functionalization(body: Function) -> Function:
    @torch.compiler.disable
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tensors = xla_tensors(args, kwargs)
        if not tensors or any(map(storage.is_traced, tensors)):
            return body(*args, **kwargs)
        if not any(map(storage.is_wrapper, tensors)):
            return storage.on_wrappers(body, *args, **kwargs)
        with storage.functionalization_enabled():
            return body(*args, **kwargs)

    wrapper.__module__ = body.__module__
    return wrapper


def _keeping_wrappers(dispatch: Function) -> Function:
    """Lets the body have the caller's own tensors, so that its writes reach their views."""

    @functools.wraps(dispatch)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not any(map(storage.is_lazy, xla_tensors(args, kwargs))):
            return dispatch(*args, **kwargs)
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, True):
            return dispatch(*args, **kwargs)

    return wrapper


def _adapt(operator: CustomOpDef) -> None:
    bodies, overload = operator._backend_fns, operator._opoverload
    adapted = operator.__dict__.setdefault("_xla_bodies", {})
    is_first = not adapted
    for device in _DEVICES:
        if device in bodies and bodies[device] is not adapted.get(device):
            bodies[device] = adapted[device] = _with_functionalization(bodies[device])
    if is_first and adapted and overload._schema.is_mutable:
        packet = overload.overloadpacket
        overload._op = _keeping_wrappers(overload._op)
        packet._op = _keeping_wrappers(packet._op)
        _register_builtin(packet._op, packet._qualified_op_name)  # For TorchScript.


def adapt_existing_operators() -> None:
    for operator in list(OPDEFS.values()):
        _adapt(operator)


def adapt_new_operators(register_kernel: Function) -> Function:
    @functools.wraps(register_kernel)
    def wrapper(self: CustomOpDef, device_types: Any, fn: Any = None, /) -> Any:
        def register(body: Function) -> Any:
            registered = register_kernel(self, device_types, body)
            _adapt(self)
            return registered

        return register if fn is None else register(fn)

    return wrapper
