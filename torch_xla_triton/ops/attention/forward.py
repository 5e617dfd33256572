"""The forward pass: each program streams the keys past one tile of queries."""

import torch
import triton
import triton.language as tl

from torch_xla_triton.ops.attention.configs import select_config
from torch_xla_triton.ops.attention.masking import (
    head_mask,
    hide_edge,
    hide_masked,
    key_range,
    narrow_to_span,
    padding_bias,
)
from torch_xla_triton.ops.attention.problem import (
    UNSPECIALIZED,
    Problem,
    mask_arguments,
    padded,
    size_arguments,
)
from torch_xla_triton.ops.attention.tiles import (
    load_tile,
    locate_head,
    program_tile,
    store_tile,
    tiled,
)

# The softmax runs in base 2, which is the exponential that the hardware has.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def flash_attention_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    mask: tl.tensor,
    mask_batch_stride: tl.tensor,
    mask_head_stride: tl.tensor,
    mask_row_stride: tl.tensor,
    spans: tl.tensor,
    scale: tl.tensor,
    query_length: tl.tensor,
    key_length: tl.tensor,
    padded_length: tl.tensor,
    heads_per_batch: tl.tensor,
    group_size: tl.tensor,
    query_heads_per_row: tl.tensor,
    key_heads_per_row: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    TMA: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tiles = padded_length // QUERIES
    head, rank = program_tile(tiles)
    # Under a causal mask the last queries have the most work, so they go first.
    tile = tiles - 1 - rank
    start = tile * QUERIES
    queries = start + tl.arange(0, QUERIES)
    query_place = locate_head(head, query_heads_per_row, query_length, HEAD_SIZE)
    key_place = locate_head(head // group_size, key_heads_per_row, key_length, HEAD_SIZE)
    if mask is not None:
        mask = head_mask(mask, head, heads_per_batch, mask_batch_stride, mask_head_stride)

    q = load_tile(query, query_place, start, QUERIES, HEAD_SIZE, TMA)
    log2_scale = scale * LOG2_E
    weighted = tl.zeros([QUERIES, HEAD_SIZE], tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    # Finite, so that a query with no visible key yet does not subtract infinity from itself.
    peak = tl.full([QUERIES], -1e30, tl.float32)

    edge, end = key_range(start, key_length, QUERIES, KEYS, CAUSAL)
    begin, end = narrow_to_span(0, end, spans, head * tiles + tile, KEYS)
    for key_start in range(begin, end, KEYS):
        keys = key_start + tl.arange(0, KEYS)
        k = load_tile(key, key_place, key_start, KEYS, HEAD_SIZE, TMA)
        scores = tl.dot(q, k.T)
        # A branch, because a second loop for the edge would drain the pipeline of loads.
        if key_start >= edge:
            scores = hide_edge(scores, queries, keys, key_length, CAUSAL)
        if spans is not None:
            scores = hide_masked(scores, mask, mask_row_stride, queries, keys)
        elif mask is not None:
            scores += padding_bias(mask, keys, key_length)[None, :]
        new_peak = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
        weights = tl.exp2(scores * log2_scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
        v = load_tile(value, key_place, key_start, KEYS, HEAD_SIZE, TMA)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])

    # A query that sees no key gets zeros, as in scaled_dot_product_attention.
    total = tl.where(total == 0, 1.0, total)
    tl.store(log_sums + head.to(tl.int64) * padded_length + queries, peak + tl.log2(total))
    store_tile(output, query_place, start, (weighted * (1 / total)[:, None]).to(q.dtype), TMA)


def forward(
    problem: Problem,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output, and the base-2 logarithm of each query's softmax denominator."""
    # Few queries would not fill a taller tile, so the shorter length counts.
    length = min(tensor.shape[3 - problem.heads_dim] for tensor in (query, key))
    config = select_config(query, mask, length // 2 if problem.causal else length)
    tiling = config.forward
    result = query.new_empty(query.shape)
    query, key, value, output = map(problem.as_rows, (query, key, value, result))
    tiles = padded(query.shape[1]) // tiling.queries
    log_sums = query.new_empty((problem.heads, padded(query.shape[1])), dtype=torch.float32)
    flash_attention_forward[(problem.heads * tiles,)](
        tiled(query, tiling.queries, problem.head_size, config.tma),
        tiled(key, tiling.keys, problem.head_size, config.tma),
        tiled(value, tiling.keys, problem.head_size, config.tma),
        tiled(output, tiling.queries, problem.head_size, config.tma),
        log_sums,
        **mask_arguments(problem, mask, tiles, tiling.queries, transposed=False),
        **size_arguments(problem, query, key, config, tiling),
    )
    return result, log_sums
