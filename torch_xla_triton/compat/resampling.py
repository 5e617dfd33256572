"""torch_xla 2.9 resizes images wrongly or on the CPU, outside the simplest cases.

Its interpolation ignores a scale that does not give a whole size, and the gradient of every kind
runs on the CPU. So do adaptive pooling to a size that does not divide, and `grid_sample`. The
gradient of `pixel_shuffle` fails. PyTorch's decompositions are right, and autograd can follow them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from torch_xla_triton.tensors import storage
from torch_xla_triton.tracing import dispatch

DECOMPOSED = ("grid_sampler_2d", "pixel_shuffle", "pixel_unshuffle")
_LINEAR = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
RESIZES = (
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *_LINEAR,
    "upsample_bicubic2d",
)


def resize(name: str, image: torch.Tensor, size: Sequence[int], *options: Any) -> torch.Tensor:
    if image.dim() != len(size) + 2 or not all(side > 0 for side in (*image.shape[2:], *size)):
        raise RuntimeError(f"{name} cannot resize a tensor of shape {[*image.shape]} to {size}.")
    # CUDA ignores the scale here, except for `nearest` in one or three dimensions.
    if [*image.shape[2:]] == [*size] and ("nearest" not in name or len(size) == 2):
        return image.clone()
    # A scale that is not positive counts as none.
    options = tuple(None if type(each) is float and each <= 0 else each for each in options)
    if name in _LINEAR and image.is_floating_point():
        return _linear(image, size, *options)
    return dispatch.decomposition(name)(image, size, *options)


def _linear(
    image: torch.Tensor, size: Sequence[int], align_corners: bool, *scales: float | None
) -> torch.Tensor:
    """PyTorch's decomposition subtracts neighbours, which makes NaN of two infinities."""
    values = image.to(torch.promote_types(image.dtype, torch.float32))
    for side, count in reversed([*enumerate(size)]):
        have, scale = image.shape[side + 2], scales[side] if side < len(scales) else None
        points = torch.arange(count, device=image.device).to(values.dtype)
        if align_corners:
            points = points * ((have - 1) / max(count - 1, 1))
        else:
            points = ((points + 0.5) * (1 / scale if scale else have / count) - 0.5).clamp(min=0)
        before = points.long().clamp(max=have - 1)
        after = (before + 1).clamp(max=have - 1)
        share = (points - before).view(-1, *[1] * (len(size) - side - 1))
        near, far = (values.index_select(side + 2, index) for index in (before, after))
        values = near * (1 - share) + far * share
    return values.to(image.dtype)


def also_with_out(function: Callable[..., Any], kernel: Callable[..., Any], *args: Any) -> Any:
    """A call with `out=` skips what is rerouted, and arrives at torch_xla's kernel."""
    result = storage.on_wrappers(function, *args)
    return kernel(*args) if result is NotImplemented else result


def adaptive_average(tensor: torch.Tensor, size: Sequence[int]) -> Any:
    if not all(size) or all(
        have % want == 0 for have, want in zip(tensor.shape[-2:], size, strict=False)
    ):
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
