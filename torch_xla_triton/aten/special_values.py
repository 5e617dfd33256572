"""Operators whose formulas in torch_xla 2.9 do not hold for every value.

- `logsumexp` of a row of minus infinity is NaN, and so is `logsigmoid` of minus infinity.
- `softshrink` and `threshold` drop NaNs, and `logit` clamps too late.
- The gradients of `hardtanh`, `relu6`, `hardsigmoid` and `hardswish` are not zero at their corners.
- Sorting compares bits, so some NaNs come first, and -0.0 comes before 0.0.
- A float that uint8 cannot hold is clamped. On CUDA it wraps around.
"""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

# PyTorch's own definitions of these are right.
DECOMPOSED = (
    *("logsumexp", "log_sigmoid_forward", "log_sigmoid_backward", "softshrink", "threshold"),
    *("logit", "hardtanh_backward", "hardsigmoid_backward", "hardswish_backward"),
)


def can_occur_in(tensor: torch.Tensor) -> bool:
    """Whether to mind NaNs and infinities in it. Most 8-bit floats have no infinity."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 0


def in_order(kernel: Function, tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
    if can_occur_in(tensor):
        tensor = tensor.masked_fill(tensor.isnan(), torch.nan).masked_fill(tensor == 0, 0)
    return kernel(tensor, *args, **options)


def copy(kernel: Function, destination: torch.Tensor, source: torch.Tensor, *args: Any) -> Any:
    """A cast to uint8 is in csrc/torch/promotion.cc, since casts are frequent."""
    if not torch.is_tensor(source):  # `x.copy_(2.5)` reaches a Python kernel as a bare number.
        exact = torch.float64 if isinstance(source, float) else None
        source = torch.tensor(source, dtype=exact, device="cpu").to(destination.dtype)
    if destination.dtype == torch.uint8 and source.is_floating_point():
        source = source.long()
    if destination.dtype == torch.bool and source.is_complex():
        source = source.bool()
    return kernel(destination, source, *args)
