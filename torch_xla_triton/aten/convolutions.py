"""Convolutions."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.aten import precision
from torch_xla_triton.dispatch import Stage, declare, install_with, override, widening
from torch_xla_triton.patching import Function

declare(
    "_convolution convolution convolution_backward",
    layout="any_format",
    layout_from=("input", "weight"),
)
declare("_convolution _convolution.deprecated convolution", autocast="lower_precision")
declare("conv1d.padding conv2d.padding conv3d.padding", autocast="nothing")


@install_with("convolution_overrideable convolution_backward_overrideable", Stage.PRECISION)
def _follow_settings(name: str) -> None:
    """torch_xla ignores whether cuDNN may use TF32."""
    _tensors.divert_convolution(name, precision.convolution_node(name))


@override("convolution_overrideable", Stage.REPAIR)
def _convolution(
    kernel: Function,
    image: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *args: Any,
) -> torch.Tensor:
    """torch_xla ends the process on an empty weight, and lets a wider bias widen the result."""
    if not weight.numel():
        raise RuntimeError(f"A convolution cannot have a weight of shape {[*weight.shape]}.")
    if bias is not None and bias.dtype is not image.dtype:
        bias = bias.to(image.dtype)
    return kernel(image, weight, bias, *args)


@override("convolution_backward_overrideable", Stage.REPAIR)
def _convolution_backward(
    kernel: Callable[..., Any], grad: torch.Tensor, *args: Any
) -> tuple[torch.Tensor, ...]:
    """torch_xla sums the bias's gradient in 16 bits.

    The last argument says which gradients are needed.
    """
    *others, bias = kernel(grad, *args)
    if grad.dtype in widening.NARROW and args[-1][2]:
        bias = grad.sum([0, *range(2, grad.dim())])
    return *others, bias
