"""Inside the kernels: which tile a program owns, and how tiles move to and from memory."""

import triton
import triton.language as tl

# Few enough that the tensors they stream stay in L2, and enough to balance causal work.
_CONCURRENT_HEADS = tl.constexpr(8)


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
    head: tl.tensor, heads_per_row: tl.tensor, length: tl.tensor, sizes: tl.tuple
) -> tl.tuple:
    """A head's place in its tensor: outer index, first column, and the tensor's inner sizes."""
    column = head % heads_per_row * sizes.HEAD_SIZE
    return head // heads_per_row, column, length, heads_per_row * sizes.HEAD_SIZE


@triton.jit
def locate_heads(head: tl.tensor, sizes: tl.tuple) -> tuple[tl.tuple, tl.tuple]:
    """The places of a query head, and of its key head."""
    return (
        locate_head(head, sizes.query_heads_per_row, sizes.query_length, sizes),
        locate_head(head // sizes.group_size, sizes.key_heads_per_row, sizes.key_length, sizes),
    )


@triton.jit
def _tile_pointers(
    tensor: tl.tensor, place: tl.tuple, start: tl.tensor, ROWS: tl.constexpr, sizes: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    outer, column, length, width = place
    rows = tl.arange(0, ROWS)[:, None]
    corner = tensor + (outer.to(tl.int64) * length + start) * width + column
    return corner + (rows * width + tl.arange(0, sizes.HEAD_SIZE)[None, :]), rows < length - start


@triton.jit
def load_tile(
    tensor: tl.tensor, place: tl.tuple, start: tl.tensor, ROWS: tl.constexpr, sizes: tl.tuple
) -> tl.tensor:
    """Rows past the end of the sequence read as zeros."""
    if sizes.TMA:
        tile = tensor.load([place[0], start, place[1]]).reshape(ROWS, sizes.HEAD_SIZE)
    else:
        pointers, in_bounds = _tile_pointers(tensor, place, start, ROWS, sizes)
        tile = tl.load(pointers, in_bounds, other=0.0)
    return tile


@triton.jit
def store_tile(
    tensor: tl.tensor, place: tl.tuple, start: tl.tensor, tile: tl.tensor, sizes: tl.tuple
) -> None:
    """Rows past the end of the sequence are dropped."""
    if sizes.TMA:
        tensor.store([place[0], start, place[1]], tile.reshape(1, tile.shape[0], tile.shape[1]))
    else:
        pointers, in_bounds = _tile_pointers(tensor, place, start, tile.shape[0], sizes)
        tl.store(pointers, tile, in_bounds)
