"""The backward pass: one kernel for the queries' gradient, then one for the keys' and values'.

Both recompute the softmax from the forward pass's logarithms. Neither uses atomics, so the
gradients are the same on every run.
"""

import torch
import triton
import triton.language as tl

from torch_xla_triton.ops.attention.configs import select_config
from torch_xla_triton.ops.attention.forward import LOG2_E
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
    ceil_div,
    mask_arguments,
    size_arguments,
)
from torch_xla_triton.ops.attention.tiles import (
    load_tile,
    locate_head,
    program_tile,
    store_tile,
    tiled,
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def flash_attention_query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    output_grad: tl.tensor,
    query_grad: tl.tensor,
    log_sums: tl.tensor,
    baselines: tl.tensor,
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
    """Also writes `baselines`: each query's mean, under its softmax, of its weights' gradients."""
    tiles = padded_length // QUERIES
    head, rank = program_tile(tiles)
    tile = tiles - 1 - rank
    start = tile * QUERIES
    queries = start + tl.arange(0, QUERIES)
    query_place = locate_head(head, query_heads_per_row, query_length, HEAD_SIZE)
    key_place = locate_head(head // group_size, key_heads_per_row, key_length, HEAD_SIZE)
    if mask is not None:
        mask = head_mask(mask, head, heads_per_batch, mask_batch_stride, mask_head_stride)

    statistics = head.to(tl.int64) * padded_length + queries
    log_sum = tl.load(log_sums + statistics)
    q = load_tile(query, query_place, start, QUERIES, HEAD_SIZE, TMA)
    out = load_tile(output, query_place, start, QUERIES, HEAD_SIZE, TMA)
    out_grad = load_tile(output_grad, query_place, start, QUERIES, HEAD_SIZE, TMA)
    baseline = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), 1)
    tl.store(baselines + statistics, baseline)

    log2_scale = scale * LOG2_E
    q_grad = tl.zeros([QUERIES, HEAD_SIZE], tl.float32)
    edge, end = key_range(start, key_length, QUERIES, KEYS, CAUSAL)
    begin, end = narrow_to_span(0, end, spans, head * tiles + tile, KEYS)
    for key_start in range(begin, end, KEYS):
        keys = key_start + tl.arange(0, KEYS)
        k = load_tile(key, key_place, key_start, KEYS, HEAD_SIZE, TMA)
        v = load_tile(value, key_place, key_start, KEYS, HEAD_SIZE, TMA)
        scores = tl.dot(q, k.T)
        if key_start >= edge:
            scores = hide_edge(scores, queries, keys, key_length, CAUSAL)
        if spans is not None:
            scores = hide_masked(scores, mask, mask_row_stride, queries, keys)
        elif mask is not None:
            scores += padding_bias(mask, keys, key_length)[None, :]
        weights_grad = tl.dot(out_grad, v.T)
        weights = tl.exp2(scores * log2_scale - log_sum[:, None])
        scores_grad = weights * (weights_grad - baseline[:, None])
        q_grad = tl.dot(scores_grad.to(k.dtype), k, q_grad)

    store_tile(query_grad, query_place, start, (q_grad * scale).to(q.dtype), TMA)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def flash_attention_key_value_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output_grad: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    log_sums: tl.tensor,
    baselines: tl.tensor,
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
    """Writes one gradient for each query head. Scores are transposed here: a row is a key."""
    tiles = tl.cdiv(key_length, KEYS)
    head, tile = program_tile(tiles)
    start = tile * KEYS
    keys = start + tl.arange(0, KEYS)
    query_place = locate_head(head, query_heads_per_row, query_length, HEAD_SIZE)
    key_place = locate_head(head // group_size, key_heads_per_row, key_length, HEAD_SIZE)
    if mask is not None:
        mask = head_mask(mask, head, heads_per_batch, mask_batch_stride, mask_head_stride)
    log_sums += head.to(tl.int64) * padded_length
    baselines += head.to(tl.int64) * padded_length

    k = load_tile(key, key_place, start, KEYS, HEAD_SIZE, TMA)
    v = load_tile(value, key_place, start, KEYS, HEAD_SIZE, TMA)
    log2_scale = scale * LOG2_E
    k_grad = tl.zeros([KEYS, HEAD_SIZE], tl.float32)
    v_grad = tl.zeros([KEYS, HEAD_SIZE], tl.float32)

    begin = start // QUERIES * QUERIES if CAUSAL else 0
    begin, end = narrow_to_span(begin, query_length, spans, head * tiles + tile, QUERIES)
    # Neither end needs hiding: surplus queries have no gradient, and surplus keys are not stored.
    for query_start in range(begin, end, QUERIES):
        queries = query_start + tl.arange(0, QUERIES)
        q = load_tile(query, query_place, query_start, QUERIES, HEAD_SIZE, TMA)
        out_grad = load_tile(output_grad, query_place, query_start, QUERIES, HEAD_SIZE, TMA)
        log_sum = tl.load(log_sums + queries)
        baseline = tl.load(baselines + queries)
        scores = tl.dot(k, q.T)
        if CAUSAL and query_start < start + KEYS:
            scores = tl.where(keys[:, None] <= queries[None, :], scores, float("-inf"))
        if spans is not None:
            scores = hide_masked(scores, mask, mask_row_stride, keys, queries)
        elif mask is not None:
            scores += padding_bias(mask, keys, key_length)[:, None]
        weights_grad = tl.dot(v, out_grad.T)
        weights = tl.exp2(scores * log2_scale - log_sum[None, :])
        v_grad = tl.dot(weights.to(q.dtype), out_grad, v_grad)
        scores_grad = weights * (weights_grad - baseline[None, :])
        k_grad = tl.dot(scores_grad.to(q.dtype), q, k_grad)

    grad_place = locate_head(head, query_heads_per_row, key_length, HEAD_SIZE)
    store_tile(key_grad, grad_place, start, (k_grad * scale).to(k.dtype), TMA)
    store_tile(value_grad, grad_place, start, v_grad.to(v.dtype), TMA)


def _sum_groups(grad: torch.Tensor, problem: Problem) -> torch.Tensor:
    """Adds up the gradients of the query heads that share a key head."""
    if problem.group_size == 1:
        return grad
    groups = grad.unflatten(problem.heads_dim, (-1, problem.group_size))
    return groups.sum(problem.heads_dim + 1, dtype=torch.float32).to(grad.dtype)


def backward(
    problem: Problem,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    output: torch.Tensor,
    log_sums: torch.Tensor,
    output_grad: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    config = select_config(query, mask)
    head_size, tma = problem.head_size, config.tma
    ungrouped = list(key.shape)
    ungrouped[problem.heads_dim] = problem.heads_per_batch
    grads = [query.new_empty(shape) for shape in (query.shape, ungrouped, ungrouped)]
    query, key, value, output, output_grad, query_grad, key_grad, value_grad = map(
        problem.as_rows, (query, key, value, output, output_grad, *grads)
    )

    tiling = config.query_gradient
    tiles = log_sums.shape[1] // tiling.queries
    baselines = torch.empty_like(log_sums)
    flash_attention_query_gradient[(problem.heads * tiles,)](
        tiled(query, tiling.queries, head_size, tma),
        tiled(key, tiling.keys, head_size, tma),
        tiled(value, tiling.keys, head_size, tma),
        tiled(output, tiling.queries, head_size, tma),
        tiled(output_grad, tiling.queries, head_size, tma),
        tiled(query_grad, tiling.queries, head_size, tma),
        log_sums,
        baselines,
        **mask_arguments(problem, mask, tiles, tiling.queries, transposed=False),
        **size_arguments(problem, query, key, config, tiling),
    )

    tiling = config.key_value_gradient
    tiles = ceil_div(key.shape[1], tiling.keys)
    flash_attention_key_value_gradient[(problem.heads * tiles,)](
        tiled(query, tiling.queries, head_size, tma),
        tiled(key, tiling.keys, head_size, tma),
        tiled(value, tiling.keys, head_size, tma),
        tiled(output_grad, tiling.queries, head_size, tma),
        tiled(key_grad, tiling.keys, head_size, tma),
        tiled(value_grad, tiling.keys, head_size, tma),
        log_sums,
        baselines,
        **mask_arguments(problem, mask, tiles, tiling.keys, transposed=True),
        **size_arguments(problem, query, key, config, tiling),
    )
    return grads[0], _sum_groups(grads[1], problem), _sum_groups(grads[2], problem)
