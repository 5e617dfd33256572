"""torch_xla 2.9's batch and layer normalization lose their variance to rounding.

Both become XLA's BatchNormTraining, which takes E[x²] - E[x]² in the input's own type. PyTorch's
decompositions work in float32, around the mean.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_xla

from torch_xla_triton.runtime import backend
from torch_xla_triton.tracing import dispatch
from torch_xla_triton.tracing.nodes import as_node
from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.custom_call import BUILT_IN, CustomCall

DECOMPOSED = ("native_batch_norm_backward", "_native_batch_norm_legit.no_stats")


def decomposed(name: str) -> Callable[..., Any]:
    return as_node(dispatch.decomposition(name))


def _in_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps XLA from laying out a whole residual stream to suit one sum over its batch."""
    if tensor.dim() < 3 or not backend.current().on_gpu or torch_xla.runtime.is_spmd():
        return tensor
    array = Array(tuple(tensor.shape), tensor.dtype)
    call = CustomCall("LayoutConstraint", "in_rows", (array,), (array,), "", api_version=BUILT_IN)
    return call([tensor])[0]


@as_node
def layer_norm(tensor: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    return dispatch.decomposition("native_layer_norm")(_in_rows(tensor), *args)


@as_node
def layer_norm_backward(grad: torch.Tensor, *args: Any) -> tuple[torch.Tensor | None, ...]:
    return dispatch.decomposition("native_layer_norm_backward")(_in_rows(grad), *args)


_batch_norm = decomposed("_native_batch_norm_legit_functional")
_batch_norm_without_statistics = decomposed("_native_batch_norm_legit.no_stats")


@as_node
def _train_in_one_pass(
    tensor: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    old_mean: torch.Tensor,
    old_variance: torch.Tensor,
    momentum: float,
    epsilon: float,
) -> tuple[torch.Tensor, ...]:
    """Measures from the first sample's mean, which is near enough to the batch's for 16 bits."""
    dims, count = [0, *range(2, tensor.dim())], tensor.numel() // tensor.shape[1]
    [guess] = xlac.behind_barrier([tensor[:1].float().mean(dims, keepdim=True)])
    offsets = tensor.float() - guess
    error = offsets.mean(dims, keepdim=True)
    variance = (offsets.square().mean(dims, keepdim=True) - error.square()).clamp(min=0)
    mean, scale = guess + error, (variance + epsilon).rsqrt()
    output = (tensor.float() - mean) * scale
    if weight is not None:
        output = output * weight.view(mean.shape)
    if bias is not None:
        output = output + bias.view(mean.shape)
    news = mean.flatten(), variance.flatten() * (count / (count - 1))
    running = (
        (momentum * new + (1 - momentum) * old.float()).to(old.dtype)
        for old, new in zip((old_mean, old_variance), news, strict=True)
    )
    return output.to(tensor.dtype), mean.flatten(), scale.flatten(), *running


def batch_norm(
    tensor: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    training: bool,
    *numbers: float,
) -> tuple[torch.Tensor, ...]:
    if mean is None or variance is None:
        return _batch_norm_without_statistics(tensor, weight, bias, training, *numbers)
    tensors = tensor, weight, bias, mean, variance
    if training and tensor.element_size() == 2 and tensor.numel() > tensor.shape[1]:
        *results, new_mean, new_variance = _train_in_one_pass(*tensors, *numbers)
    else:
        *results, new_mean, new_variance = _batch_norm(*tensors, training, *numbers)
    if training:
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return tuple(results)
