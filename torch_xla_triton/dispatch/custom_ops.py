"""Keeps views and in-place writes working inside operators that are written in Python.

PyTorch calls an operator's body with functionalization off. XLA tensors then lose writes through
views, and have no strides. An operator that mutates its arguments it does not call at all.
"""

import functools
import warnings
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._subclasses.fake_tensor import is_fake
from torch.jit._builtins import _register_builtin

from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.tensors import storage

_DEVICES = (None, "xla")
_FUNCTIONALIZE = torch._C.DispatchKey.Functionalize
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
PORTABLE_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# The operators of PyTorch and torch_xla, whose kernels are written for bare values.
_BUILT_IN = (
    *("aten", "prims", "rngprims", "xla", "quantized_decomposed", "_c10d_functional"),
    *("inductor", "onnx", "onnx_symbolic"),
)

# By the operator's name, its kernel for any device.
portable_kernels: dict[str, Function] = {}


class NativeCodeError(NotImplementedError):
    """An XLA tensor was on its way to code that needs a true address."""


def xla_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        tensors.append(tensor)
        return tensor

    storage.map_tensors(note, (args, kwargs))
    return list(filter(storage.is_on_xla, tensors))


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

    wrapper.__module__ = getattr(body, "__module__", __name__)
    return wrapper


def _keeping_wrappers(dispatch: Function) -> Function:
    """Lets the body have the caller's own tensors, so that its writes reach their views."""

    @functools.wraps(dispatch)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not any(map(storage.is_lazy, xla_tensors(args, kwargs))):
            return dispatch(*args, **kwargs)
        with torch._C._SetExcludeDispatchKeyGuard(_FUNCTIONALIZE, True):
            return dispatch(*args, **kwargs)

    return wrapper


def _past_functionalization(overload: Any) -> Function:
    """Lets the body see its arguments' strides, and its results keep theirs."""
    functionalize = torch.library.get_kernel(overload, "Functionalize").call_boxed

    @torch.compiler.disable
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = xla_tensors(args, kwargs)
        if not tensors or any(is_fake(tensor) or not storage.is_lazy(tensor) for tensor in tensors):
            return functionalize(keys, *args, **kwargs)
        return overload.redispatch(keys.remove(_FUNCTIONALIZE), *args, **kwargs)

    return kernel


def _pass_wrappers(overload: Any, library: Any) -> None:
    name, packet = overload.name(), overload.overloadpacket
    if overload._schema.is_mutable:
        # A compiler does not functionalize an operator that has a Functionalize kernel, so the
        # Python callable is wrapped instead.
        for caller in (overload, packet):
            if not hasattr(caller._op, "__wrapped__"):
                caller._op = _keeping_wrappers(caller._op)
        _register_builtin(packet._op, packet._qualified_op_name)  # For TorchScript.
    elif not name.startswith("torch_xla_triton") and not any(
        overload.has_kernel_for_dispatch_key(key) for key in (_FUNCTIONALIZE, _COMPOSITE)
    ):
        library.m.impl(name, "Functionalize", _past_functionalization(overload), True)


def _adapt(operator: CustomOpDef) -> None:
    bodies = operator._backend_fns
    adapted = operator.__dict__.setdefault("_xla_bodies", {})
    for device in _DEVICES:
        if device in bodies and bodies[device] is not adapted.get(device):
            bodies[device] = adapted[device] = _with_functionalization(bodies[device])
    if None in bodies:
        portable_kernels[operator._qualname] = bodies[None]
    if adapted:
        _pass_wrappers(operator._opoverload, operator._lib)


def qualified_name(library: Any, operator: Any) -> str:
    """Such as "space::add.out", for either form in which `Library.impl` takes an operator."""
    name = operator if isinstance(operator, str) else operator.name()
    return f"{library.ns}::{name.split('::')[-1]}"


def _overloads(name: str) -> list[Any]:
    """All the overloads of this operator. There are none until it has been defined."""
    space, _, rest = name.partition("::")
    packet = getattr(getattr(torch.ops, space), rest.partition(".")[0], None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def kernel_for_xla(name: str, body: Function, library: Any) -> Function:
    """Makes `body` fit for XLA tensors. Other kernels that this needs are added to `library`."""
    for overload in [] if name.startswith("aten::") else _overloads(name):
        # Defining an overload resets its packet's callable, which has to be wrapped again.
        if overload.name() == name or hasattr(overload._op, "__wrapped__"):
            _pass_wrappers(overload, library)
    return _with_functionalization(body)


def _needs_adapting(name: str, key: str) -> bool:
    is_foreign = name.partition("::")[0] not in _BUILT_IN and name not in OPDEFS
    return is_foreign and key in ("XLA", *PORTABLE_KEYS)


@at_init(first=True)
def adapt_existing_operators() -> None:
    """Operators that were defined before `init()` would run with functionalization off."""
    for operator in list(OPDEFS.values()):
        _adapt(operator)
    kernels = (entry.replace("/", "::", 1).split("/") for entry in torch.library._impls)
    names = {name for name, key in kernels if _needs_adapting(name, key)}
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.XLA)
    for name in filter(_overloads, names):
        # `Library` does not keep the function, so it is called through the dispatcher.
        body = functools.partial(torch.library.get_kernel(name, "XLA").call_boxed, keys)
        set_xla_kernel(name, kernel_for_xla(name, body, _library_for(name)))


def has_python_kernel(name: str, key: str) -> bool:
    return f"{name.replace('::', '/')}/{key}" in torch.library._impls


@functools.cache
def _library_for(name: str) -> Any:
    return torch.library.Library(name.partition("::")[0], "IMPL")


def set_xla_kernel(name: str, kernel: Function, owner: Any = None, key: str = "XLA") -> None:
    """Bypasses `Library.impl`, which would then refuse the author's own kernel for XLA."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        (owner or _library_for(name)).m.impl(name, key, kernel, False)


@patch(torch.library.Library, "impl", innermost=True)
def adapt_library_kernels(impl: Function) -> Function:
    """A Python kernel would run with functionalization off, and lose writes through views."""

    @functools.wraps(impl)
    def wrapper(self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or self.dispatch_key
        if callable(fn) and fn is not torch.library.fallthrough_kernel:
            name = qualified_name(self, op_name)
            if _needs_adapting(name, key):
                if key in PORTABLE_KEYS:
                    portable_kernels[name] = fn
                fn = kernel_for_xla(name, fn, self)
        impl(self, op_name, fn, dispatch_key, **options)

    return wrapper


@patch(CustomOpDef, "register_kernel")
def adapt_new_operators(register_kernel: Function) -> Function:
    """A `custom_op`'s body would run with functionalization off, and lose writes through views."""

    @functools.wraps(register_kernel)
    def wrapper(self: CustomOpDef, device_types: Any, fn: Any = None, /) -> Any:
        def register(body: Function) -> Any:
            registered = register_kernel(self, device_types, body)
            _adapt(self)
            return registered

        return register if fn is None else register(fn)

    return wrapper


@patch(torch._library.utils, "fill_defaults")
def skip_absent_defaults(fill_defaults: Function) -> Function:
    """PyTorch copies the schema for each argument, which outlasts tracing the operator itself."""

    @functools.wraps(fill_defaults)
    def wrapper(schema: Any, args: Any, kwargs: Any) -> Any:
        arguments = schema.arguments
        is_complete = len(args) == len(arguments) and not (arguments and arguments[-1].kwarg_only)
        return (tuple(args), {}) if is_complete else fill_defaults(schema, args, kwargs)

    return wrapper
