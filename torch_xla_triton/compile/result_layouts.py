"""The strides that a compiled graph's results would have on CUDA, from its example values."""

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch._prims_common import make_contiguous_strides_for
from torch.fx.experimental.symbolic_shapes import hint_int

from torch_xla_triton.tensors import storage

Strides = dict[fx.Node, tuple[int, ...]]


def _symbols(values: Mapping[fx.Node, Any]) -> dict[Any, Any]:
    """What each symbolic size and stride is in this call. Inputs take precedence."""
    known: dict[Any, Any] = {}
    for step, value in values.items():
        example = step.meta.get("val")
        pairs = [(example, value)]
        if isinstance(example, torch.Tensor) and isinstance(value, torch.Tensor):
            pairs = [*zip(example.shape, value.shape, strict=True)]
        for symbolic, number in pairs:
            if isinstance(symbolic, torch.SymInt):
                known.setdefault(symbolic.node.expr, sympy.Integer(number))
    return known


def of(steps: Iterable[fx.Node], values: Mapping[fx.Node, Any]) -> Strides:
    """The strides of those of `steps` that are not row-major, given the values of one call."""
    symbols, found = _symbols(values), {}
    for step in steps:
        example, value = step.meta.get("val"), values[step]
        if not (isinstance(example, torch.Tensor) and storage.is_lazy(value)):
            continue
        strides = [
            stride.node.expr.xreplace(symbols) if isinstance(stride, torch.SymInt) else stride
            for stride in example.stride()
        ]
        if any(getattr(stride, "free_symbols", None) for stride in strides):
            # A stride depends on the gaps in an input, so only the example's order is kept.
            order = sorted(range(value.dim()), key=lambda dim: -hint_int(example.stride()[dim]))
            strides = [*torch.empty_permuted(value.shape, order, device="meta").stride()]
        if (own := tuple(map(int, strides))) != make_contiguous_strides_for(value.shape):
            found[step] = own
    return found
