"""Comparisons, logic, clamping, and choosing elements by a mask."""

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import Stage, declare, install_with, override
from torch_xla_triton.patching import Function

declare(
    """eq.Scalar eq.Tensor ne.Scalar ne.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor gt.Scalar
    gt.Tensor ge.Scalar ge.Tensor maximum minimum where.self""",
    promote="common",
    known="arithmetic",
)
declare("logical_and logical_not logical_or masked_fill.Scalar", known="arithmetic")
declare("where", complex="single_precision")
declare("masked_fill", layout="row_major")
declare("heaviside", layout="pointwise")
declare("nan_to_num", layout="like_input")
declare("isnan", promote="float")
# For complex numbers, PyTorch's own kernel takes views, which do not work on bare values.
declare("isinf", complex="never")
# A limit that the dtype cannot hold is an error, as on CUDA.
declare("clamp", promote="of_tensors")
declare("clamp.Tensor", promote="common")


@install_with("clamp clamp_min clamp_max", Stage.NUMBERS, known="arithmetic")
def _clamp_to_infinities(name: str) -> None:
    """For a limit that is not given, torch_xla takes the largest finite number."""
    _tensors.clamp_to_infinities(name)


@override(
    "clamp_min.Tensor clamp_max.Tensor",
    Stage.IMPLEMENT,
    with_name=True,
    bare=True,
    promote="common",
)
def _clamp_to_tensor(name: str, tensor: torch.Tensor, limit: torch.Tensor) -> torch.Tensor:
    """torch_xla does not broadcast the limit."""
    return (torch.maximum if "min" in name else torch.minimum)(tensor, limit)


@override("isneginf", Stage.REPAIR)
def _is_minus_infinity(kernel: Function, tensor: torch.Tensor) -> torch.Tensor:
    """torch_xla's `isneginf` is true of False."""
    return kernel(tensor if tensor.is_floating_point() else tensor.float())


@override("equal", Stage.REPAIR)
def _equal(kernel: Function, first: torch.Tensor, second: torch.Tensor) -> bool:
    """PyTorch's own operators, such as `cov`, ask so for one number. That needs only a read."""
    if first.dim() or second.dim():
        return kernel(first, second)
    first, second = (torch.tensor(x.item(), dtype=x.dtype, device="cpu") for x in (first, second))
    return torch.equal(first, second)
