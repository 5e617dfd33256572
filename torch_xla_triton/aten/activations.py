"""Activation functions and losses whose formulas in torch_xla 2.9 are not PyTorch's.

- `elu` and `celu` take exp(x) - 1, which loses the digits of a small input. The hash of `celu`
  leaves out `alpha`.
- `elu_backward` ignores `is_result`, and takes the input that it is given for the output. `selu`
  has no gradient of its own.
- The gradients of `relu`, `threshold` and `smooth_l1_loss` hide a NaN.
- `sign` keeps the sign of a zero.
"""

from collections.abc import Callable

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.nodes import as_node

_MEAN = 1


def selu(x: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten.elu(x, alpha=1.6732632423543772, scale=1.0507009873554805)


def _elu(
    x: torch.Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> torch.Tensor:
    if not x.is_floating_point():
        raise NotImplementedError(f"elu needs a floating-point input, not {x.dtype}.")
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


def _celu(x: torch.Tensor, alpha: float = 1) -> torch.Tensor:
    if not alpha:
        raise RuntimeError("celu needs an alpha other than 0.")
    return _elu(x, alpha, 1, 1 / alpha)


def _threshold_backward(grad: torch.Tensor, x: torch.Tensor, threshold: float) -> torch.Tensor:
    return torch.where(x <= threshold, 0, grad)


def _smooth_l1_loss_backward(
    grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int, beta: float
) -> torch.Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    slope = ((x.to(wide) - target.to(wide)) / beta).clamp(-1, 1)
    return (slope * grad / (x.numel() if reduction == _MEAN else 1)).to(x.dtype)


def _sign(x: torch.Tensor) -> torch.Tensor:
    return x.clone() if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


# By the operator's name.
KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "elu": as_node(_elu),
    "celu": as_node(_celu),
    "elu_backward": as_node(dispatch.decomposition("elu_backward")),
    "threshold_backward": as_node(_threshold_backward),
    "smooth_l1_loss_backward": _smooth_l1_loss_backward,
    "sign": as_node(_sign),
    "sgn": as_node(_sign),
}
