"""torch_xla 2.9 resizes images wrongly or on the CPU, outside the simplest cases.

Its interpolation ignores a scale that does not give a whole size, and the gradient of every kind
runs on the CPU. So do adaptive pooling to a size that does not divide, and `grid_sample`. The
gradient of `pixel_shuffle` fails. PyTorch's decompositions are right, and autograd can follow them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from torch_xla_triton.tracing import dispatch

DECOMPOSED = (
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("grid_sampler_2d", "pixel_shuffle", "pixel_unshuffle"),
)


def adaptive_average(tensor: torch.Tensor, size: Sequence[int]) -> Any:
    if all(have % want == 0 for have, want in zip(tensor.shape[-2:], size, strict=True) if want):
        return NotImplemented
    return dispatch.decomposition("_adaptive_avg_pool2d")(tensor, size)


def global_average(tensor: torch.Tensor, size: Sequence[int]) -> Any:
    """PyTorch restrides this mean in place for channels-last images, which cannot be compiled."""
    if list(size) != [1, 1] or tensor.dim() != 4 or not tensor.numel():
        return NotImplemented
    return tensor.mean((2, 3), keepdim=True)


def average(
    rank: int,
    tensor: torch.Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """torch_xla's average pooling ignores `divisor_override`, and gives up on `ceil_mode`."""
    if divisor_override is None and not (ceil_mode and count_include_pad):
        return NotImplemented
    window, stride, padding = (
        [*sizes] * (rank // len(sizes)) for sizes in (window, stride or window, padding)
    )
    pool = getattr(functional, f"avg_pool{rank}d")
    shape = pool(torch.empty(tensor.shape, device="meta"), window, stride, padding, ceil_mode).shape
    padded = functional.pad(tensor, [side for size in padding[::-1] for side in (size, size)])
    # What the last window reaches beyond the padding.
    sizes = zip(shape[-rank:], stride, window, padded.shape[-rank:], strict=True)
    beyond = [max(0, (count - 1) * step + width - size) for count, step, width, size in sizes]

    def means(values: torch.Tensor) -> torch.Tensor:
        return pool(
            functional.pad(values, [n for size in beyond[::-1] for n in (0, size)]), window, stride
        )

    if divisor_override is None:
        return means(padded) / means(torch.ones_like(padded))
    return means(padded) * (math.prod(window) / divisor_override)


def dilated_maximum(
    rank: int,
    tensor: torch.Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    """torch_xla's gradient of max pooling ignores the dilation, and `torch.func` refuses it."""
    if set(dilation) == {1} and not torch._C._are_functorch_transforms_active():
        return NotImplemented
    with_indices = dispatch.find(f"max_pool{rank}d_with_indices")
    return with_indices(tensor, window, stride, padding, dilation, ceil_mode)[0]
