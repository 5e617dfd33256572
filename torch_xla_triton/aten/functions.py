"""Functions of single elements: exponentials, logarithms, angles and their relatives."""

from collections.abc import Callable

import torch

from torch_xla_triton.dispatch import Stage, declare, decompose, override
from torch_xla_triton.nodes import as_node

# From this size on, erf rounds to 1 or -1 in float32. It is a float32 itself, or the comparison
# with it would run in float64.
_FAR = 3.921875

declare("acosh asinh atan atanh cos sin tanh erfc sigmoid sqrt xlogy.Tensor", promote="float")
declare(
    "asin cosh sinh tan erfinv exp expm1 log log1p reciprocal rsqrt",
    promote="float",
    autocast="float32",
)
declare("acos log2 log10", promote="float", autocast="float32", widen=True)
declare("atan2", promote="float", autocast="widest")
declare("exp", complex="single_precision")
declare("mvlgamma", layout="row_major")
decompose("logit", cause="torch_xla clamps the input too late.", promote="float")
decompose("round.decimals", cause="torch_xla would run it on the CPU.")


@override("erf", Stage.REPAIR, promote="float")
def _erf(kernel: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """In some plugins, `erf` stops short of -1, so that the exact `gelu` of -1e9 would be -89."""
    if x.dtype is not torch.float32:
        return kernel(x)
    return kernel(x).masked_fill(x < -_FAR, -1).masked_fill(x > _FAR, 1)


@override("sign sgn", Stage.IMPLEMENT)
@as_node
def _sign(x: torch.Tensor) -> torch.Tensor:
    """torch_xla keeps the sign of a zero."""
    return x.clone() if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@override("exp2", Stage.IMPLEMENT)
def _exp2(tensor: torch.Tensor) -> torch.Tensor:
    """torch_xla would run it on the CPU."""
    return 2.0 ** (tensor if tensor.is_floating_point() or tensor.is_complex() else tensor * 1.0)
