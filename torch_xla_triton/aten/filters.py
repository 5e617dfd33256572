"""Antialiased resizing and uneven average pooling, which torch_xla would run on the CPU.

Both are a weighted sum of neighbours, along one side of the image after the other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_xla_triton.dispatch import Stage, cpu_trips, declare, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops.library import wide

Tensor = torch.Tensor
Sizes = Sequence[int]

declare("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", layout="input_format", autocast="float32")


class _Taps(NamedTuple):
    """On the CPU, with a row for each result. Rows that cover fewer inputs are padded."""

    places: Tensor
    is_real: Tensor
    weights: Tensor


def _between(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    places = starts + torch.arange(int((ends - starts).max().clamp(min=1)), device="cpu")
    return places.minimum(ends - 1).clamp(min=0), places < ends


def _average(size: int, count: int, dtype: torch.dtype) -> _Taps:
    numbers = torch.arange(count, device="cpu")[:, None]
    places, is_real = _between(numbers * size // count, ((numbers + 1) * size - 1) // count + 1)
    return _Taps(places, is_real, is_real.to(dtype) / is_real.sum(1, keepdim=True))


def _antialias(size: int, count: int, dtype: torch.dtype, is_cubic: bool, step: float) -> _Taps:
    width = max(step, 1)
    reach = torch.tensor(width * (1 + is_cubic), dtype=dtype, device="cpu")
    centers = (torch.arange(count, dtype=dtype, device="cpu")[:, None] + 0.5) * step
    starts, ends = ((centers + way * reach + 0.5).long().clamp(0, size) for way in (-1, 1))
    places, is_real = _between(starts, ends)
    x = ((places - centers + 0.5) / width).abs()
    if is_cubic:  # Keys' kernel, with a = -0.5.
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (2.5 - x / 2) * x * x - 4 * x + 2)
    else:
        weights = 1 - x
    weights = weights * (is_real & (x < 1 + is_cubic))
    total = weights.sum(1, keepdim=True)
    return _Taps(places, is_real, weights / total.masked_fill(total == 0, 1))


def _filtered(x: Tensor, dim: int, taps: _Taps, backward_to: int | None) -> Tensor:
    """`dim` counts from the end. With `backward_to`, the gradient for an input of that length."""
    places = taps.places.flatten().to(x.device)
    is_real, weights = (each.view(*each.shape, *[1] * (-dim - 1)).to(x.device) for each in taps[1:])
    if backward_to is None:
        terms = x.index_select(dim, places).unflatten(dim, taps.places.shape) * weights
        return torch.where(is_real, terms, 0).sum(dim)
    terms, shape = torch.where(is_real, x.unsqueeze(dim) * weights, 0), list(x.shape)
    shape[dim] = backward_to
    return x.new_zeros(shape).index_add(dim, places, terms.flatten(dim - 1, dim))


@as_node
def resampled(
    x: Tensor, sides: Sizes, is_backward: bool, is_cubic: bool = False, steps: Any = None
) -> Tensor:
    """To the given last dimensions. With no `steps`, it averages."""
    result = wide(x)
    for dim in range(-1, -len(sides) - 1, -1):
        size, count = (sides[dim], x.shape[dim]) if is_backward else (x.shape[dim], sides[dim])
        if size != count:
            given = size, count, result.dtype
            taps = _average(*given) if steps is None else _antialias(*given, is_cubic, steps[dim])
            result = _filtered(result, dim, taps, size if is_backward else None)
    return result.to(x.dtype, copy=True)


def _steps(sides: Sizes, counts: Sizes, align_corners: bool, *scales: float | None) -> list[float]:
    if align_corners:
        pairs = zip(sides, counts, strict=True)
        return [(size - 1) / (count - 1) if count > 1 else 0 for size, count in pairs]
    each = zip(sides, counts, [*scales, None, None], strict=False)
    return [1 / scale if scale and scale > 0 else size / count for size, count, scale in each]


@override(
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa", Stage.IMPLEMENT, cause=__doc__, with_name=True
)
def _resize(name: str, image: Tensor, counts: Sizes, *options: Any) -> Tensor:
    is_valid = image.dim() == 4 and len(counts) == 2 and min(*image.shape[1:], *counts) > 0
    if not (is_valid and image.is_floating_point()):
        # The CPU has the errors, and a kernel for uint8, which CUDA lacks.
        return cpu_trips.run(name, image, counts, *options)
    steps = _steps(image.shape[2:], counts, *options)
    return resampled(image, counts, False, "cubic" in name, steps)


@override(
    "_upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward",
    Stage.IMPLEMENT,
    cause=__doc__,
    with_name=True,
)
def _resize_backward(name: str, grad: Tensor, counts: Sizes, shape: Sizes, *options: Any) -> Tensor:
    return resampled(grad, shape[2:], True, "cubic" in name, _steps(shape[2:], counts, *options))
