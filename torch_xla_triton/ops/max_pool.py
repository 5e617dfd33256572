"""Max pooling over small windows, whose gradient is one pass with no atomics.

XLA's own gradient searches each window again, and then scatters. Here the forward pass notes where
in its window each maximum was, and each input asks the few windows that cover it.
"""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import library
from torch_xla_triton.xla import xlac

# For the height, and the width.
Pair = Sequence[int]

# The graph grows with the window's area.
_WIDEST = 3


def _pooled_size(image: torch.Tensor, window: Pair, stride: Pair, padding: Pair) -> list[int]:
    sides = zip(image.shape[-2:], window, stride, padding, strict=True)
    return [(size + 2 * border - width) // step + 1 for size, width, step, border in sides]


@as_node
def _maxima(
    image: torch.Tensor, window: Pair, stride: Pair, padding: Pair
) -> tuple[torch.Tensor, ...]:
    rows, columns = _pooled_size(image, window, stride, padding)
    padded = pad(image, (padding[1], padding[1], padding[0], padding[0]), value=-torch.inf)
    best = image.new_full((*image.shape[:-2], rows, columns), -torch.inf)
    # If all are minus infinity, the first that is not padding wins.
    top, left = (
        (border - step * torch.arange(count, device=image.device)).clamp(min=0)
        for border, step, count in zip(padding, stride, (rows, columns), strict=True)
    )
    places = (top[:, None] * window[1] + left).to(torch.int8)
    for place, (row, column) in enumerate(itertools.product(*map(range, window))):
        values = padded[..., row :: stride[0], column :: stride[1]][..., :rows, :columns]
        wins = (values > best) | values.isnan()
        best = torch.where(wins, values, best)
        places = torch.where(wins, places.new_full((), place), places)
    return tuple(xlac.behind_barrier([best, places]))


@as_node
def _image_gradient(
    grad: torch.Tensor, places: torch.Tensor, size: Pair, window: Pair, stride: Pair, padding: Pair
) -> torch.Tensor:
    """The padded image is cut into cells of one stride, so that each window starts at a cell."""
    cells = [library.ceil_div(size[i] + padding[i], stride[i]) for i in range(2)]
    reach = [library.ceil_div(window[i], stride[i]) for i in range(2)]

    def by_cell(values: torch.Tensor, up: int, back: int) -> torch.Tensor:
        """Gives each cell the value of the window that starts that many cells before it."""
        below, right = cells[0] - values.shape[-2] - up, cells[1] - values.shape[-1] - back
        return pad(values, (back, right, up, below))[..., None, :, None]

    total: Any = 0
    for up, back in itertools.product(*map(range, reach)):
        row = torch.arange(stride[0], device=grad.device)[:, None, None] + up * stride[0]
        column = torch.arange(stride[1], device=grad.device) + back * stride[1]
        is_inside = (row < window[0]) & (column < window[1])
        place = torch.where(is_inside, row * window[1] + column, -1).to(torch.int8)
        share = by_cell(grad, up, back).float()
        total = total + torch.where(by_cell(places, up, back) == place, share, 0)
    whole = total.to(grad.dtype).flatten(-4, -3).flatten(-2)
    return whole[..., padding[0] : padding[0] + size[0], padding[1] : padding[1] + size[1]]


def _empty_maxima(image: torch.Tensor, *settings: Pair) -> tuple[torch.Tensor, ...]:
    shape = *image.shape[:-2], *_pooled_size(image, *settings)
    return image.new_empty(shape), image.new_empty(shape, dtype=torch.int8)


_SETTINGS = "int[] window, int[] stride, int[] padding"
# The maxima, and the place of each in its window.
maxima = library.define(
    f"max_pool(Tensor image, {_SETTINGS}) -> (Tensor, Tensor)", _maxima, _empty_maxima
)
_gradient = library.define(
    f"max_pool_backward(Tensor grad, Tensor places, SymInt[] size, {_SETTINGS}) -> Tensor",
    _image_gradient,
    lambda grad, places, size, *_: grad.new_empty(*grad.shape[:-2], *size),
)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    image, *ctx.settings = inputs
    ctx.size = image.shape[-2:]
    ctx.save_for_backward(output[1])


def _differentiate(ctx: Any, grad: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
    # For a second derivative, autograd has to see every step.
    function = inspect.unwrap(_image_gradient) if torch.is_grad_enabled() else _gradient
    return function(grad, *ctx.saved_tensors, ctx.size, *ctx.settings), None, None, None


library.set_gradient(maxima, _save, _differentiate)


@override("max_pool2d", Stage.ROUTE, gradient_in_format=True)
def _max_pool2d(
    image: torch.Tensor,
    window: Pair,
    stride: Pair = (),
    padding: Pair = (0,),
    dilation: Pair = (1,),
    ceil_mode: bool = False,
) -> Any:
    """For small windows, as in the first layers of image models, our gradient is faster."""
    settings = [
        [*sizes] * (2 if len(sizes) == 1 else 1) for sizes in (window, stride or window, padding)
    ]
    if not (
        image.requires_grad
        and torch.is_grad_enabled()
        and image.dim() in (3, 4)
        and image.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and image.numel()
        and set(dilation) == {1}
        and not ceil_mode
        and not library.is_under_torch_func()
        and all(len(pair) == 2 for pair in settings)
        and all(
            0 <= 2 * border <= width and 0 < width <= min(_WIDEST, size + 2 * border) and step > 0
            for size, width, step, border in zip(image.shape[-2:], *settings, strict=True)
        )
    ):
        return NotImplemented
    return maxima(image, *settings)[0]
