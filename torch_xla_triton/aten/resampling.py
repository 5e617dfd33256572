"""torch_xla 2.9 resizes images wrongly or on the CPU, outside the simplest cases.

Its interpolation ignores a scale that does not give a whole size, and the gradient of every kind
runs on the CPU. So do adaptive pooling to a size that does not divide, and `grid_sample`. The
gradient of `pixel_shuffle` fails. Here they are other operators, which autograd follows.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from torch_xla_triton import dispatch
from torch_xla_triton.tensors import storage

DECOMPOSED = ("pixel_shuffle", "pixel_unshuffle")
_ZEROS = 0  # Of the kinds of padding that `grid_sample` has.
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
    if "nearest" in name:
        return _nearest(image, size, 0.5 if "exact" in name else 0, options)
    if name in _LINEAR and image.is_floating_point():
        return _linear(image, size, options[0], options[1:])
    return dispatch.decomposition(name)(image, size, *options)


def _sides(
    image: torch.Tensor, size: Sequence[int], scales: Sequence[float | None], dtype: torch.dtype
) -> Iterator[tuple[int, torch.Tensor, float]]:
    """For each side, its length, the positions in the result, and the step from one to the next."""
    for side, (have, count) in enumerate(zip(image.shape[2:], size, strict=True)):
        scale = (scales[side] if side < len(scales) else None) or 0
        points = torch.arange(count, device=image.device).to(dtype)
        step = 1 / scale if scale > 0 else have / count
        yield have, points.view(-1, *[1] * (len(size) - side - 1)), step


def _nearest(
    image: torch.Tensor, size: Sequence[int], offset: float, scales: Sequence[float | None]
) -> torch.Tensor:
    """PyTorch's decomposition can read past the end."""
    indices = [
        ((points + offset) * step).long().clamp(max=have - 1)
        for have, points, step in _sides(image, size, scales, torch.float32)
    ]
    return torch.ops.aten._unsafe_index(image, [None, None, *indices])


def _linear(
    image: torch.Tensor, size: Sequence[int], align_corners: bool, scales: Sequence[float | None]
) -> torch.Tensor:
    """PyTorch's decomposition subtracts neighbours, which makes NaN of two infinities."""
    wide = image.to(torch.promote_types(image.dtype, torch.float32))
    neighbours, shares = [], []
    for have, points, step in _sides(image, size, scales, wide.dtype):
        if align_corners:
            points = points * ((have - 1) / max(points.shape[0] - 1, 1))
        else:
            points = ((points + 0.5) * step - 0.5).clamp(min=0)
        before = points.long().clamp(max=have - 1)
        neighbours.append((before, (before + 1).clamp(max=have - 1)))
        shares.append((points - before).clamp(max=1))
    values = [
        torch.ops.aten._unsafe_index(wide, [None, None, *corner])
        for corner in itertools.product(*neighbours)
    ]
    for share in reversed(shares):
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [near * (1 - share) + far * share for near, far in pairs]
    return values[0].to(image.dtype)


def sample(
    image: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, align_corners: bool
) -> torch.Tensor:
    """For a point outside, PyTorch's decomposition takes 0 times the first pixel. If that is a NaN
    or an infinity, it is sampled by itself here.
    """

    def decomposed(values: torch.Tensor) -> torch.Tensor:
        return dispatch.decomposition("grid_sampler_2d")(values, grid, mode, padding, align_corners)

    if padding != _ZEROS or image.dim() != 4 or not image.numel():
        return decomposed(image)
    rows, columns = (torch.arange(side, device=image.device) for side in image.shape[2:])
    is_first, first = rows[:, None] + columns == 0, image[:, :, :1, :1].detach()
    finite = decomposed(image.masked_fill(is_first & ~first.isfinite(), 0))
    weights = decomposed(is_first.to(image.dtype).expand(image.shape[0], 1, -1, -1)).detach()
    return finite + torch.where((weights == 0) | first.isfinite(), 0, weights * first)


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
