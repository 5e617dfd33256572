"""torch_xla 2.9 has one precision for all products, which it reads only when it lowers a graph.

It ignores PyTorch's settings, and in a convolution's gradient its own as well. So that precision is
left unnamed, which passes/precision.py reads as PyTorch's defaults. A call under other settings
becomes a node, which is lowered at once and names its precision. See Note [Modes].
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_xla_triton import _tensors, dispatch, nodes
from torch_xla_triton.passes import precision
from torch_xla_triton.patching import leave_uncompiled
from torch_xla_triton.runtime import options
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import modes, xlac

Function = Callable[..., Any]

_FUNCTIONALIZE = dispatch.key_set("Functionalize")
# The last of torch_xla's names that allows TF32, which is the one to answer with.
_name_of_tf32 = "high"


def _as_node(name: str, edit: Callable[[Any], None]) -> Function:
    """The operator's present kernel, with `edit` applied to its HLO."""
    kernel, keys = dispatch.kernel_of(name, "XLA"), dispatch.key_set("XLA")

    def lowered(*args: Any) -> Any:
        values = tree_map_only(torch.Tensor, storage.unwrap, args)
        with torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE):
            return kernel(keys, *values)

    lowered.__name__ = name
    return leave_uncompiled(nodes.as_node(lowered, edit))


def _edit_product(module: Any) -> None:
    """It is either in float32 with TF32 allowed, or in 16 bits with no reduced precision."""
    precision.allow_tf32_in_products(module)
    precision.round_products_once(module)


@leave_uncompiled
def _added_product(
    node: Function, bias: torch.Tensor, *factors: torch.Tensor, beta: float, alpha: float
) -> torch.Tensor:
    if beta == alpha == 1:
        return node(bias, *factors)
    # A node would be traced again for each pair of numbers.
    product = (torch.mm if factors[0].dim() == 2 else torch.bmm)(*factors) * alpha
    return product + bias * beta if beta else product


def install() -> None:
    """After every other kernel of these operators, since it builds on them."""
    for name in ("mm", "bmm"):
        _tensors.divert_product(name, _as_node(name, _edit_product))
    for name in ("addmm", "baddbmm"):
        node = _as_node(name, _edit_product)
        _tensors.divert_product(name, functools.partial(_added_product, node))
    for name in ("convolution_overrideable", "convolution_backward_overrideable"):
        _tensors.divert_convolution(name, _as_node(name, precision.make_convolutions_exact))


def take_over_from_torch_xla() -> None:
    """Keeps a precision that was set before `init()`."""
    if (name := getattr(xlac.BINDINGS, xlac.GET_PRECISION)()) != "default":
        set_by_name(name)
    # The adapter cannot edit StableHLO.
    is_out_of_reach = options.flag("XLA_STABLEHLO_COMPILE")
    getattr(xlac.BINDINGS, xlac.SET_PRECISION)("highest" if is_out_of_reach else "default")


def set_by_name(name: str) -> None:
    """Stands in for the function behind `torch_xla.backends.set_mat_mul_precision`."""
    global _name_of_tf32
    name = name.strip().lower()
    if name not in ("default", "high", "highest"):
        raise ValueError(f"The precision must be 'default', 'high' or 'highest', not {name!r}.")
    _tensors.override_tf32(name != "highest")
    if name != "highest":
        _name_of_tf32 = name


def name_in_force() -> str:
    return _name_of_tf32 if modes.products_may_use_tf32() else "highest"
