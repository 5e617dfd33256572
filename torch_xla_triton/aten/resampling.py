"""Resizing and sampling images, as other operators that autograd follows.

In torch_xla 2.9, the gradient of every kind runs on the CPU.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.dispatch import Stage, declare, decompose, override
from torch_xla_triton.ops.library import wide

# The modes and the kinds of padding that `grid_sample` has.
_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2
_LINEAR = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")

declare(
    """grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
    upsample_linear1d upsample_nearest1d _upsample_nearest_exact1d""",
    layout="row_major",
)
declare(
    """upsample_bicubic2d upsample_bilinear2d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_trilinear3d""",
    layout="input_format",
)
declare("grid_sampler", autocast="widest")
decompose(
    "pixel_shuffle pixel_unshuffle",
    Stage.REWRITE,
    cause="torch_xla's gradient fails.",
    layout="row_major",
)
decompose("pixel_shuffle pixel_unshuffle", cause="A call with `out=` skips the rewrite.")


@override(
    """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d""",
    Stage.REWRITE,
    with_name=True,
    autocast="float32",
)
# A call with `out=` skips the rewrite, and would reach torch_xla's kernel.
@override(
    "upsample_nearest2d upsample_bilinear2d upsample_trilinear3d", Stage.IMPLEMENT, with_name=True
)
def _resize(name: str, image: torch.Tensor, size: Sequence[int], *options: Any) -> torch.Tensor:
    """torch_xla ignores a scale that does not give a whole size."""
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


@override("grid_sampler_2d", Stage.REWRITE)
def _sample(
    image: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, align_corners: bool
) -> torch.Tensor:
    """torch_xla would run it on the CPU.

    For a point outside the image, PyTorch's decomposition takes 0 times the first pixel. So if that
    pixel is a NaN or an infinity, it is sampled by itself.
    """

    def decomposed(values: torch.Tensor) -> torch.Tensor:
        return dispatch.decomposition("grid_sampler_2d")(values, grid, mode, padding, align_corners)

    if image.dim() != 4 or not image.numel():
        return decomposed(image)
    if padding != _ZEROS:
        if mode == _BILINEAR and grid.requires_grad:
            grid = _without_slope_on_border(grid, image.shape[2:], padding, align_corners)
        return decomposed(image)
    rows, columns = (torch.arange(side, device=image.device) for side in image.shape[2:])
    is_first, first = rows[:, None] + columns == 0, image[:, :, :1, :1].detach()
    finite = decomposed(image.masked_fill(is_first & ~first.isfinite(), 0))
    weights = decomposed(is_first.to(image.dtype).expand(image.shape[0], 1, -1, -1)).detach()
    return finite + torch.where((weights == 0) | first.isfinite(), 0, weights * first)


def _without_slope_on_border(
    grid: torch.Tensor, sides: Sequence[int], padding: int, align_corners: bool
) -> torch.Tensor:
    """The decomposition clamps, which passes a gradient on the border itself. CUDA's does not."""
    are_inside = []
    for points, side in zip(wide(grid.detach()).unbind(-1), reversed(sides), strict=True):
        pixels = _pixel_coordinates(points, side, padding, align_corners)
        are_inside.append((pixels > 0) & (pixels < side - 1))
    return torch.where(torch.stack(are_inside, -1), grid, grid.detach())


def _pixel_coordinates(
    points: torch.Tensor, size: int, padding: int, align_corners: bool
) -> torch.Tensor:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    points = (points + 1) / 2 * span if align_corners else ((points + 1) * size - 1) / 2
    if padding == _REFLECTION and span:
        distance = (points - low).abs()
        is_mirrored, rest = (distance / span).floor() % 2 == 1, distance.fmod(span)
        points = torch.where(is_mirrored, span - rest, rest) + low
    if padding == _ZEROS:
        return points
    # Unlike `clamp`, this has no gradient on the border.
    return torch.where(points > 0, torch.where(points < size - 1, points, size - 1), 0)


@override("grid_sampler_3d", Stage.REWRITE)
def _sample_volume(
    volume: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, align_corners: bool
) -> Any:
    """torch_xla would run it on the CPU."""
    fits = volume.dim() == grid.dim() == 5 and (grid.shape[0], grid.shape[4]) == (
        volume.shape[0],
        3,
    )
    is_known = mode in (_BILINEAR, _NEAREST) and _ZEROS <= padding <= _REFLECTION
    is_plain = is_known and volume.dtype == grid.dtype and not grid.is_cpu
    if not (fits and is_plain and volume.is_floating_point() and all(volume.shape[2:])):
        return NotImplemented  # The CPU has the errors.
    indices: list[torch.Tensor] = []
    weights: Any = 1
    is_inside: Any = True
    for side, size in enumerate(volume.shape[2:]):
        points = _pixel_coordinates(wide(grid[..., 2 - side]), size, padding, align_corners)
        if mode == _NEAREST:
            corners = points.round()[..., None]
            shares = corners.clamp(1, 1)  # So that the grid has a gradient, of zeros.
        else:
            before = points.detach().floor()
            corners = torch.stack([before, before + 1], -1)
            shares = torch.stack([before + 1 - points, points - before], -1)
        # Each side's corners get a dimension of their own.
        own = (..., *[None] * side, slice(None), *[None] * (2 - side))
        is_within = ((corners >= 0) & (corners < size))[own]
        indices.append(torch.where(is_within, corners.detach()[own], 0).long())
        weights, is_inside = weights * torch.where(is_within, shares[own], 0), is_within & is_inside
    batch = torch.arange(volume.shape[0], device=volume.device)[(..., *[None] * 6)]
    values = torch.ops.aten._unsafe_index(wide(volume).movedim(1, -1), [batch, *indices])
    values = torch.where(is_inside[..., None], values, 0) * weights[..., None]
    return values.sum((4, 5, 6)).movedim(-1, 1).contiguous().to(volume.dtype)
