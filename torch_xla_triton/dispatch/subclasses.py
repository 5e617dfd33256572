"""Tensor subclasses that wrap XLA tensors, such as torchao's float8 and quantized tensors."""

import functools
import weakref
from typing import Any

import torch
import wrapt
from torch._C import DispatchKey, _TorchDispatchModeKey
from torch.utils._pytree import tree_leaves, tree_map

from torch_xla_triton.patching import Function, leave_uncompiled, patch
from torch_xla_triton.tensors import storage

# The subclasses of these packages expect to be called as they are.
_LEFT_ALONE = ("torch._subclasses.", "torch_xla.", "torch_xla_triton.")
_seen: weakref.WeakSet[type] = weakref.WeakSet()


def _is_on_xla(tensor: torch.Tensor) -> bool:
    """Asks no method of a subclass that is still being built."""
    return torch._C._dispatch_keys(tensor).has(DispatchKey.XLA)


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and storage.is_on_xla(value)


def unless_distributed(route: Function) -> Function:
    """A `DTensor` knows how to shard PyTorch's operators, but none of ours."""

    @leave_uncompiled
    def wrapper(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        # By its name, since importing it would slow every start.
        is_distributed = type(first).__name__ == "DTensor"
        return NotImplemented if is_distributed else route(first, *args, **kwargs)

    return wrapper


@leave_uncompiled
def _dispatch(original: Function, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_compiling = torch._C._get_dispatch_mode(_TorchDispatchModeKey.FUNCTIONAL) is not None
    if is_compiling or torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.Functionalize):
        return original(*args, **kwargs)
    # If the call also has plain XLA tensors, functionalization has already made them bare values,
    # and expects bare results.
    is_below = any(_is_plain(x) and not storage.is_wrapper(x) for x in tree_leaves((args, kwargs)))
    with storage.functionalization_enabled():
        if not is_below:
            return original(*args, **kwargs)
        args, kwargs = tree_map(lambda x: storage.wrap(x) if _is_plain(x) else x, (args, kwargs))
        return tree_map(
            lambda x: storage.unwrap(x) if _is_plain(x) else x, original(*args, **kwargs)
        )


@patch(torch.Tensor, "_make_wrapper_subclass", "_make_dtensor")
def _keep_views_inside(make: Function) -> Any:
    """PyTorch calls a subclass's `__torch_dispatch__` with functionalization off. The XLA tensors
    inside it would then have no views, and would lose writes. See Note [Views].
    """

    @functools.wraps(make)
    def wrapper(cls: type, *args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = make(cls, *args, **kwargs)
        if cls not in _seen and not cls.__module__.startswith(_LEFT_ALONE) and _is_on_xla(tensor):
            _seen.add(cls)
            wrapt.wrap_function_wrapper(cls, "__torch_dispatch__", _dispatch)
        return tensor

    return staticmethod(leave_uncompiled(wrapper))
