"""Makes products and convolutions follow PyTorch's settings of their precision.

torch_xla 2.9 has one precision for all products, which it reads only when it lowers a graph. It
ignores PyTorch's settings, and in a convolution's gradient its own as well. So that precision is
left unnamed, which a pass takes to mean PyTorch's defaults. A call under other settings becomes a
node, which is lowered at once and names its precision. See Note [Modes].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_xla_triton.dispatch import kernels
from torch_xla_triton.nodes import as_node
from torch_xla_triton.passes import precision
from torch_xla_triton.patching import Function, leave_uncompiled
from torch_xla_triton.tensors import storage

_FUNCTIONALIZE = kernels.key_set("Functionalize")


def _as_node(name: str, edit: Callable[[Any], None]) -> Function:
    """The operator's present kernel, with `edit` applied to its HLO."""
    kernel, keys = kernels.kernel_of(name, "XLA"), kernels.key_set("XLA")

    def lowered(*args: Any) -> Any:
        values = tree_map_only(torch.Tensor, storage.unwrap, args)
        with torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE):
            return kernel(keys, *values)

    lowered.__name__ = name
    return leave_uncompiled(as_node(lowered, edit))


def _edit_product(module: Any) -> None:
    """A diverted product is in float32 with TF32 allowed, or in 16 bits with exact sums."""
    precision.allow_tf32_in_products(module)
    precision.round_products_once(module)


def product_node(name: str) -> Function:
    return _as_node(name, _edit_product)


def convolution_node(name: str) -> Function:
    return _as_node(name, precision.make_convolutions_exact)
