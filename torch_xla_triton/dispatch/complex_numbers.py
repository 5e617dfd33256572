"""Complex numbers, for which many of torch_xla 2.9's operators give wrong results.

A quotient loses its imaginary part, `abs` stays complex, and gradients lack their conjugations. So
only views, and operators that are declared to be right, give complex numbers to torch_xla. Other
operators have a *formula* for them, in aten/complex_numbers, or else run on the CPU.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import kernels, registry
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.patching import Function, leave_uncompiled, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

T = TypeVar("T")

_formulas: dict[str, Function] = {}
_needing_none: set[str] = set()


def formula(names: str, with_name: bool = False) -> Callable[[T], T]:
    """The decorated function computes the operators when they are given complex numbers.

    It gets all the arguments by position, and gives one tensor, or NotImplemented for the CPU. For
    an operator that works in place, that tensor is the first argument's new value.
    """

    def declare(function: Any) -> Any:
        for name in names.split():
            _formulas[name] = functools.partial(function, name) if with_name else function
        return function

    return declare


def needs_no_formula(names: str) -> None:
    """For kernels that only call other operators. A name covers all its overloads."""
    _needing_none.update(names.split())


@leave_uncompiled
def _compute(function: Function, is_in_place: bool, arguments: dict[str, Any]) -> Any:
    result = storage.on_wrappers(function, *arguments.values())
    is_written = is_in_place and result is not NotImplemented
    return arguments["self"].copy_(result) if is_written else result


@registry.sweep(Stage.COMPLEX)
def _divert() -> None:
    """torch_xla's kernel is not known to be right for complex numbers."""
    for name, schema in kernels.basic_operators():
        declaration = registry.inherited(name, Stage.COMPLEX)
        function, is_refused = _formulas.get(name), declaration and declaration.value == "never"
        if function or is_refused or kernels.has_kernel(name, "XLA"):
            when = declaration.value if declaration else _by_default(name)
            compute = function and functools.partial(_compute, function, schema.is_mutable)
            if when != "always":
                _tensors.divert_complex(name, when == "single_precision", compute)


def _by_default(name: str) -> str:
    family = name.partition(".")[0]
    is_copy_of_view = family.endswith("_copy") and family != "index_copy"
    is_right = family in _needing_none or is_copy_of_view or kernels.find(name).is_view
    return "always" if is_right else "never"


@registry.sweep(Stage.COMPLEX)
def _repair_copies() -> None:
    """torch_xla drops the imaginary part when it reads a complex128, or casts to bool."""
    _tensors.repair_complex_copies()


@patch(xlac.BINDINGS, xlac.READ_ALL, innermost=True)
def _read_in_pairs(read: Callable[..., Any]) -> Callable[..., Any]:
    """The binding with which `xm.save` reads drops the imaginary part of a complex128."""

    def wrapper(tensors: list[torch.Tensor]) -> Any:
        return read([each.cpu() if each.dtype == torch.complex128 else each for each in tensors])

    return wrapper
