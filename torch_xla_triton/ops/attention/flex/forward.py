"""The forward pass: each program streams the visible keys past one tile of queries.

For a few queries, as against a cache, the time is that of reading the keys and values. So the heads
that share them are *packed* into the rows of one tile, and several programs split the walk.
"""

import torch
import triton
import triton.language as tl

from torch_xla_triton.ops.attention.configs import Tiling
from torch_xla_triton.ops.attention.flex.arguments import TiledCall
from torch_xla_triton.ops.attention.flex.problem import Inputs, Outputs, Settings
from torch_xla_triton.ops.attention.flex.walking import (
    begin_walk,
    first_column,
    hide_overrun,
    locate_heads,
    scores_of,
)
from torch_xla_triton.ops.attention.tiles import load_tile, locate_head, program_tile, store_tile
from torch_xla_triton.ops.library import ceil_div, multiprocessors

_FEW_QUERIES = 16
_MAX_ROWS = 64
# Merging costs a kernel of its own, which fewer keys for each program would not repay.
_MIN_SPLIT = 512


@triton.jit
def flex_attention_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    peaks: tl.tensor,
    scale: tl.tensor,
    sizes: tl.tuple,
    walk: tl.tuple,
    captured: tl.tuple,
    SCORE_MOD: tl.constexpr,
    MASK_MOD: tl.constexpr,
    PACKED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """With packing, a "head" in `sizes` is `PACKED` heads, and its length counts all their rows."""
    tiles = tl.cdiv(sizes.query_length, sizes.QUERIES)
    head, rank = program_tile(tiles)
    # Under a causal mask the last queries have the most work, so they go first.
    start = (tiles - 1 - rank) * sizes.QUERIES
    query_place, key_place = locate_heads(head, sizes)
    rows = start + tl.arange(0, sizes.QUERIES)
    batch, own_head = head // sizes.heads_per_batch, head % sizes.heads_per_batch
    row, partial_steps, steps = begin_walk(batch, own_head, start, walk)
    queries = rows[:, None]
    if PACKED > 1:
        own_head = own_head * PACKED + queries // (sizes.query_length // PACKED)
        queries %= sizes.query_length // PACKED

    q = load_tile(query, query_place, start, sizes.QUERIES, sizes)
    weighted = tl.zeros([sizes.QUERIES, sizes.HEAD_SIZE], tl.float32)
    total = tl.zeros([sizes.QUERIES], tl.float32)
    peak = tl.full([sizes.QUERIES], float("-inf"), tl.float32)

    begin, end = tl.zeros([], tl.int32), steps
    if SPLITS > 1:
        begin = tl.program_id(1) * tl.cdiv(steps, SPLITS)
        end = tl.minimum(begin + tl.cdiv(steps, SPLITS), steps)
        head += tl.program_id(1) * (tl.num_programs(0) // tiles)
        query_place = locate_head(head, sizes.query_heads_per_row, sizes.query_length, sizes)
    key_start = first_column(begin, row, partial_steps, steps, walk)
    for step in range(begin, end):
        k = load_tile(key, key_place, key_start, sizes.KEYS, sizes)
        keys = (key_start + tl.arange(0, sizes.KEYS))[None, :]
        products = tl.dot(q, k.T, input_precision=sizes.PRECISION)
        positions = (batch, own_head, queries, keys)
        scores = scores_of(
            products, positions, step < partial_steps, scale, captured, SCORE_MOD, MASK_MOD
        )
        scores = hide_overrun(scores, keys, key_start, walk)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        # A query with no visible key yet must not subtract infinity from itself.
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights = tl.exp2(scores - shift[:, None])
        decay = tl.exp2(peak - shift)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
        v = load_tile(value, key_place, key_start, sizes.KEYS, sizes)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision=sizes.PRECISION)
        key_start = first_column(step + 1, row, partial_steps, steps, walk)

    total = tl.where(total == 0, 1.0, total)
    statistics = head.to(tl.int64) * sizes.query_length + rows
    tl.store(log_sums + statistics, peak + tl.log2(total), rows < sizes.query_length)
    tl.store(peaks + statistics, peak, rows < sizes.query_length)
    result = weighted * (1 / total)[:, None]
    if SPLITS == 1:
        result = result.to(q.dtype)
    store_tile(output, query_place, start, result, sizes)


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    batch, heads, queries, _ = inputs.query.shape
    packed = splits = 1
    if has_few_queries := queries <= _FEW_QUERIES:
        packed = _heads_to_pack(inputs, settings)
        rows = inputs.query.reshape(batch, heads // packed, packed * queries, -1)
        inputs, settings = inputs._replace(query=rows), settings._replace(query_heads_last=False)
    call = TiledCall(inputs, settings, may_use_tma=not has_few_queries)
    tiling = call.fitted(call.config.forward)
    if has_few_queries:
        height = max(16, triton.next_power_of_2(packed * queries))
        tiling = Tiling(height, min(tiling.keys, 64), 4, min(tiling.stages, 2))
        wanted = ceil_div(2 * multiprocessors(), call.heads)
        splits = min(wanted, ceil_div(call.key_length, _MIN_SPLIT))

    dtype = call.query.dtype if splits == 1 else torch.float32
    output = call.query.new_empty((splits * batch, *call.query.shape[1:]), dtype=dtype)
    log_sums = output.new_empty((splits, batch, heads, queries), dtype=torch.float32)
    peaks = torch.empty_like(log_sums)
    flex_attention_forward[call.heads * ceil_div(call.query_length, tiling.queries), splits](
        call.by_queries(call.query, tiling),
        call.by_keys(call.key, tiling),
        call.by_keys(call.value, tiling),
        call.by_queries(output, tiling),
        log_sums,
        peaks,
        **call.common_arguments(tiling),
        PACKED=packed,
        SPLITS=splits,
    )
    output = call.as_given(output, settings.query_heads_last, inputs.value.shape[3])
    output = output.reshape(*log_sums.shape, -1)
    if splits == 1:
        return Outputs(output[0], log_sums[0], peaks[0])
    return _merged(Outputs(output, log_sums, peaks), inputs.query.dtype)


def _heads_to_pack(inputs: Inputs, settings: Settings) -> int:
    """Heads that share a tile must share their blocks."""
    _, heads, queries, size = inputs.query.shape
    if inputs.key_blocks and inputs.key_blocks[0].shape[1] > 1:
        return 1
    group = heads // inputs.key.shape[1]
    is_wide = max(size, inputs.value.shape[3]) * inputs.query.element_size() > 256
    most = (_FEW_QUERIES if is_wide else _MAX_ROWS) // queries
    return max(count for count in range(1, most + 1) if group % count == 0)


def _merged(parts: Outputs, dtype: torch.dtype) -> Outputs:
    peak = parts.peaks.amax(0)
    shift = torch.where(peak == -torch.inf, 0, peak)
    shares = torch.exp2(parts.log_sums - shift)
    total = shares.sum(0)
    output = (parts.output * (shares / torch.where(total == 0, 1, total))[..., None]).sum(0)
    return Outputs(output.to(dtype), shift + total.log2(), peak)
