"""torch_xla 2.9 computes with 16-bit floats in 16 bits, where CUDA's kernels use float32.

It builds each reduction and scatter in its input's type. In bfloat16, 256 + 1 is 256, so the
gradient of a common token's embedding stops growing there, and a mean divides by a rounded count.
It also rounds each step and constant of a formula, so `gelu` is off by several places.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.aten import indexing

_NARROW = (torch.float16, torch.bfloat16)

# The first argument of each decides the dtype of its floating-point results.
OPERATORS = (
    *("sum", "sum.dim_IntList", "mean", "mean.dim", "prod", "prod.dim_int", "cumsum", "cumprod"),
    *("std", "std.dim", "std.correction", "std_mean.correction", "var.correction"),
    *("var_mean.correction", "linalg_vector_norm"),
    *("_softmax_backward_data", "_log_softmax_backward_data"),
    *("nll_loss_forward", "nll_loss2d_forward", "mse_loss", "smooth_l1_loss"),
    *("nll_loss_backward", "nll_loss2d_backward"),
    "binary_cross_entropy",
    *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d"),
    *("embedding_dense_backward", "index_add", "scatter_add", "scatter_reduce.two"),
    "_embedding_bag_forward_only",
    *("gelu", "gelu_backward", "silu", "softplus", "softplus_backward", "mish"),
    *("elu", "celu", "glu", "hardswish", "hardsigmoid", "log2", "log10", "acos"),
    *("leaky_relu", "leaky_relu_backward", "addcdiv", "addcmul", "lerp.Scalar", "lerp.Tensor"),
)
# Functionalization would take these apart in 16 bits. PyTorch's definitions in Python widen first.
DECOMPOSED = ("silu_backward", "mish_backward")


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def _narrowed(result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return result.to(dtype) if result.dtype is torch.float32 else result


def in_float32(kernel: Callable[..., Any], first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.get("dtype") or first.dtype
    if dtype not in _NARROW:
        return kernel(first, *args, **kwargs)
    result = kernel(
        first.to(dtype).float(),
        *map(_widened, args),
        **{name: _widened(value) for name, value in kwargs.items()},
    )
    if isinstance(result, tuple):
        return tuple(_narrowed(item, dtype) for item in result)
    return _narrowed(result, dtype)


def softmax(
    kernel: Callable[..., Any], scores: torch.Tensor, dim: int, half_to_float: bool
) -> torch.Tensor:
    """Also `log_softmax`. XLA would refuse integers only at the sync."""
    dtype = scores.dtype
    if dtype in _NARROW:
        result = kernel(scores.float(), dim, False)
        return result if half_to_float else result.to(dtype)
    if dtype.is_floating_point:
        return kernel(scores, dim, half_to_float)
    if scores.numel():
        raise NotImplementedError(f"softmax and log_softmax take floats, not {dtype}.")
    return scores.clone()


def loss_of_logits(
    kernel: Callable[..., Any], logits: torch.Tensor, target: torch.Tensor, *args: Any
) -> torch.Tensor:
    """`binary_cross_entropy_with_logits`, whose result has the dtype of its target."""
    if not target.is_floating_point():
        raise RuntimeError(f"A binary cross entropy needs a target of floats, not {target.dtype}.")
    return _narrowed(kernel(*map(_widened, (logits, target, *args))), target.dtype)


def convolution_backward(
    kernel: Callable[..., Any], grad: torch.Tensor, *args: Any
) -> tuple[torch.Tensor, ...]:
    """The last argument says which gradients are needed. That of the bias is a sum."""
    *others, bias = kernel(grad, *args)
    if grad.dtype in _NARROW and args[-1][2]:
        bias = grad.sum([0, *range(2, grad.dim())])
    return *others, bias


def index_put(
    kernel: Callable[..., Any],
    tensor: torch.Tensor,
    indices: Any,
    values: torch.Tensor,
    accumulate: bool = False,
    *unsafe: bool,
) -> torch.Tensor:
    """The backward pass of `tensor[indices]` accumulates."""
    indices = indexing.as_positions(tensor, indices)
    if not accumulate or tensor.dtype not in _NARROW:
        return kernel(tensor, indices, values, accumulate, *unsafe)
    return tensor.copy_(kernel(tensor.float(), indices, values.float(), True, *unsafe))
