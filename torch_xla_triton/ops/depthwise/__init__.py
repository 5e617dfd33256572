"""Gives depthwise convolutions, as in ConvNeXt and MobileNet, to Triton kernels."""

import math
from typing import Any

import torch
import torch_xla

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.ops.depthwise.images import (
    Pair,
    convolution,
    image_gradient,
    result_sides,
)
from torch_xla_triton.ops.depthwise.weights import weight_gradient
from torch_xla_triton.patching import Function
from torch_xla_triton.runtime import backend
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import modes

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Fewer channels would not fill a tile. The kernels keep a row of the window in registers.
_LEAST_CHANNELS, _WIDEST = 32, 7
# For a smaller result, compiling a kernel for the weight's gradient would not repay.
_LEAST_ELEMENTS = 1 << 20


@override("convolution_overrideable", Stage.ACCELERATE)
def _convolution(kernel: Function, *args: Any) -> torch.Tensor:
    """cuDNN would compile a depthwise kernel for each layer, in each process."""
    image, weight, bias, stride, padding, dilation, is_transposed, _, groups = args
    if is_transposed or not _is_ours(image, weight, stride, padding, dilation, groups):
        return kernel(*args)
    return storage.unwrap(convolution(image, weight, bias, stride, padding))


@override("convolution_backward_overrideable", Stage.ACCELERATE)
def _convolution_backward(kernel: Function, *args: Any) -> tuple[torch.Tensor, ...]:
    """XLA drops the gradients from `kernel` that we replace, since nothing uses them."""
    grad, image, weight, stride, padding, dilation, is_transposed, _, groups, is_needed = args
    of_image, of_weight, of_bias = kernel(*args)
    if is_transposed or not _is_ours(image, weight, stride, padding, dilation, groups):
        return of_image, of_weight, of_bias
    if is_needed[0] and set(stride) == {1}:
        of_image = storage.unwrap(image_gradient(grad, weight, padding))
    if is_needed[1] and grad.numel() >= _LEAST_ELEMENTS:
        of_weight = storage.unwrap(
            weight_gradient(grad, image, [*weight.shape[2:]], stride, padding)
        )
    return of_image, of_weight, of_bias


def _is_ours(
    image: torch.Tensor,
    weight: torch.Tensor,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> bool:
    if not (
        image.dim() == 4
        and groups == image.shape[1] == len(weight) >= _LEAST_CHANNELS
        and set(dilation) == {1}
        and len(stride) == len(padding) == 2
        and weight.shape[3] <= _WIDEST
        and image.dtype in _DTYPES
        and not modes.must_be_portable()
    ):
        return False
    results = len(image) * groups * math.prod(result_sides(image, weight, stride, padding))
    # The kernels' offsets have 32 bits, and start in the padding.
    return results > 0 and max(results, image.numel()) < 1 << 30 and _is_worthwhile()


def _is_worthwhile() -> bool:
    """The host would interpret the kernels, and under SPMD they would gather the batch."""
    return backend.current().on_gpu and not torch_xla.runtime.is_spmd()
