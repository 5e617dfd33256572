"""Inside the kernels: the tiles that a BlockMask leaves, and their scores.

A program owns a tile of rows, and takes one *step* for each tile of columns in that row's blocks.
Partial blocks come first. Both kinds share one loop, since a second one would drain the pipeline
of loads.
"""

import triton
import triton.language as tl

from torch_xla_triton.ops.attention.scores import LOG2_E
from torch_xla_triton.ops.attention.tiles import locate_head


@triton.jit
def locate_heads(head: tl.tensor, sizes: tl.tuple) -> tuple[tl.tuple, tl.tuple]:
    """The places of a query head, and of its key head, which the whole batch may share."""
    key_head = head // sizes.group_size % sizes.key_heads
    return (
        locate_head(head, sizes.query_heads_per_row, sizes.query_length, sizes),
        locate_head(key_head, sizes.key_heads_per_row, sizes.key_length, sizes),
    )


@triton.jit
def begin_walk(
    batch: tl.tensor, head: tl.tensor, first_row: tl.tensor, walk: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where its row of the table starts, how many steps are in partial blocks, and in all."""
    row = tl.zeros([], tl.int64)
    if walk.table is None:
        partial_steps = tl.zeros([], tl.int32) + walk.width
        steps = partial_steps
    else:
        row += batch % walk.batches * walk.heads + head % walk.heads
        row = (row * walk.rows + first_row // walk.ROW_BLOCK) * walk.row_stride
        partial_steps = tl.load(walk.table + row) * walk.STEPS_PER_BLOCK
        steps = partial_steps + tl.load(walk.table + row + 1) * walk.STEPS_PER_BLOCK
    return row, partial_steps, steps


@triton.jit
def first_column(
    step: tl.tensor, row: tl.tensor, partial_steps: tl.tensor, steps: tl.tensor, walk: tl.tuple
) -> tl.tensor:
    """A loop takes this one step ahead, so that the loads of its tiles need not wait for it."""
    if walk.table is None:
        column = step * walk.STEP
    else:
        entry = step // walk.STEPS_PER_BLOCK
        entry += tl.where(
            step < partial_steps, 0, walk.width - partial_steps // walk.STEPS_PER_BLOCK
        )
        block = tl.load(walk.table + row + 2 + entry, step < steps, 0)
        column = block * walk.COLUMN_BLOCK + step % walk.STEPS_PER_BLOCK * walk.STEP
    return column


@triton.jit
def scores_of(
    products: tl.tensor,
    positions: tl.tuple,
    is_partial: tl.tensor,
    scale: tl.tensor,
    captured: tl.tuple,
    SCORE_MOD: tl.constexpr,
    MASK_MOD: tl.constexpr,
) -> tl.tensor:
    """In base 2, and minus infinity where hidden."""
    batch, head, queries, keys = positions
    scores, factor = products, scale * LOG2_E
    if SCORE_MOD is not None:
        scores = SCORE_MOD(products * scale, batch, head, queries, keys, captured)
        scores, factor = tl.broadcast_to(scores, products.shape), LOG2_E
    # This rounds, for the reason given in the `scores_of` of ../scores.py.
    scores = tl.fma(scores, factor, 0.0)
    if MASK_MOD is not None:  # noqa: SIM102 (only one of the conditions is a constant)
        if is_partial:
            is_shown = MASK_MOD(batch, head, queries, keys, captured)
            scores = tl.where(is_shown, scores, float("-inf"))
    return scores


@triton.jit
def hide_overrun(
    scores: tl.tensor, columns: tl.tensor, start: tl.tensor, walk: tl.tuple
) -> tl.tensor:
    """Hides those of the `columns`, which begin at `start`, that are past the sequence's end."""
    if start + walk.STEP > walk.length:
        scores = tl.where(columns < walk.length, scores, float("-inf"))
    return scores
