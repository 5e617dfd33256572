"""Activation functions and softmax. `gelu` has a file of its own."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.dispatch import (
    Stage,
    declare,
    decompose,
    override,
    take_standard_gradient,
    widening,
)
from torch_xla_triton.nodes import as_node

declare(
    "silu mish glu hardswish hardsigmoid leaky_relu leaky_relu_backward softplus_backward",
    widen=True,
)
declare("softplus", widen=True, autocast="float32")
declare("relu _softmax", autocast="nothing")
declare(
    """elu elu_backward hardshrink hardshrink_backward hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh_backward leaky_relu mish _prelu_kernel softplus softplus_backward
    softshrink softshrink_backward""",
    layout="pointwise",
)
declare(
    "leaky_relu_backward log_sigmoid_backward threshold_backward",
    layout="pointwise",
    layout_from=("self", "grad_output"),
)
declare("_prelu_kernel_backward", layout="pointwise", layout_from=("self", "weight", "grad_output"))
declare("hardtanh log_sigmoid_forward mish_backward silu_backward", layout="like_input")
declare("glu", layout="meta")
declare("glu_backward _safe_softmax", layout="row_major")
declare(
    "_softmax_backward_data _log_softmax_backward_data",
    widen=True,
    scalars="grad_output",
    layout="row_major",
)
take_standard_gradient("selu_")

decompose("log_sigmoid_forward log_sigmoid_backward", cause="torch_xla gives NaN for -inf.")
decompose("softshrink threshold", cause="torch_xla drops NaNs.")
decompose(
    "hardtanh_backward hardsigmoid_backward hardswish_backward",
    cause="torch_xla's gradient is not zero at the corners.",
)
decompose(
    "silu_backward mish_backward",
    Stage.REWRITE,
    cause="Functionalization would take these apart in 16 bits. These definitions widen first.",
)


@override("selu", Stage.REWRITE)
def _selu(x: torch.Tensor) -> torch.Tensor:
    """torch_xla's `selu` has no gradient of its own."""
    return torch.ops.aten.elu(x, alpha=1.6732632423543772, scale=1.0507009873554805)


@override("elu", Stage.IMPLEMENT, widen=True)
@as_node
def _elu(
    x: torch.Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> torch.Tensor:
    """torch_xla takes exp(x) - 1, which loses the digits of a small input."""
    if not x.is_floating_point():
        raise NotImplementedError(f"elu needs a floating-point input, not {x.dtype}.")
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@override("celu", Stage.IMPLEMENT, widen=True)
def _celu(x: torch.Tensor, alpha: float = 1) -> torch.Tensor:
    """torch_xla takes exp(x) - 1 here too, and leaves `alpha` out of the graph's hash."""
    if not alpha:
        raise RuntimeError("celu needs an alpha other than 0.")
    return _elu(x, alpha, 1, 1 / alpha)


@override("elu_backward", Stage.IMPLEMENT)
@as_node
def _elu_backward(*args: Any) -> torch.Tensor:
    """torch_xla ignores `is_result`, and takes the input that it is given for the output."""
    return dispatch.decomposition("elu_backward")(*args)


@override("threshold_backward", Stage.IMPLEMENT)
@as_node
def _threshold_backward(grad: torch.Tensor, x: torch.Tensor, threshold: float) -> torch.Tensor:
    """torch_xla's gradient of `relu` and `threshold` hides a NaN."""
    return torch.where(x <= threshold, 0, grad)


@override("_softmax _log_softmax", Stage.REPAIR, scalars="self", layout="row_major")
def _softmax(
    kernel: Callable[..., Any], scores: torch.Tensor, dim: int, half_to_float: bool
) -> torch.Tensor:
    """torch_xla sums 16-bit floats in 16 bits, and XLA would refuse integers only at the sync."""
    dtype = scores.dtype
    if dtype in widening.NARROW:
        result = kernel(scores.float(), dim, False)
        return result if half_to_float else result.to(dtype)
    if dtype.is_floating_point:
        return kernel(scores, dim, half_to_float)
    if scores.numel():
        raise NotImplementedError(f"softmax and log_softmax take floats, not {dtype}.")
    return scores.clone()
