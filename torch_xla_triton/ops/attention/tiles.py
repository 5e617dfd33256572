"""Which tile a program owns, and how tiles move to and from memory."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

# Few enough that the tensors they stream stay in L2, and enough to balance causal work.
_CONCURRENT_HEADS = tl.constexpr(8)


def tiled(
    tensor: torch.Tensor, rows: int, head_size: int, tma: bool
) -> torch.Tensor | TensorDescriptor:
    """The kernel argument that `load_tile` and `store_tile` take."""
    return TensorDescriptor.from_tensor(tensor, [1, rows, head_size]) if tma else tensor


@triton.jit
def program_tile(tiles_per_head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's head and its rank in that head. Programs of low rank start first."""
    heads = tl.num_programs(0) // tiles_per_head
    first_head = tl.program_id(0) // (_CONCURRENT_HEADS * tiles_per_head) * _CONCURRENT_HEADS
    concurrent = tl.minimum(heads - first_head, _CONCURRENT_HEADS)
    index = tl.program_id(0) - first_head * tiles_per_head
    return first_head + index % concurrent, index // concurrent


@triton.jit
def locate_head(
    head: tl.tensor, heads_per_row: tl.tensor, length: tl.tensor, HEAD_SIZE: tl.constexpr
) -> tl.tuple:
    """A head's place in its tensor: outer index, first column, and the tensor's inner sizes."""
    column = head % heads_per_row * HEAD_SIZE
    return head // heads_per_row, column, length, heads_per_row * HEAD_SIZE


@triton.jit
def _tile_pointers(
    tensor: tl.tensor,
    place: tl.tuple,
    start: tl.tensor,
    ROWS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    outer, column, length, width = place
    rows = tl.arange(0, ROWS)[:, None]
    corner = tensor + (outer.to(tl.int64) * length + start) * width + column
    return corner + (rows * width + tl.arange(0, HEAD_SIZE)[None, :]), rows < length - start


@triton.jit
def load_tile(
    tensor: tl.tensor,
    place: tl.tuple,
    start: tl.tensor,
    ROWS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Rows past the end of the sequence read as zeros."""
    if TMA:
        tile = tensor.load([place[0], start, place[1]]).reshape(ROWS, HEAD_SIZE)
    else:
        pointers, in_bounds = _tile_pointers(tensor, place, start, ROWS, HEAD_SIZE)
        tile = tl.load(pointers, in_bounds, other=0.0)
    return tile


@triton.jit
def store_tile(
    tensor: tl.tensor,
    place: tl.tuple,
    start: tl.tensor,
    tile: tl.tensor,
    TMA: tl.constexpr,
) -> None:
    """Rows past the end of the sequence are dropped."""
    if TMA:
        tensor.store([place[0], start, place[1]], tile.reshape(1, tile.shape[0], tile.shape[1]))
    else:
        pointers, in_bounds = _tile_pointers(tensor, place, start, tile.shape[0], tile.shape[1])
        tl.store(pointers, tile, in_bounds)
