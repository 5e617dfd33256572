"""Max pooling, whose positions torch_xla 2.9 gets wrong. ops/max_pool.py has a fast path.

A window of minus infinity has position 2**32 - 1, and a NaN loses to what follows it. Positions are
held as 32 unsigned bits, and where windows overlap they are found one at a time.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from torch_xla_triton import dispatch
from torch_xla_triton.dispatch import Stage, declare, override, shape_checks
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops.library import wide
from torch_xla_triton.patching import at_init
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import instructions, xlac

Pair = tuple[torch.Tensor, torch.Tensor]
Sizes = Sequence[int]

_FITS_IN_FLOAT32 = (torch.float16, torch.bfloat16, torch.float32)
_MAX_INT32 = torch.iinfo(torch.int32).max

declare(
    "adaptive_max_pool2d max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices",
    layout="like_input_format",
)
declare(
    """adaptive_max_pool2d_backward max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward""",
    layout="input_format",
)
declare("max_pool2d", autocast="nothing")


def _rank(name: str) -> int:
    return 2 if "2d" in name else 3


def _positions(start: int, end: int, step: int = 1) -> torch.Tensor:
    return torch.arange(start, end, step, device="cpu")


def _flip_negatives(float_bits: torch.Tensor) -> torch.Tensor:
    """Makes integers that are in the order of the floats, or undoes that."""
    return torch.where(float_bits < 0, float_bits ^ _MAX_INT32, float_bits)


def _sliding_maxima(
    image: torch.Tensor, counts: Sizes, window: Sizes, stride: Sizes, padding: Sizes
) -> Pair:
    """In one pass: each element becomes an int64, with its value above its position."""
    sides = image.shape[-len(counts) :]
    places = xlac.iota(sides, image)
    values = image.float().masked_fill(image == 0, 0)
    ranks = _flip_negatives(instructions.reinterpret(values, torch.int32))
    # The last NaN wins, or else the first of the largest.
    ranks = ranks.masked_fill(image.isnan(), _MAX_INT32)
    keys = ranks.long() << 32 | torch.where(image.isnan(), places, _MAX_INT32 - places)
    borders: list[int] = []
    for size, count, width, step, border in zip(
        sides, counts, window, stride, padding, strict=True
    ):
        borders[:0] = border, max(0, (count - 1) * step + width - size - border)
    keys = pad(keys, borders, value=torch.iinfo(torch.int64).min)
    keys = instructions.window_maxima(keys, tuple(window), tuple(stride))
    ranks, places = (keys >> 32).int(), keys & _MAX_INT32
    values = instructions.reinterpret(_flip_negatives(ranks), torch.float32)
    return values.to(image.dtype), torch.where(values.isnan(), places, _MAX_INT32 - places)


def _winner(values: torch.Tensor, places: torch.Tensor, dim: int, end: int) -> torch.Tensor:
    """The place of the last NaN, or else of the first of the largest. All are below `end`."""
    is_largest = values == values.amax(dim, keepdim=True)
    rank = torch.where(values.isnan(), ~places, places.where(is_largest, end)).amin(dim)
    return torch.where(rank < 0, ~rank, rank)


def _listed_maxima(image: torch.Tensor, tables: Sequence[torch.Tensor]) -> Pair:
    """Pools windows of any shape, along one side of the image after the other.

    Each side has a table on the CPU, whose rows are the positions that one window covers.
    """
    sides = image.shape[-len(tables) :]
    values, places, stride = image, image.new_zeros(image.shape, dtype=torch.int32), 1
    for dim in range(-1, -len(tables) - 1, -1):
        table = tables[dim]
        covered = table.flatten().int().to(image.device)
        if not torch.equal(table.flatten(), _positions(0, sides[dim])):
            values, places = values.index_select(dim, covered), places.index_select(dim, covered)
        places = places + covered.view(-1, *[1] * (-dim - 1)) * stride
        values, places = (each.unflatten(dim, table.shape) for each in (values, places))
        values, places = values.amax(dim), _winner(values, places, dim, math.prod(sides))
        stride *= sides[dim]
    return values, places.long()


def _for_each_side(rank: int, *settings: Sizes) -> list[list[int]]:
    return [[*sizes] * (rank // len(sizes)) for sizes in settings]


@override(
    "max_pool2d_with_indices max_pool3d_with_indices", Stage.IMPLEMENT, with_name=True, check=True
)
@as_node
def _pool(
    name: str,
    image: torch.Tensor,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Pair:
    """torch_xla gives wrong positions, and so sends gradients to the wrong inputs."""
    rank = _rank(name)
    settings = _for_each_side(rank, window, stride or window, padding, dilation)
    pooled = shape_checks.on_meta(name, image, *settings, ceil_mode)[0]
    if set(dilation) == {1} and image.dtype in _FITS_IN_FLOAT32:
        return _sliding_maxima(image, pooled.shape[-rank:], *settings[:3])
    tables = []
    # For each window: the position of its first element, and whether it covers only padding.
    corners, is_outside = torch.tensor(0, device="cpu"), torch.tensor(False, device="cpu")
    sides = zip(image.shape[-rank:], pooled.shape[-rank:], *settings, strict=True)
    for size, count, width, step, border, gap in sides:
        starts = _positions(0, count)[:, None] * step - border
        table = starts + _positions(0, width) * gap
        # In place of padding, a window takes its first element again.
        first = torch.where(starts < 0, starts % gap, starts)
        is_padding = (table < 0) | (table >= size)
        tables.append(torch.where(is_padding, first.clamp(max=size - 1), table))
        corners = corners[..., None] * size + first[:, 0]
        is_outside = is_outside[..., None] | is_padding.all(1)
    values, places = _listed_maxima(image, tables)
    if not is_outside.any():
        return values, places
    # A dilated window can step over the whole image.
    lowest = -math.inf if image.is_floating_point() else torch.iinfo(image.dtype).min
    is_outside, corners = is_outside.to(image.device), corners.to(image.device)
    return values.masked_fill(is_outside, lowest), torch.where(is_outside, corners, places)


@override("adaptive_max_pool2d adaptive_max_pool3d", Stage.IMPLEMENT, check=True)
@as_node
def _adaptive_pool(image: torch.Tensor, counts: Sizes) -> Pair:
    """torch_xla gives wrong positions, and turns to the CPU for a size that does not divide."""
    tables = []
    for size, count in zip(image.shape[-len(counts) :], counts, strict=True):
        numbers = _positions(0, count)[:, None]
        starts, lasts = numbers * size // count, ((numbers + 1) * size - 1) // count
        tables.append(lasts.minimum(starts + _positions(0, int((lasts - starts).max()) + 1)))
    return _listed_maxima(image, tables)


@override(
    """max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward""",
    Stage.IMPLEMENT,
    with_name=True,
    check=True,
)
@override(
    "fractional_max_pool2d_backward fractional_max_pool3d_backward", Stage.IMPLEMENT, with_name=True
)
@as_node
def _pool_backward(name: str, grad: torch.Tensor, image: torch.Tensor, *rest: Any) -> torch.Tensor:
    """torch_xla ignores the dilation and the positions, which are the last argument."""
    rank = _rank(name)
    zeros = grad.new_zeros(image.shape).flatten(-rank)
    return zeros.scatter_add(-1, rest[-1].flatten(-rank), grad.flatten(-rank)).view(image.shape)


@override("max_unpool2d max_unpool3d", Stage.IMPLEMENT, check=True)
def _unpool(values: torch.Tensor, places: torch.Tensor, size: Sizes, *_: Sizes) -> torch.Tensor:
    """torch_xla turns minus infinity into zero."""
    rank = len(size)
    zeros = values.new_zeros(*values.shape[:-rank], math.prod(size))
    return zeros.scatter(-1, places.flatten(-rank), values.flatten(-rank)).unflatten(-1, size)


@override("max_pool2d max_pool3d", Stage.REWRITE, with_name=True, gradient_in_format=True)
def _without_positions(
    name: str,
    image: torch.Tensor,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    """torch_xla's gradient is wrong, and `torch.func` refuses it. Its plain values are right."""
    name, settings = f"{name}_with_indices", (window, stride, padding, dilation, ceil_mode)
    has_gradient = image.requires_grad and torch.is_grad_enabled()
    is_plain = set(dilation) == {1} and not ceil_mode and image.numel()
    # torch_xla's kernel for three dimensions takes no fake tensors.
    is_plain = is_plain and not (_rank(name) == 3 and storage.is_traced(image))
    if has_gradient or not is_plain or torch._C._are_functorch_transforms_active():
        return dispatch.find(name)(image, *settings)[0]
    shape_checks.on_meta(name, image, *settings)
    return NotImplemented


@at_init()
def describe_plain_pooling() -> None:
    """torch_xla's operator has no kernel for fake tensors, so sizes that change break the graph."""
    with_positions = torch.ops.aten.max_pool2d_with_indices
    torch.library.register_fake("xla::max_pool2d_forward", lambda *args: with_positions(*args)[0])


@override(
    "fractional_max_pool2d fractional_max_pool3d", Stage.IMPLEMENT, with_name=True, check=True
)
@as_node
def _fractional_pool(
    name: str, image: torch.Tensor, window: Sizes, counts: Sizes, samples: torch.Tensor
) -> Pair:
    """torch_xla would run it on the CPU."""
    rank = _rank(name)
    planes = image.reshape(-1, *image.shape[-rank - 1 : -rank], math.prod(image.shape[-rank:]))
    samples = wide(samples[: len(planes)]).to(image.device)
    # By image, channel, window and element of the window.
    places = image.new_zeros(*planes.shape[:2], 1, 1, dtype=torch.int64)
    sides = zip(image.shape[-rank:], window, counts, strict=True)
    for side, (size, width, count) in enumerate(sides):
        # In two dimensions, the first sample is for the width.
        sample = samples[..., 1 - side if rank == 2 else side, None]
        numbers, step = xlac.iota([count], image), (size - width) / max(count - 1, 1)
        starts = ((numbers + sample) * step).long() - (sample * step).long()
        covered = starts.masked_fill(numbers == count - 1, size - width)[..., None]
        covered = covered + xlac.iota([width], image)
        places = places[:, :, :, None, :, None] * size + covered[:, :, None, :, None, :]
        places = places.flatten(4).flatten(2, 3)
    values = planes.gather(2, places.flatten(2)).view(places.shape)
    shape = *image.shape[:-rank], *counts
    return values.amax(3).view(shape), _winner(values, places, 3, planes.shape[2]).view(shape)
