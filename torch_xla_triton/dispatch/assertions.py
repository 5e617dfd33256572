"""Declares what CUDA's kernels assert of their arguments. See Note [Checks]."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import kernels, registry
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.patching import Function, Origin
from torch_xla_triton.xla import checks
from torch_xla_triton.xla.checks import Range

T = TypeVar("T")
Ranges = Callable[..., Iterable[Range]]

# By the operator's name, with the namespace if that is not PyTorch's.
declared: dict[str, Ranges] = {}


def asserts(names: str) -> Callable[[T], T]:
    """For a function of the operators' arguments that yields a `Range` for each assertion.

    In a bucket it gets `Padded` tensors and `Size`s, so it may use only their shapes and dtypes.
    If it computes with them, the operator's rule for padding has to be `checked`.
    """

    def decorate(function: Any) -> Any:
        origin = Origin.of_caller(function, "XLA would go on where CUDA stops with an assertion.")
        for name in names.split():
            declared[name] = function
            if "::" not in name:
                registry.add(name, Stage.ASSERT, registry.Declaration(origin, _install))
        return function

    return decorate


def _install(name: str) -> None:
    kernels.wrap(name, "XLA", functools.partial(call_checked, name))


def call_checked(name: str, kernel: Function, *args: Any, **kwargs: Any) -> Any:
    _tensors.note_unrepeatable()
    thread = checks.this_thread
    if thread.is_off:
        return kernel(*args, **kwargs)
    args, kwargs = with_checks(name, checks.require, args, kwargs)
    # The operators that the kernel is written with would check the same again.
    thread.is_off = True
    try:
        return kernel(*args, **kwargs)
    finally:
        thread.is_off = False


def with_checks(
    name: str, require: Callable[[Range], Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The arguments, with what `require` gives in the place of each range's carrier."""
    checked: dict[int, Any] = {}
    for wanted in declared[name](*args, **kwargs):
        key, message = id(wanted.carrier), f"{_public(name)}: {wanted.message}"
        checked[key] = require(wanted._replace(message=message, on=checked.get(key, wanted.on)))

    def replaced(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [checked.get(id(item), item) for item in value]
        return checked.get(id(value), value)

    # A tensor that is written stays itself, even if it is its own index.
    first = args[0] if name.partition(".")[0].endswith("_") else replaced(args[0])
    return (first, *map(replaced, args[1:])), {key: replaced(v) for key, v in kwargs.items()}


@functools.cache
def _public(name: str) -> str:
    """Such as "index_put" for "_index_put_impl_"."""
    name = name.rpartition("::")[2].partition(".")[0].strip("_")
    return name.removesuffix("_impl").removesuffix("_only").removesuffix("_forward")
