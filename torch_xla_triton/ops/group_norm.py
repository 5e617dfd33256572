"""Group normalization that works in any layout.

XLA holds a convolution's images with their channels last. Reshaping one into groups would transpose
it there and back. So each channel is summed where it lies, and only those sums are grouped.
"""

from typing import Any

import torch
from torch import Tensor

from torch_xla_triton.dispatch import Stage, declare, override, take_standard_gradient, widening
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops.library import wide

declare("group_norm", autocast="float32")
take_standard_gradient(
    "native_group_norm",
    cause="torch_xla differentiates its batch norm, where other devices have an operator for this.",
)


@override("native_group_norm", Stage.REWRITE)
def _special_cases(
    tensor: Tensor, weight: Tensor | None, bias: Tensor | None, *numbers: Any
) -> Any:
    """Its sizes are plain numbers, so Dynamo would compile again for each. An empty batch has no
    mean, and statistics in 16 bits would spoil the gradient.
    """
    batch, channels, area, groups, epsilon = numbers
    if not tensor.numel():
        normal, statistics = tensor.clone(), [tensor.new_zeros(batch, groups) for _ in range(2)]
    elif any(isinstance(size, torch.SymInt) for size in (batch, channels, area)):
        rows = tensor.reshape(1, batch * groups, -1)
        normal, *statistics = torch.native_batch_norm(
            rows, None, None, None, None, True, 0, epsilon
        )
    elif tensor.dtype in widening.NARROW:
        return widening.in_float32(torch.native_group_norm, tensor, weight, bias, *numbers)
    else:
        return NotImplemented
    result, shape = normal.view(tensor.shape), [channels, *[1] * (tensor.dim() - 2)]
    if weight is not None:
        result = result * weight.view(shape)
    if bias is not None:
        result = result + bias.view(shape)
    return result, *(each.to(tensor.dtype).view(batch, groups) for each in statistics)


class _Groups:
    """Moves between images, a number for each channel of each, and one for each group of each."""

    def __init__(self, tensor: Tensor, batch: int, channels: int, area: int, groups: int) -> None:
        is_image = tensor.dim() > 2 and tensor.shape[:2] == (batch, channels)
        self.shape = tuple(tensor.shape) if is_image else (batch, channels, area)
        self._grouped = batch, groups, channels // groups
        self._count = area * (channels // groups)

    def sums(self, images: Tensor) -> Tensor:
        return images.sum(tuple(range(2, len(self.shape))))

    def means(self, sums: Tensor) -> Tensor:
        return sums.view(self._grouped).sum(2) / self._count

    def to_channels(self, of_groups: Tensor) -> Tensor:
        return of_groups.reshape(*self._grouped[:2], 1).expand(self._grouped).flatten(1)

    def to_images(self, of_channels: Tensor) -> Tensor:
        return of_channels.view(*of_channels.shape, *[1] * (len(self.shape) - 2))

    def spread(self, of_groups: Tensor) -> Tensor:
        return self.to_images(self.to_channels(of_groups))


def _weighted(of_channels: Tensor, weight: Tensor | None) -> Tensor:
    return of_channels if weight is None else of_channels * weight


@override("native_group_norm", Stage.IMPLEMENT, bare=True, layout="row_major")
@as_node
def _group_norm(
    tensor: Tensor, weight: Tensor | None, bias: Tensor | None, *numbers: Any
) -> tuple[Tensor, ...]:
    """torch_xla reshapes the images into groups."""
    *sizes, epsilon = numbers
    groups = _Groups(tensor, *sizes)
    images = tensor.view(groups.shape)
    mean = groups.means(groups.sums(images))
    centered = images - groups.spread(mean)
    scale = (groups.means(groups.sums(centered * centered)) + epsilon).rsqrt()
    result = centered * groups.to_images(_weighted(groups.to_channels(scale), weight))
    if bias is not None:
        result = result + groups.to_images(bias)
    return result.view(tensor.shape), mean, scale


@override("native_group_norm_backward", Stage.IMPLEMENT, bare=True, layout="row_major")
@as_node
def _group_norm_backward(
    grad: Tensor, tensor: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    """torch_xla has no kernel for it."""
    *sizes, wanted = rest
    groups = _Groups(tensor, *sizes)
    grad, mean, scale = wide(grad).view(groups.shape), wide(mean), wide(scale)
    centered = tensor.view(groups.shape) - groups.spread(mean)
    scales = groups.to_channels(scale)
    # What each image adds to the gradients of the bias and the weight.
    of_bias, of_weight = groups.sums(grad), groups.sums(grad * centered) * scales
    through_mean = groups.means(_weighted(of_bias, weight)) * scale
    through_variance = groups.means(_weighted(of_weight, weight)) * scale * scale
    of_images = (
        grad * groups.to_images(_weighted(scales, weight))
        - centered * groups.spread(through_variance)
        - groups.spread(through_mean)
    )
    results = of_images.view(tensor.shape), of_weight.sum(0), of_bias.sum(0)
    return tuple(
        result.to(tensor.dtype) if is_wanted else None
        for result, is_wanted in zip(results, wanted, strict=True)
    )
