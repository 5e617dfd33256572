"""Batch normalization that reads its input once for both statistics."""

import torch

from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops.library import ceil_div
from torch_xla_triton.xla import xlac

_LEAST_SAMPLES = 16
# Whatever the data, the mean of one part in 1,024 is within 32 deviations of the whole's. Squares
# that are measured from there lose at most 10 of float32's 24 bits.
_PARTS = 1024


def _sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """At least `count` elements of each channel, or all, from the middle of the tensor."""
    for dim in (0, *reversed(range(2, tensor.dim()))):
        size = min(count, tensor.shape[dim])
        tensor = tensor.narrow(dim, (tensor.shape[dim] - size) // 2, size)
        count = ceil_div(count, size)
    return tensor


@as_node
def train_in_one_pass(
    tensor: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    old_mean: torch.Tensor,
    old_variance: torch.Tensor,
    momentum: float,
    epsilon: float,
) -> tuple[torch.Tensor, ...]:
    """Measures from the mean of a sample, which is near enough to the batch's for 16 bits."""
    dims, count = [0, *range(2, tensor.dim())], tensor.numel() // tensor.shape[1]
    sample = _sample(tensor, max(_LEAST_SAMPLES, ceil_div(count, _PARTS)))
    # `mean` divides after its sum, which XLA makes a kernel of its own.
    shares = sample.float() * (tensor.shape[1] / sample.numel())
    [guess] = xlac.behind_barrier([shares.sum(dims, keepdim=True)])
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
