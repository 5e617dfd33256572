"""Complex numbers, for which many of torch_xla 2.9's operators give wrong results.

A quotient loses its imaginary part, `abs` stays complex, and gradients lack their conjugations. So
only views, and operators that are declared to be right, take complex numbers on XLA.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import kernels, registry
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.patching import patch
from torch_xla_triton.xla import xlac


@registry.sweep(Stage.COMPLEX)
def _leave_to_the_cpu() -> None:
    """Complex numbers go to the CPU, since torch_xla's kernel is not known to be right for them."""
    for name, _ in kernels.basic_operators():
        declaration = registry.inherited(name, Stage.COMPLEX)
        if kernels.has_kernel(name, "XLA") or (declaration and declaration.value == "never"):
            when = declaration.value if declaration else _by_default(name)
            if when != "always":
                _tensors.leave_complex_to_cpu(name, when == "single_precision")


def _by_default(name: str) -> str:
    family = name.partition(".")[0]
    is_copy_of_view = family.endswith("_copy") and family != "index_copy"
    return "always" if is_copy_of_view or kernels.find(name).is_view else "never"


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
