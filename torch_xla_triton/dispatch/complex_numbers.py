"""torch_xla 2.9 gives wrong results for complex numbers in many of its operators.

A quotient loses its imaginary part, `abs` stays complex, and gradients lack their conjugations. So
only the operators that are listed here take complex numbers on XLA. The others run on the CPU.

Its copy of a complex128 to the CPU drops the imaginary part too, since `Caster` lacks that case. A
pair of float64 is read instead.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import _tensors, dispatch
from torch_xla_triton.tensors import layouts

# They move values, and compute nothing. So do views and their copies.
_MOVING = [
    "_copy_from",
    "_copy_from_and_resize",
    "_local_scalar_dense",
    "_propagate_xla_data",
    "_to_copy",
    "_to_cpu",
    "_unsafe_view",
    "as_strided_scatter",
    "clone",
    "copy",
    "copy_",
    "diagonal_scatter",
    "empty",
    "empty_strided",
    "lift",
    "resize_",
    "select_scatter",
    "set_",
    "slice_scatter",
    "zero_",
]
# Right for complex64. Rotary embeddings need no more.
_RIGHT_IN_SINGLE_PRECISION = [
    "add",
    "bmm",
    "cat",
    "complex",
    "exp",
    "flip",
    "gather",
    "index",
    "index_put_",
    "index_select",
    "mm",
    "mul",
    "neg",
    "polar",
    "rsub",
    "stack",
    "sub",
    "sum",
    "where",
]


def install() -> None:
    _tensors.repair_complex_copies()
    for name, _ in layouts.basic_operators():
        if dispatch.has_kernel(name, "XLA") and not (_only_moves(name) or _draws(name)):
            is_right = name.partition(".")[0] in _RIGHT_IN_SINGLE_PRECISION
            _tensors.leave_complex_to_cpu(name, only_if_wide=is_right)
    _tensors.leave_complex_to_cpu("isinf", only_if_wide=False)  # It takes views of a bare value.


def _only_moves(name: str) -> bool:
    base = name.partition(".")[0]
    is_copy_of_view = base.endswith("_copy") and base != "index_copy"
    return base in _MOVING or is_copy_of_view or dispatch.find(name).is_view


def _draws(name: str) -> bool:
    """These draw each part by itself. On the CPU they would not follow XLA's random state."""
    return name.startswith(("normal", "uniform", "rand_like", "randn_like"))


def read_in_pairs(read: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the binding with which `xm.save` reads its tensors."""

    def wrapper(tensors: list[torch.Tensor]) -> Any:
        return read([each.cpu() if each.dtype == torch.complex128 else each for each in tensors])

    return wrapper
