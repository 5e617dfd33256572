"""The gradient of a depthwise convolution's weight, as in ConvNeXt and MobileNet.

For large images cuDNN has only a direct kernel, which takes several times as long as the
convolution. Here each program sums one row of the window over its share of the positions.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch_xla
import triton
import triton.language as tl

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import library
from torch_xla_triton.ops.library import ceil_div
from torch_xla_triton.patching import Function
from torch_xla_triton.runtime import backend
from torch_xla_triton.tensors import storage

# For the height, and the width.
Pair = Sequence[int]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# A program keeps a tile of sums in registers for each column of the window.
_POSITIONS, _CHANNELS, _WIDEST = 64, 32, 7
# For a smaller gradient, compiling a kernel would not repay.
_LEAST_ELEMENTS = 1 << 20


@triton.jit
def depthwise_weight_gradient(
    image: tl.tensor,
    grad: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    share: tl.tensor,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    window_row, part = tl.program_id(0), tl.program_id(2)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    is_channel = channels < DEPTH
    sums = (tl.zeros([POSITIONS, CHANNELS], tl.float32),) * TAPS

    for start in range(part * share, tl.minimum((part + 1) * share, count), POSITIONS):
        positions = start + tl.arange(0, POSITIONS)[:, None]
        row = positions // COLUMNS % ROWS * STRIDE[0] - PADDING[0] + window_row
        left = positions % COLUMNS * STRIDE[1] - PADDING[1]
        is_position = (positions < count) & is_channel[None, :]
        factor = tl.load(grad + positions * DEPTH + channels[None, :], is_position, 0)
        first = (positions // (ROWS * COLUMNS) * HEIGHT + row) * WIDTH + left
        is_row = is_position & (row >= 0) & (row < HEIGHT)
        updated = sums[:0]
        for tap in tl.static_range(TAPS):
            inside = is_row & (left + tap >= 0) & (left + tap < WIDTH)
            pixel = tl.load(image + (first + tap) * DEPTH + channels[None, :], inside, 0)
            updated += (sums[tap] + pixel.to(tl.float32) * factor.to(tl.float32),)
        sums = updated

    parts += (part * tl.num_programs(0) + window_row) * TAPS * DEPTH + channels
    for tap in tl.static_range(TAPS):
        tl.store(parts + tap * DEPTH, tl.sum(sums[tap], 0), is_channel)


@as_node
def weight_gradient(
    grad: torch.Tensor, image: torch.Tensor, window: Pair, stride: Pair, padding: Pair
) -> torch.Tensor:
    grad, image = (each.permute(0, 2, 3, 1).contiguous() for each in (grad, image))
    batch, rows, columns, depth = grad.shape
    count, blocks = batch * rows * columns, ceil_div(depth, _CHANNELS)
    wanted = max(4 * library.multiprocessors() // (window[0] * blocks), 1)
    share = ceil_div(count, wanted * _POSITIONS) * _POSITIONS
    parts = grad.new_empty(ceil_div(count, share), *window, depth, dtype=torch.float32)
    depthwise_weight_gradient[window[0], blocks, len(parts)](
        *(image, grad, parts, count, share, depth, *image.shape[1:3], rows, columns),
        *(window[1], tuple(stride), tuple(padding), _POSITIONS, _CHANNELS),
        num_stages=1,
    )
    return parts.sum(0).to(grad.dtype).permute(2, 0, 1)[:, None].contiguous()


@override("convolution_backward_overrideable", Stage.ACCELERATE)
def _convolution_backward(kernel: Function, *args: Any) -> tuple[torch.Tensor, ...]:
    """XLA drops the gradient of the weight that `kernel` gives, since nothing uses it."""
    grad, image, weight, stride, padding, dilation, is_transposed, _, groups, is_needed = args
    of_image, of_weight, of_bias = kernel(*args)
    if (
        image.dim() == 4
        and groups == image.shape[1] == grad.shape[1] >= _CHANNELS
        and is_needed[1]
        and not is_transposed
        and set(dilation) == {1}
        and len(stride) == len(padding) == 2
        and weight.shape[3] <= _WIDEST
        and grad.dtype in _DTYPES
        and grad.numel() >= _LEAST_ELEMENTS
        # Its offsets have 32 bits, and start in the padding.
        and max(grad.numel(), image.numel()) < 1 << 30
        and _is_worthwhile()
    ):
        of_weight = storage.unwrap(
            weight_gradient(grad, image, [*weight.shape[2:]], stride, padding)
        )
    return of_image, of_weight, of_bias


def _is_worthwhile() -> bool:
    """The host would interpret the kernel, and under SPMD it would gather the batch."""
    return backend.current().on_gpu and not torch_xla.runtime.is_spmd()
