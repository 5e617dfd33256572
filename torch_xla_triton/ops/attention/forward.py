"""The forward pass: each program streams the keys past one tile of queries."""

import torch
import triton
import triton.language as tl

from torch_xla_triton.ops.attention.arguments import TiledCall, padded
from torch_xla_triton.ops.attention.problem import Inputs, Outputs, Settings
from torch_xla_triton.ops.attention.scores import LOG2_E, drop, scores_of, visible_columns
from torch_xla_triton.ops.attention.tiles import load_tile, locate_heads, program_tile, store_tile

# The running maximum starts here. It is finite, so that a query with no visible key yet does not
# subtract infinity from itself, and below every finite score.
NO_PEAK = tl.constexpr(-1e37)


@triton.jit
def flash_attention_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    log_rests: tl.tensor,
    sizes: tl.tuple,
    rules: tl.tuple,
) -> None:
    tiles = sizes.padded_length // sizes.QUERIES
    head, rank = program_tile(tiles)
    # Under a causal mask the last queries have the most work, so they go first.
    tile = tiles - 1 - rank
    start = tile * sizes.QUERIES
    query_place, key_place = locate_heads(head, sizes)

    q = load_tile(query, query_place, start, sizes.QUERIES, sizes)
    weighted = tl.zeros([sizes.QUERIES, sizes.HEAD_SIZE], tl.float32)
    total = tl.zeros([sizes.QUERIES], tl.float32)
    peak = tl.full([sizes.QUERIES], NO_PEAK, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head % sizes.heads_per_batch).to(tl.float32) * LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)

    begin, end = visible_columns(head, tile, sizes, rules)
    for key_start in range(begin, end, sizes.KEYS):
        k = load_tile(key, key_place, key_start, sizes.KEYS, sizes)
        scores = scores_of(tl.dot(q, k.T), head, start, key_start, sizes, rules)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
        weights = drop(weights, head, start, key_start, sizes, rules)
        v = load_tile(value, key_place, key_start, sizes.KEYS, sizes)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])

    # A query that sees no key gets zeros, as in scaled_dot_product_attention.
    total = tl.where(total == 0, 1.0, total)
    queries = head.to(tl.int64) * sizes.padded_length + start + tl.arange(0, sizes.QUERIES)
    if log_rests is None:
        peak += tl.log2(total)
    else:
        tl.store(log_rests + queries, tl.log2(total))
    tl.store(log_sums + queries, peak)
    result = weighted * (rules.kept_scale / total)[:, None]
    store_tile(output, query_place, start, result.to(q.dtype), sizes)


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    call = TiledCall(inputs, settings)
    tiling, length = call.config.forward, padded(call.query_length)
    output = call.query.new_empty(call.query.shape)
    log_sums = output.new_empty((call.batch, call.heads_per_batch, length), dtype=torch.float32)
    log_rests = None if inputs.bias is None else torch.empty_like(log_sums)
    flash_attention_forward[(call.heads * length // tiling.queries,)](
        call.tiled(call.query, tiling.queries),
        call.tiled(call.key, tiling.keys),
        call.tiled(call.value, tiling.keys),
        None if inputs.sinks is None else inputs.sinks.contiguous(),
        call.tiled(output, tiling.queries),
        log_sums,
        log_rests,
        **call.common_arguments(tiling),
    )
    log_sums = log_sums[..., : call.query_length]
    if log_rests is not None:
        log_sums = torch.cat([log_sums, log_rests[..., : call.query_length]], 2)
    return Outputs(output[..., : inputs.value.shape[3]], log_sums)
