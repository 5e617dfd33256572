"""Inside the kernels: from a tile of products to its scores. Hidden scores are minus infinity.

Note [Dropout in attention]

A generator such as Philox would cost more than the softmax itself. Instead each query and each key
has a random odd 32-bit number, and a weight is dropped if their product, which wraps around, is
below a threshold. That is one multiplication, and gives the same mask in whatever order a kernel
visits it. Multiplying by an odd number permutes the odd numbers, so the draws of one query are
independent of each other, and so are those of one key.
"""

import triton
import triton.language as tl

from torch_xla_triton.ops.attention import masking

# The softmax runs in base 2, which is the exponential that the hardware has.
LOG2_E = tl.constexpr(masking.LOG2_E)


@triton.jit
def head_start(table: tl.tuple, head: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    head = head.to(tl.int64)
    batch, within = head // sizes.heads_per_batch, head % sizes.heads_per_batch
    return table.start + batch * table.batch_stride + within * table.head_stride


@triton.jit
def tile_of(
    table: tl.tuple, head: tl.tensor, rows: tl.tensor, columns: tl.tensor, sizes: tl.tuple
) -> tl.tensor:
    start = head_start(table, head, sizes)
    return start + rows[:, None].to(tl.int64) * table.row_stride + columns[None, :]


@triton.jit
def by_query(values: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    return tl.expand_dims(values, 0 if sizes.KEYS_FIRST else 1)


@triton.jit
def by_key(values: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    return tl.expand_dims(values, 1 if sizes.KEYS_FIRST else 0)


@triton.jit
def visible_columns(
    head: tl.tensor, tile: tl.tensor, sizes: tl.tuple, rules: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile of rows begins, on a tile's boundary, and ends its walk over the columns."""
    ROWS: tl.constexpr = sizes.KEYS if sizes.KEYS_FIRST else sizes.QUERIES
    STEP: tl.constexpr = sizes.QUERIES if sizes.KEYS_FIRST else sizes.KEYS
    start = tile * ROWS
    begin = 0
    end = sizes.query_length if sizes.KEYS_FIRST else sizes.key_length
    if rules.window is not None:
        begin = tl.maximum(start - rules.window + 1, 0)
        end = tl.minimum(end, start + ROWS - 1 + rules.window)
    if rules.CAUSAL and sizes.KEYS_FIRST:
        begin = start
    elif rules.CAUSAL:
        end = tl.minimum(end, start + ROWS)
    if rules.spans is not None:
        span = head_start(rules.spans, head, sizes) + tile * rules.spans.row_stride
        begin = tl.maximum(begin, tl.load(span))
        end = tl.minimum(end, tl.load(span + 1))
    return begin // STEP * STEP, end


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 / (1 + tl.exp2(x * (-2 * LOG2_E))) - 1


@triton.jit
def _hide_by_position(
    scores: tl.tensor,
    query_start: tl.tensor,
    key_start: tl.tensor,
    sizes: tl.tuple,
    rules: tl.tuple,
) -> tl.tensor:
    """Hides the keys that are past the end, in the future, or outside the window."""
    is_edge = key_start + sizes.KEYS > sizes.key_length
    if rules.CAUSAL:
        is_edge |= key_start + sizes.KEYS > query_start + 1
    if rules.window is not None:
        is_edge |= query_start + sizes.QUERIES - key_start > rules.window
        is_edge |= key_start + sizes.KEYS - query_start > rules.window
    # A branch, because a second loop for the edges would drain the pipeline of loads.
    if is_edge:
        queries = by_query(query_start + tl.arange(0, sizes.QUERIES), sizes)
        keys = by_key(key_start + tl.arange(0, sizes.KEYS), sizes)
        last_key = sizes.key_length - 1
        if rules.CAUSAL:
            last_key = tl.minimum(queries, last_key)
        shown = keys <= last_key
        if rules.window is not None:
            shown &= tl.abs(queries - keys) < rules.window
        scores = tl.where(shown, scores, float("-inf"))
    return scores


@triton.jit
def scores_of(
    products: tl.tensor,
    head: tl.tensor,
    query_start: tl.tensor,
    key_start: tl.tensor,
    sizes: tl.tuple,
    rules: tl.tuple,
) -> tl.tensor:
    """In base 2."""
    queries = query_start + tl.arange(0, sizes.QUERIES)
    keys = key_start + tl.arange(0, sizes.KEYS)
    rows = keys if sizes.KEYS_FIRST else queries
    columns = queries if sizes.KEYS_FIRST else keys
    scores, factor = products, rules.scale * LOG2_E
    if rules.softcap is not None:
        scores, factor = tanh(products * (rules.scale / rules.softcap)), rules.softcap * LOG2_E
    if rules.key_bias is not None:
        key_bias = tl.load(head_start(rules.key_bias, head, sizes) + keys)
        scores, factor = scores * factor + by_key(key_bias, sizes), 1.0
    if rules.bias is not None:
        bias = tl.load(tile_of(rules.bias, head, rows, columns, sizes))
        scores = scores * factor + bias
    if rules.key_bias is None and rules.bias is None:
        # This rounds. A product would fuse with the caller's subtraction of the peak, and leave the
        # peak's own rounding error in the exponent: a factor of 2 for a score of 2^24.
        scores = tl.fma(scores, factor, 0.0)
    if rules.mask is not None:
        shown = tl.load(tile_of(rules.mask, head, rows, columns, sizes))
        scores = tl.where(shown, scores, float("-inf"))
    if rules.sequence_ids is not None:
        ids = head_start(rules.sequence_ids, head, sizes)
        same = tl.load(ids + rows)[:, None] == tl.load(ids + columns)[None, :]
        scores = tl.where(same, scores, float("-inf"))
    return _hide_by_position(scores, query_start, key_start, sizes, rules)


@triton.jit
def through_softcap(scores_grad: tl.tensor, products: tl.tensor, rules: tl.tuple) -> tl.tensor:
    if rules.softcap is not None:
        capped = tanh(products * (rules.scale / rules.softcap))
        scores_grad *= 1 - capped * capped
    return scores_grad


@triton.jit
def drop(
    values: tl.tensor,
    head: tl.tensor,
    query_start: tl.tensor,
    key_start: tl.tensor,
    sizes: tl.tuple,
    rules: tl.tuple,
) -> tl.tensor:
    """Zeroes the dropped weights, and leaves `kept_scale` to the caller."""
    if rules.key_bits is not None:
        queries = head_start(rules.query_bits, head, sizes) + query_start
        query_bits = tl.load(queries + tl.arange(0, sizes.QUERIES))
        key_bits = tl.load(rules.key_bits + key_start + tl.arange(0, sizes.KEYS))
        bits = by_query(query_bits, sizes) * by_key(key_bits, sizes)
        values = tl.where(bits >= rules.drop_below, values, 0.0)
    return values
