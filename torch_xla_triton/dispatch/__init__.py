"""Gives PyTorch's operators other kernels, through its dispatcher."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table

from torch_xla_triton.dispatch import layout_rules
from torch_xla_triton.patching import leave_uncompiled
from torch_xla_triton.tensors import layouts, storage

Function = Callable[..., Any]

_library = torch.library.Library("aten", "IMPL")
# By name and key. PyTorch finds a Python kernel by those too, so one cannot call its predecessor
# through the dispatcher.
_ours: dict[tuple[str, str], Function] = {}


def find(name: str) -> Any:
    """The overload with a name such as "sum" or "sum.dim_IntList"."""
    return operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)


def decomposition(name: str) -> Function:
    """PyTorch's own definition of an operator in terms of others."""
    return decomposition_table[find(name)]


def key_set(*names: str) -> Any:
    keys = (torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)) for name in names)
    return functools.reduce(operator.or_, keys)


@contextlib.contextmanager
def as_in_a_new_thread() -> Iterator[None]:
    """No autocast, mode or gradient, and functionalization on, even inside an operator's kernel."""
    included = key_set("BackendSelect", "ADInplaceOrView")
    excluded = key_set("AutocastCPU", "AutocastCUDA", "AutocastXLA")
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._ForceDispatchKeyGuard(included, excluded),
        torch._C.DisableTorchFunction(),
    ):
        yield


def has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def register(name: str, key: str, kernel: Function, with_keyset: bool = False) -> None:
    _ours[name, key] = kernel
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _library.impl(
            name, leave_uncompiled(kernel), key, with_keyset=with_keyset, allow_override=True
        )


def overridden() -> set[str]:
    """The names of the operators that have a kernel of ours in Python, other than for autocast."""
    return {name for name, key in _ours if key != "AutocastXLA"}


def kernel_of(name: str, key: str) -> Function:
    """The kernel that is there now. It takes a dispatch key set, then the operator's arguments."""
    return torch.library.get_kernel(find(name), key).call_boxed


def wrap(name: str, key: str, wrapper: Function) -> None:
    """Makes `wrapper(kernel, *args, **kwargs)` the kernel, where `kernel` is the one before.

    That one runs with the GIL held, so it must not wait for the device: see xla/gil.py.
    """
    before = _ours.get((name, key)) or functools.partial(kernel_of(name, key), key_set(key))
    register(name, key, functools.partial(leave_uncompiled(wrapper), before))


def implement(name: str, function: Function) -> None:
    """Makes `function`, written with other operators, an operator's kernel for XLA tensors."""
    register(name, "XLA", functools.partial(leave_uncompiled(storage.on_wrappers), function))


def reroute(name: str, function: Function) -> None:
    """Replaces an operator above autograd, for a first argument on XLA.

    Autograd sees the operators that `function` calls, and `function` sees views as views. It may
    give NotImplemented, which leaves the call to the kernel before.
    """

    rule = layout_rules.RULES.get(name)

    def kernel(before: Function, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if "pool" in name and storage.is_lazy(args[0]):
            args = (layouts.with_gradient_in_its_format(args[0]), *args[1:])
        result = function(*args, **kwargs) if args[0].is_xla else NotImplemented
        if result is NotImplemented:
            result = before(keys, *args, **kwargs)
        if rule is not None and storage.is_lazy(args[0]):
            layouts.follow(name, rule, args[:1], result if isinstance(result, tuple) else [result])
        return result

    # Inference mode skips autograd's key. The next one is shared with other devices.
    for key in ("AutogradXLA", "Functionalize"):
        before = _ours.get((name, key)) or kernel_of(name, key)
        register(name, key, functools.partial(leave_uncompiled(kernel), before), with_keyset=True)


def use_standard_gradient(name: str) -> None:
    """Drops the gradient that torch_xla gives an operator, for the one that other devices have."""
    register(name, "AutogradXLA", kernel_of(name, "AutogradCPU"), with_keyset=True)
