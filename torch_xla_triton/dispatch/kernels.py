"""Puts functions of ours into PyTorch's dispatcher. Only the registry calls these."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table

from torch_xla_triton._tensors import Rule
from torch_xla_triton.patching import Function, leave_uncompiled
from torch_xla_triton.tensors import layouts, storage

_library = torch.library.Library("aten", "IMPL")
# By name and key: our Python kernel, and whether it takes a key set first. Under a dispatch mode,
# PyTorch finds a Python kernel by those two as well. So one cannot reach an earlier one through the
# dispatcher, and calls it directly. An entry is None once a layer in C++ lies in the way.
_ours: dict[tuple[str, str], tuple[Function, bool] | None] = {}
_new: list[tuple[str, str]] = []
# The names of the operators that have such a kernel, other than for autocast.
written_in_python: set[str] = set()


def find(name: str) -> Any:
    """The overload with a name such as "sum" or "sum.dim_IntList"."""
    return operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)


def argument_names(name: str) -> list[str]:
    return [argument.name for argument in find(name)._schema.arguments]


@functools.cache
def basic_operators() -> list[tuple[str, Any]]:
    """The name and schema of each of PyTorch's operators that is not defined by others."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return [
        (name, torch._C._get_schema(*f"aten::{name}".partition(".")[::2]))
        for namespace, _, name in names
        if namespace == "aten" and not has_kernel(name, "CompositeImplicitAutograd")
    ]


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


def kernel_of(name: str, key: str) -> Function:
    """The kernel that is there now. It takes a dispatch key set, then the operator's arguments."""
    return torch.library.get_kernel(find(name), key).call_boxed


def register(name: str, key: str, kernel: Function, with_keyset: bool = False) -> None:
    _ours[name, key] = kernel, with_keyset
    _new.append((name, key))
    if key != "AutocastXLA":
        written_in_python.add(name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _library.impl(
            name, leave_uncompiled(kernel), key, with_keyset=with_keyset, allow_override=True
        )


def take_registrations() -> list[tuple[str, str]]:
    """The name and key of each since the last call."""
    taken, _new[:] = _new[:], []
    return taken


def note_native(overridden: Iterable[tuple[str, str]]) -> None:
    _ours.update((each, None) for each in overridden if each in _ours)


def _next_layer(name: str, key: str) -> tuple[Function, bool]:
    if (name, key) not in _ours:
        return kernel_of(name, key), True
    if (found := _ours[name, key]) is None:
        raise RuntimeError(f"{name} has a layer in C++ between two in Python, at the key {key}.")
    return found


def wrap(name: str, key: str, wrapper: Function) -> None:
    """Makes `wrapper(kernel, *args, **kwargs)` the kernel, where `kernel` is the one before.

    That one runs with the GIL held, so it must not wait for the device: see runtime/gil.py.
    """
    before, takes_keys = _next_layer(name, key)
    before = functools.partial(before, key_set(key)) if takes_keys else before
    leave_uncompiled(getattr(wrapper, "func", wrapper))  # It may be a `partial`.
    register(name, key, functools.partial(wrapper, before))


def implement(name: str, function: Function, bare: bool = False) -> None:
    """Makes `function`, written with other operators, an operator's kernel for XLA tensors."""
    on_wrappers = functools.partial(leave_uncompiled(storage.on_wrappers), function)
    register(name, "XLA", function if bare else on_wrappers)


def reroute(name: str, function: Function, rule: Rule | None, gradient_in_format: bool) -> None:
    """Calls `function` above autograd, for a first argument on XLA."""
    # Only the operator's own layer for layouts can ask its meta kernel, so its strides are kept.
    if rule in (Rule.META, Rule.ALWAYS_META):
        rule = None

    @leave_uncompiled
    def kernel(before: Function, takes_keys: bool, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if gradient_in_format and storage.is_lazy(args[0]):
            args = (layouts.with_gradient_in_its_format(args[0]), *args[1:])
        result = function(*args, **kwargs) if args[0].is_xla else NotImplemented
        if result is NotImplemented:
            result = before(keys, *args, **kwargs) if takes_keys else before(*args, **kwargs)
        if rule is not None and storage.is_lazy(args[0]):
            layouts.follow(name, rule, args[:1], result if isinstance(result, tuple) else [result])
        return result

    # Inference mode skips autograd's key. The next one is shared with other devices.
    for key in ("AutogradXLA", "Functionalize"):
        register(name, key, functools.partial(kernel, *_next_layer(name, key)), with_keyset=True)
