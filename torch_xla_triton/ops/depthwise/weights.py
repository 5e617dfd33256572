"""The gradient of a depthwise convolution's weight.

For large images cuDNN has only a direct kernel, which takes several times as long as the
convolution. Here each program sums the window over its share of the positions, for some channels.
"""

import torch
import triton
import triton.language as tl

from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import library
from torch_xla_triton.ops.depthwise.images import Pair
from torch_xla_triton.ops.library import ceil_div

# A program keeps a tile of sums in registers for each column of the window. The tile's lines are
# some runs, times the rows of the window.
_TILE_LINES, _CHANNELS = 16, 32
# A run is a part of a row of results. Each pixel under it is loaded once, for all of those columns.
_LONGEST_RUN = 14
_PROGRAMS_A_MULTIPROCESSOR = 4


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
    WINDOW_ROWS: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    RUNS: tl.constexpr = TILE[0]
    TILE_ROWS: tl.constexpr = TILE[1]
    CHANNELS: tl.constexpr = TILE[2]
    RUNS_IN_ROW: tl.constexpr = (COLUMNS + RUN - 1) // RUN
    # Neighbouring rows of the window read nearly the same pixels, so they share a program.
    window_row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :, None]
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    part, is_own = tl.program_id(2), (channels < DEPTH) & (window_row < WINDOW_ROWS)
    sums = (tl.zeros([RUNS, TILE_ROWS, CHANNELS], tl.float32),) * TAPS

    for start in range(part * share, tl.minimum((part + 1) * share, count), RUNS):
        runs = start + tl.arange(0, RUNS)[:, None, None]
        example, own_row = runs // (ROWS * RUNS_IN_ROW), runs % ROWS
        column, is_run = runs // ROWS % RUNS_IN_ROW * RUN, is_own & (runs < count)
        row, left = own_row * STRIDE[0] - PADDING[0] + window_row, column * STRIDE[1] - PADDING[1]
        is_row = is_run & (row >= 0) & (row < HEIGHT)
        first_pixel = image + ((example * HEIGHT + row) * WIDTH + left) * DEPTH + channels
        first_factor = grad + ((example * ROWS + own_row) * COLUMNS + column) * DEPTH + channels
        pixels = sums[:0]
        for x in tl.static_range((RUN - 1) * STRIDE[1] + TAPS):
            inside = is_row & (left + x >= 0) & (left + x < WIDTH)
            pixels += (tl.load(first_pixel + x * DEPTH, inside, 0),)
        for x in tl.static_range(RUN):
            is_column = column + x < COLUMNS
            factor = tl.load(first_factor + x * DEPTH, is_run & is_column, 0).to(tl.float32)
            updated = sums[:0]
            for tap in tl.static_range(TAPS):
                pixel = pixels[x * STRIDE[1] + tap].to(tl.float32)
                if COLUMNS % RUN:  # An infinite pixel times zero would be NaN.
                    pixel = tl.where(is_column, pixel, 0)
                updated += (sums[tap] + pixel * factor,)
            sums = updated

    parts += (part * WINDOW_ROWS + window_row) * TAPS * DEPTH + channels
    for tap in tl.static_range(TAPS):
        tl.store(parts + tap * DEPTH, tl.sum(sums[tap], 0, keep_dims=True), is_own)


@as_node
def weight_gradient(
    grad: torch.Tensor, image: torch.Tensor, window: Pair, stride: Pair, padding: Pair
) -> torch.Tensor:
    grad, image = (each.permute(0, 2, 3, 1).contiguous() for each in (grad, image))
    batch, rows, columns, depth = grad.shape
    runs_in_row = ceil_div(columns, max(1, _LONGEST_RUN // stride[1]))
    count, tile_rows = batch * rows * runs_in_row, min(triton.next_power_of_2(window[0]), 8)
    tile = _TILE_LINES // tile_rows, tile_rows, _CHANNELS
    blocks = ceil_div(window[0], tile_rows), ceil_div(depth, _CHANNELS)
    wanted = max(
        _PROGRAMS_A_MULTIPROCESSOR * library.multiprocessors() // (blocks[0] * blocks[1]), 1
    )
    share = ceil_div(count, wanted * tile[0]) * tile[0]
    parts = grad.new_empty(ceil_div(count, share), *window, depth, dtype=torch.float32)
    depthwise_weight_gradient[*blocks, len(parts)](
        *(image, grad, parts, count, share, depth, *image.shape[1:3], rows, columns),
        *(
            window[1],
            tuple(stride),
            tuple(padding),
            window[0],
            ceil_div(columns, runs_in_row),
            tile,
        ),
        num_stages=1,
    )
    return parts.sum(0).to(grad.dtype).permute(2, 0, 1)[:, None].contiguous()
