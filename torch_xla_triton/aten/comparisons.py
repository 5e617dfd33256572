"""Comparisons, logic, clamping, and choosing elements by a mask."""

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import (
    Complex,
    Layout,
    Promotion,
    Stage,
    Step,
    declare,
    install_with,
    override,
)
from torch_xla_triton.patching import Function

declare(
    """eq.Scalar eq.Tensor ne.Scalar ne.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor gt.Scalar
    gt.Tensor ge.Scalar ge.Tensor maximum minimum where.self""",
    promote=Promotion.TO_COMMON,
    known=Step.ARITHMETIC,
)
declare("logical_and logical_not logical_or masked_fill.Scalar", known=Step.ARITHMETIC)
declare("where", complex=Complex.IN_SINGLE_PRECISION)
declare("masked_fill isin", layout=Layout.ROW_MAJOR)
declare("heaviside", layout=Layout.POINTWISE)
declare("nan_to_num", layout=Layout.LIKE_INPUT)
declare("isnan", promote=Promotion.TO_FLOAT)
# For complex numbers, PyTorch's own kernel takes views, which do not work on bare values.
declare("isinf", complex=Complex.NEVER)
# A limit that the dtype cannot hold is an error, as on CUDA.
declare("clamp", promote=Promotion.OF_TENSORS)
declare("clamp.Tensor", promote=Promotion.TO_COMMON)


@install_with("clamp clamp_min clamp_max", Stage.NUMBERS, known=Step.ARITHMETIC)
def _clamp_to_infinities(name: str) -> None:
    """For a limit that is not given, torch_xla takes the largest finite number."""
    _tensors.clamp_to_infinities(name)


@override(
    "clamp_min.Tensor clamp_max.Tensor",
    Stage.IMPLEMENT,
    with_name=True,
    bare=True,
    promote=Promotion.TO_COMMON,
)
def _clamp_to_tensor(name: str, tensor: torch.Tensor, limit: torch.Tensor) -> torch.Tensor:
    """torch_xla does not broadcast the limit."""
    return (torch.maximum if "min" in name else torch.minimum)(tensor, limit)


@override("isneginf", Stage.REPAIR)
def _is_minus_infinity(kernel: Function, tensor: torch.Tensor) -> torch.Tensor:
    """torch_xla's `isneginf` is true of False."""
    return kernel(tensor if tensor.is_floating_point() else tensor.float())
