"""The backward pass: one kernel for the queries' gradient, then one for the keys' and values'.

The first also adds up the gradients of captured tensors. Only those use atomics.
"""

import torch
import triton
import triton.language as tl

from torch_xla_triton.ops.attention.flex.arguments import TiledCall
from torch_xla_triton.ops.attention.flex.elements import Array
from torch_xla_triton.ops.attention.flex.problem import Inputs, Settings
from torch_xla_triton.ops.attention.flex.walking import (
    begin_walk,
    first_column,
    hide_overrun,
    locate_heads,
    scores_of,
)
from torch_xla_triton.ops.attention.scores import LOG2_E
from torch_xla_triton.ops.attention.tiles import load_tile, locate_head, program_tile, store_tile
from torch_xla_triton.ops.library import ceil_div, wide


@triton.jit
def _through_score_mod(
    upstream: tl.tensor,
    given: tl.tensor,
    scores: tl.tensor,
    positions: tl.tuple,
    captured: tl.tuple,
    SCORE_GRADIENT: tl.constexpr,
) -> tl.tensor:
    """The gradient of the scores that the mod was `given`."""
    if SCORE_GRADIENT is not None:
        batch, head, queries, keys = positions
        grad = SCORE_GRADIENT(given, batch, head, queries, keys, captured, upstream)
        # The derivative at a hidden score may be infinite, or not a number.
        upstream = tl.where(scores == float("-inf"), 0.0, grad)
    return upstream


@triton.jit
def flex_attention_query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    output_grad: tl.tensor,
    query_grad: tl.tensor,
    captured_grads: tl.tuple,
    log_sums: tl.tensor,
    log_sums_grad: tl.tensor,
    baselines: tl.tensor,
    scale: tl.tensor,
    sizes: tl.tuple,
    walk: tl.tuple,
    captured: tl.tuple,
    SCORE_MOD: tl.constexpr,
    MASK_MOD: tl.constexpr,
    SCORE_GRADIENT: tl.constexpr,
    CAPTURED_GRADIENTS: tl.constexpr,
) -> None:
    """Also writes `baselines`: what each query subtracts from its weights' gradients."""
    tiles = tl.cdiv(sizes.query_length, sizes.QUERIES)
    head, rank = program_tile(tiles)
    start = (tiles - 1 - rank) * sizes.QUERIES
    query_place, key_place = locate_heads(head, sizes)
    rows = start + tl.arange(0, sizes.QUERIES)
    queries, is_row = rows[:, None], rows < sizes.query_length
    batch, own_head = head // sizes.heads_per_batch, head % sizes.heads_per_batch

    statistics = head.to(tl.int64) * sizes.query_length + rows
    log_sum = tl.load(log_sums + statistics, is_row, 0.0)
    q = load_tile(query, query_place, start, sizes.QUERIES, sizes)
    out = load_tile(output, query_place, start, sizes.QUERIES, sizes)
    out_grad = load_tile(output_grad, query_place, start, sizes.QUERIES, sizes)
    baseline = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), 1)
    if log_sums_grad is not None:
        baseline -= tl.load(log_sums_grad + statistics, is_row, 0.0) * LOG2_E
    tl.store(baselines + statistics, baseline, is_row)

    q_grad = tl.zeros([sizes.QUERIES, sizes.HEAD_SIZE], tl.float32)
    row, partial_steps, steps = begin_walk(batch, own_head, start, walk)
    key_start = first_column(tl.zeros([], tl.int32), row, partial_steps, steps, walk)
    for step in range(steps):
        k = load_tile(key, key_place, key_start, sizes.KEYS, sizes)
        v = load_tile(value, key_place, key_start, sizes.KEYS, sizes)
        keys = (key_start + tl.arange(0, sizes.KEYS))[None, :]
        products = tl.dot(q, k.T, input_precision=sizes.PRECISION)
        positions = (batch, own_head, queries, keys)
        scores = scores_of(
            products, positions, step < partial_steps, scale, captured, SCORE_MOD, MASK_MOD
        )
        scores = hide_overrun(scores, keys, key_start, walk)
        weights_grad = tl.dot(out_grad, v.T, input_precision=sizes.PRECISION)
        grad = tl.exp2(scores - log_sum[:, None]) * (weights_grad - baseline[:, None])
        given = products * scale
        # This comes before the atomics, so that Triton can merge the loads of all three functions.
        given_grad = _through_score_mod(grad, given, scores, positions, captured, SCORE_GRADIENT)
        if CAPTURED_GRADIENTS is not None:
            is_shown = (scores != float("-inf")) & is_row[:, None]
            CAPTURED_GRADIENTS(
                given, batch, own_head, queries, keys, captured, grad, is_shown, captured_grads
            )
        q_grad = tl.dot(given_grad.to(k.dtype), k, q_grad, input_precision=sizes.PRECISION)
        key_start = first_column(step + 1, row, partial_steps, steps, walk)

    store_tile(query_grad, query_place, start, (q_grad * scale).to(q.dtype), sizes)


@triton.jit
def flex_attention_key_value_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output_grad: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    log_sums: tl.tensor,
    baselines: tl.tensor,
    grad_heads_per_row: tl.tensor,
    scale: tl.tensor,
    sizes: tl.tuple,
    walk: tl.tuple,
    captured: tl.tuple,
    SCORE_MOD: tl.constexpr,
    MASK_MOD: tl.constexpr,
    SCORE_GRADIENT: tl.constexpr,
) -> None:
    """Writes one gradient for each query head. Scores are transposed here: a row is a key."""
    head, tile = program_tile(tl.cdiv(sizes.key_length, sizes.KEYS))
    start = tile * sizes.KEYS
    query_place, key_place = locate_heads(head, sizes)
    keys = (start + tl.arange(0, sizes.KEYS))[:, None]
    batch, own_head = head // sizes.heads_per_batch, head % sizes.heads_per_batch
    log_sums += head.to(tl.int64) * sizes.query_length
    baselines += head.to(tl.int64) * sizes.query_length

    k = load_tile(key, key_place, start, sizes.KEYS, sizes)
    v = load_tile(value, key_place, start, sizes.KEYS, sizes)
    k_grad = tl.zeros([sizes.KEYS, sizes.HEAD_SIZE], tl.float32)
    v_grad = tl.zeros([sizes.KEYS, sizes.HEAD_SIZE], tl.float32)

    row, partial_steps, steps = begin_walk(batch, own_head, start, walk)
    query_start = first_column(tl.zeros([], tl.int32), row, partial_steps, steps, walk)
    for step in range(steps):
        columns = query_start + tl.arange(0, sizes.QUERIES)
        queries = columns[None, :]
        q = load_tile(query, query_place, query_start, sizes.QUERIES, sizes)
        out_grad = load_tile(output_grad, query_place, query_start, sizes.QUERIES, sizes)
        log_sum = tl.load(log_sums + columns, columns < sizes.query_length, 0.0)
        baseline = tl.load(baselines + columns, columns < sizes.query_length, 0.0)
        products = tl.dot(k, q.T, input_precision=sizes.PRECISION)
        positions = (batch, own_head, queries, keys)
        scores = scores_of(
            products, positions, step < partial_steps, scale, captured, SCORE_MOD, MASK_MOD
        )
        scores = hide_overrun(scores, queries, query_start, walk)
        weights_grad = tl.dot(v, out_grad.T, input_precision=sizes.PRECISION)
        weights = tl.exp2(scores - log_sum[None, :])
        v_grad = tl.dot(weights.to(q.dtype), out_grad, v_grad, input_precision=sizes.PRECISION)
        grad = weights * (weights_grad - baseline[None, :])
        given = products * scale
        grad = _through_score_mod(grad, given, scores, positions, captured, SCORE_GRADIENT)
        k_grad = tl.dot(grad.to(q.dtype), q, k_grad, input_precision=sizes.PRECISION)
        query_start = first_column(step + 1, row, partial_steps, steps, walk)

    grad_place = locate_head(head, grad_heads_per_row, sizes.key_length, sizes)
    store_tile(key_grad, grad_place, start, (k_grad * scale).to(k.dtype), sizes)
    store_tile(value_grad, grad_place, start, v_grad.to(v.dtype), sizes)


def backward(
    inputs: Inputs,
    settings: Settings,
    output: torch.Tensor,
    log_sums: torch.Tensor,
    output_grad: torch.Tensor,
    log_sums_grad: torch.Tensor | None,
) -> list[torch.Tensor]:
    """The gradients of the queries, the keys, the values and the tensors of `Mods.learned`."""
    call = TiledCall(inputs, settings)
    output, output_grad = (
        call.laid_out(tensor, settings.query_heads_last) for tensor in (output, output_grad)
    )
    # A query that sees no key has no weights, whatever finite number this is.
    log_sums = torch.where(log_sums == -torch.inf, 0, log_sums).contiguous()
    baselines = torch.empty_like(log_sums)
    batch, heads = inputs.query.shape[:2]
    inner = (call.key_length, heads) if settings.key_heads_last else (heads, call.key_length)
    key_grad, value_grad = (output.new_empty(batch, *inner, call.head_size) for _ in range(2))
    query_grad = output.new_empty(output.shape)
    learned = [inputs.captured[position] for position in settings.mods.learned]
    sums = [tensor.new_zeros(tensor.shape, dtype=wide(tensor).dtype) for tensor in learned]

    tiling = call.fitted(call.config.query_gradient)
    flex_attention_query_gradient[(call.heads * ceil_div(call.query_length, tiling.queries),)](
        call.by_queries(call.query, tiling),
        call.by_keys(call.key, tiling),
        call.by_keys(call.value, tiling),
        *(call.by_queries(tensor, tiling) for tensor in (output, output_grad, query_grad)),
        tuple(map(Array.of, sums)) or None,
        log_sums,
        None if log_sums_grad is None else log_sums_grad.contiguous(),
        baselines,
        **call.common_arguments(tiling),
        SCORE_GRADIENT=call.functions.score_gradient,
        CAPTURED_GRADIENTS=call.functions.captured_gradients,
    )
    tiling = call.fitted(call.config.key_value_gradient)
    flex_attention_key_value_gradient[(call.heads * ceil_div(call.key_length, tiling.keys),)](
        call.by_queries(call.query, tiling),
        call.by_keys(call.key, tiling),
        call.by_keys(call.value, tiling),
        call.by_queries(output_grad, tiling),
        call.by_keys(key_grad, tiling),
        call.by_keys(value_grad, tiling),
        log_sums,
        baselines,
        heads if settings.key_heads_last else 1,
        **call.common_arguments(tiling, keys_first=True),
        SCORE_GRADIENT=call.functions.score_gradient,
    )

    def summed(grad: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """Adds up the gradients of the query heads that share a key head."""
        grad = call.as_given(grad, settings.key_heads_last, source.shape[3])
        groups = grad.unflatten(1, (source.shape[1], -1))
        return groups.sum_to_size(source.unsqueeze(2).shape).squeeze(2)

    return [
        call.as_given(query_grad, settings.query_heads_last, inputs.query.shape[3]),
        summed(key_grad, inputs.key),
        summed(value_grad, inputs.value),
        *(total.to(tensor.dtype) for total, tensor in zip(sums, learned, strict=True)),
    ]
