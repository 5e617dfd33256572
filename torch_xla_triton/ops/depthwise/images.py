"""A depthwise convolution, and the gradient of its image.

cuDNN compiles its kernel for this at run time, and XLA has it do so for every layer in every
process, at about a second each. Ours is compiled once for each shape, and stays in the cache.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops.library import ceil_div

# For the height, and the width.
Pair = Sequence[int]

# A run is a part of a row of results. Each pixel under it is loaded once, for all of them.
# A narrow window is bound by memory, and gains more from many short runs.
_LONG_RUN, _SHORT_RUN, _WIDEST_NARROW = 14, 7, 4
# A program has some runs, for some channels.
_RUNS, _CHANNELS = 8, 32


@triton.jit
def depthwise_convolution(
    image: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    DEPTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    RUNS: tl.constexpr = TILE[0]
    CHANNELS: tl.constexpr = TILE[1]
    BLOCKS: tl.constexpr = (DEPTH + CHANNELS - 1) // CHANNELS
    RUNS_IN_ROW: tl.constexpr = (COLUMNS + RUN - 1) // RUN
    channels = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    # Runs that lie above each other read nearly the same pixels, so they share a program.
    runs = tl.program_id(0) // BLOCKS * RUNS + tl.arange(0, RUNS)[:, None]
    example, own_row = runs // (ROWS * RUNS_IN_ROW), runs % ROWS
    column, is_own = runs // ROWS % RUNS_IN_ROW * RUN, (runs < count) & (channels < DEPTH)
    top, left = own_row * STRIDE[0] - PADDING[0], column * STRIDE[1] - PADDING[1]
    first_pixel = image + ((example * HEIGHT + top) * WIDTH + left) * DEPTH + channels
    # With a tile of their own shape, the factors would pass through shared memory.
    first_factor = weight + tl.broadcast_to(channels, RUNS, CHANNELS)
    sums = (tl.zeros([RUNS, CHANNELS], tl.float32),) * RUN

    for row in range(WINDOW_ROWS):
        is_row = is_own & (top + row >= 0) & (top + row < HEIGHT)
        pixels = sums[:0]
        for x in tl.static_range((RUN - 1) * STRIDE[1] + TAPS):
            inside = is_row & (left + x >= 0) & (left + x < WIDTH)
            pixels += (tl.load(first_pixel + x * DEPTH, inside, 0).to(tl.float32),)
        for tap in tl.static_range(TAPS):
            factor = tl.load(first_factor + tap * DEPTH, channels < DEPTH, 0).to(tl.float32)
            updated = sums[:0]
            for x in tl.static_range(RUN):
                updated += (sums[x] + pixels[x * STRIDE[1] + tap] * factor,)
            sums = updated
        first_pixel += WIDTH * DEPTH
        first_factor += TAPS * DEPTH

    result += ((example * ROWS + own_row) * COLUMNS + column) * DEPTH + channels
    for x in tl.static_range(RUN):
        tl.store(result + x * DEPTH, sums[x], is_own & (column + x < COLUMNS))


def result_sides(image: torch.Tensor, weight: torch.Tensor, stride: Pair, padding: Pair) -> Pair:
    geometry = zip(image.shape[2:], weight.shape[2:], stride, padding, strict=True)
    return [(side + 2 * margin - window) // step + 1 for side, window, step, margin in geometry]


def _convolve(
    image: torch.Tensor, weight: torch.Tensor, stride: Pair, padding: Pair
) -> torch.Tensor:
    batch, depth, *sides = image.shape
    rows, columns = result_sides(image, weight, stride, padding)
    longest = _LONG_RUN if weight.shape[3] > _WIDEST_NARROW else _SHORT_RUN
    runs_in_row = ceil_div(columns, max(1, longest // stride[1]))
    count, result = batch * rows * runs_in_row, image.new_empty(batch, rows, columns, depth)
    depthwise_convolution[(ceil_div(count, _RUNS) * ceil_div(depth, _CHANNELS),)](
        *(each.permute(0, 2, 3, 1).contiguous() for each in (image, weight.transpose(0, 1))),
        *(result, count, depth, *sides, rows, columns, *weight.shape[2:]),
        *(tuple(stride), tuple(padding), ceil_div(columns, runs_in_row), (_RUNS, _CHANNELS)),
        num_stages=1,
    )
    return result.permute(0, 3, 1, 2).contiguous()


@as_node
def convolution(
    image: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Pair,
    padding: Pair,
) -> torch.Tensor:
    result = _convolve(image, weight, stride, padding)
    return result if bias is None else result + bias[:, None, None]


@as_node
def image_gradient(grad: torch.Tensor, weight: torch.Tensor, padding: Pair) -> torch.Tensor:
    """For a stride of one, it is a convolution with the window turned around."""
    rest = [window - 1 - margin for window, margin in zip(weight.shape[2:], padding, strict=True)]
    return _convolve(grad, weight.flip(2, 3), (1, 1), rest)
