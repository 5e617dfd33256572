"""torch_xla 2.9's max pooling gives wrong positions, and so sends gradients to the wrong inputs.

A window of minus infinity has position 2**32 - 1, and a NaN loses to what follows it. Positions are
held as 32 unsigned bits, and where windows overlap they are found one at a time. The gradient
ignores the dilation, and `torch.func` refuses it. `max_unpool` turns minus infinity into zero.

Here the maximum is taken along one side after the other, and carries its position with it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torch_xla_triton.compat import shape_checks
from torch_xla_triton.tracing import dispatch
from torch_xla_triton.tracing.nodes import as_node

Pair = tuple[torch.Tensor, torch.Tensor]
Sizes = Sequence[int]


def _positions(start: int, end: int, step: int = 1) -> torch.Tensor:
    return torch.arange(start, end, step, device="cpu")


def _maxima(image: torch.Tensor, tables: Sequence[torch.Tensor]) -> Pair:
    """Each side has a table on the CPU, whose rows are the positions that one window covers."""
    sides = image.shape[-len(tables) :]
    values, places, stride = image, image.new_zeros(image.shape, dtype=torch.int32), 1
    for dim in range(-1, -len(tables) - 1, -1):
        table = tables[dim]
        covered = table.flatten().int().to(image.device)
        if not torch.equal(table.flatten(), _positions(0, sides[dim])):
            values, places = values.index_select(dim, covered), places.index_select(dim, covered)
        places = places + covered.view(-1, *[1] * (-dim - 1)) * stride
        values, places = (each.unflatten(dim, table.shape) for each in (values, places))
        # The last NaN wins, or else the first of the largest.
        is_largest = values == values.amax(dim, keepdim=True)
        ranks = torch.where(values.isnan(), ~places, places.where(is_largest, math.prod(sides)))
        values, winner = values.amax(dim), ranks.amin(dim)
        places, stride = torch.where(winner < 0, ~winner, winner), stride * sides[dim]
    return values, places.long()


def _for_each_side(rank: int, *settings: Sizes) -> list[list[int]]:
    return [[*sizes] * (rank // len(sizes)) for sizes in settings]


def _pool(
    rank: int,
    image: torch.Tensor,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Pair:
    settings = _for_each_side(rank, window, stride or window, padding, dilation)
    pooled = shape_checks.on_meta(f"max_pool{rank}d_with_indices", image, *settings, ceil_mode)[0]
    tables = []
    sides = zip(image.shape[-rank:], pooled.shape[-rank:], *settings, strict=True)
    for size, count, width, step, border, gap in sides:
        starts = _positions(0, count)[:, None] * step - border
        table = starts + _positions(0, width) * gap
        # In place of padding, a window takes its first element again.
        first = torch.where(starts < 0, starts % gap, starts).clamp(max=size - 1)
        tables.append(torch.where((table < 0) | (table >= size), first, table))
    return _maxima(image, tables)


def _adaptive_pool(image: torch.Tensor, counts: Sizes) -> Pair:
    tables = []
    for size, count in zip(image.shape[-len(counts) :], counts, strict=True):
        numbers = _positions(0, count)[:, None]
        starts, lasts = numbers * size // count, ((numbers + 1) * size - 1) // count
        tables.append(lasts.minimum(starts + _positions(0, int((lasts - starts).max()) + 1)))
    return _maxima(image, tables)


def _pool_backward(rank: int, grad: torch.Tensor, image: torch.Tensor, *rest: Any) -> torch.Tensor:
    """The last argument has the positions."""
    zeros = grad.new_zeros(image.shape).flatten(-rank)
    return zeros.scatter_add(-1, rest[-1].flatten(-rank), grad.flatten(-rank)).view(image.shape)


def _unpool(values: torch.Tensor, places: torch.Tensor, size: Sizes, *_: Sizes) -> torch.Tensor:
    rank = len(size)
    zeros = values.new_zeros(*values.shape[:-rank], math.prod(size))
    return zeros.scatter(-1, places.flatten(-rank), values.flatten(-rank)).unflatten(-1, size)


def without_positions(
    rank: int,
    image: torch.Tensor,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    """torch_xla's kernel is right for the values of a plain pooling."""
    name, settings = f"max_pool{rank}d_with_indices", (window, stride, padding, dilation, ceil_mode)
    has_gradient = image.requires_grad and torch.is_grad_enabled()
    is_plain = set(dilation) == {1} and not ceil_mode and image.numel()
    if has_gradient or not is_plain or torch._C._are_functorch_transforms_active():
        return dispatch.find(name)(image, *settings)[0]
    shape_checks.on_meta(name, image, *settings)
    return NotImplemented


def kernels() -> dict[str, Callable[..., Any]]:
    """By the operator's name."""
    pool, adaptive_pool, backward = map(as_node, (_pool, _adaptive_pool, _pool_backward))
    found: dict[str, Callable[..., Any]] = {}
    for rank in (2, 3):
        found |= {
            f"max_pool{rank}d_with_indices": partial(pool, rank),
            f"max_pool{rank}d_with_indices_backward": partial(backward, rank),
            f"adaptive_max_pool{rank}d": adaptive_pool,
            f"adaptive_max_pool{rank}d_backward": partial(backward, rank),
            f"max_unpool{rank}d": _unpool,
        }
    return found
