"""The backward pass: one kernel for the queries' gradient, then one for the keys' and values'.

Both recompute the softmax from the forward pass's logarithms. Only the gradient of a bias is added
up with atomics, so the others are the same on every run. In deterministic mode that one is too.
"""

import torch
import triton
import triton.language as tl

from torch_xla_triton.ops.attention import masking
from torch_xla_triton.ops.attention.arguments import Table, TiledCall, pad_to_tiles, padded
from torch_xla_triton.ops.attention.problem import Gradients, Inputs, Outputs, Settings
from torch_xla_triton.ops.attention.scores import (
    drop,
    scores_of,
    through_softcap,
    tile_of,
    visible_columns,
)
from torch_xla_triton.ops.attention.tiles import (
    load_tile,
    locate_head,
    locate_heads,
    program_tile,
    store_tile,
)
from torch_xla_triton.ops.library import ceil_div


@triton.jit
def _less_baseline(weights_grad: tl.tensor, baseline: tl.tensor, rules: tl.tuple) -> tl.tensor:
    if rules.key_bits is not None:
        weights_grad *= rules.kept_scale
    return weights_grad - baseline


@triton.jit
def flash_attention_query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    output_grad: tl.tensor,
    query_grad: tl.tensor,
    bias_grad: tl.tuple,
    log_sums: tl.tensor,
    log_rests: tl.tensor,
    baselines: tl.tensor,
    sizes: tl.tuple,
    rules: tl.tuple,
) -> None:
    """Also writes `baselines`: each query's mean, under its softmax, of its weights' gradients."""
    tiles = sizes.padded_length // sizes.QUERIES
    head, rank = program_tile(tiles)
    tile = tiles - 1 - rank
    start = tile * sizes.QUERIES
    queries = start + tl.arange(0, sizes.QUERIES)
    query_place, key_place = locate_heads(head, sizes)

    statistics = head.to(tl.int64) * sizes.padded_length + queries
    log_sum = tl.load(log_sums + statistics)
    if log_rests is not None:
        log_rest = tl.load(log_rests + statistics)
    q = load_tile(query, query_place, start, sizes.QUERIES, sizes)
    out = load_tile(output, query_place, start, sizes.QUERIES, sizes)
    out_grad = load_tile(output_grad, query_place, start, sizes.QUERIES, sizes)
    baseline = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), 1)
    tl.store(baselines + statistics, baseline)

    q_grad = tl.zeros([sizes.QUERIES, sizes.HEAD_SIZE], tl.float32)
    begin, end = visible_columns(head, tile, sizes, rules)
    for key_start in range(begin, end, sizes.KEYS):
        k = load_tile(key, key_place, key_start, sizes.KEYS, sizes)
        v = load_tile(value, key_place, key_start, sizes.KEYS, sizes)
        products = tl.dot(q, k.T)
        scores = scores_of(products, head, start, key_start, sizes, rules)
        weights_grad = drop(tl.dot(out_grad, v.T), head, start, key_start, sizes, rules)
        exponents = scores - log_sum[:, None]
        if log_rests is not None:
            exponents -= log_rest[:, None]
        weights = tl.exp2(exponents)
        scores_grad = weights * _less_baseline(weights_grad, baseline[:, None], rules)
        if bias_grad is not None:
            keys = key_start + tl.arange(0, sizes.KEYS)
            tl.atomic_add(
                tile_of(bias_grad, head, queries, keys, sizes), scores_grad, sem="relaxed"
            )
        q_grad = tl.dot(through_softcap(scores_grad, products, rules).to(k.dtype), k, q_grad)

    store_tile(query_grad, query_place, start, (q_grad * rules.scale).to(q.dtype), sizes)


@triton.jit
def flash_attention_key_value_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output_grad: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    log_sums: tl.tensor,
    log_rests: tl.tensor,
    baselines: tl.tensor,
    sizes: tl.tuple,
    rules: tl.tuple,
) -> None:
    """Writes one gradient for each query head. Scores are transposed here: a row is a key."""
    head, tile = program_tile(tl.cdiv(sizes.key_length, sizes.KEYS))
    start = tile * sizes.KEYS
    query_place, key_place = locate_heads(head, sizes)
    log_sums += head.to(tl.int64) * sizes.padded_length
    if log_rests is not None:
        log_rests += head.to(tl.int64) * sizes.padded_length
    baselines += head.to(tl.int64) * sizes.padded_length

    k = load_tile(key, key_place, start, sizes.KEYS, sizes)
    v = load_tile(value, key_place, start, sizes.KEYS, sizes)
    k_grad = tl.zeros([sizes.KEYS, sizes.HEAD_SIZE], tl.float32)
    v_grad = tl.zeros([sizes.KEYS, sizes.HEAD_SIZE], tl.float32)

    begin, end = visible_columns(head, tile, sizes, rules)
    for query_start in range(begin, end, sizes.QUERIES):
        queries = query_start + tl.arange(0, sizes.QUERIES)
        q = load_tile(query, query_place, query_start, sizes.QUERIES, sizes)
        out_grad = load_tile(output_grad, query_place, query_start, sizes.QUERIES, sizes)
        log_sum = tl.load(log_sums + queries)
        baseline = tl.load(baselines + queries)
        products = tl.dot(k, q.T)
        scores = scores_of(products, head, query_start, start, sizes, rules)
        weights_grad = drop(tl.dot(v, out_grad.T), head, query_start, start, sizes, rules)
        exponents = scores - log_sum[None, :]
        if log_rests is not None:
            exponents -= tl.load(log_rests + queries)[None, :]
        weights = tl.exp2(exponents)
        kept = drop(weights, head, query_start, start, sizes, rules)
        v_grad = tl.dot(kept.to(q.dtype), out_grad, v_grad)
        scores_grad = weights * _less_baseline(weights_grad, baseline[None, :], rules)
        k_grad = tl.dot(through_softcap(scores_grad, products, rules).to(q.dtype), q, k_grad)

    grad_place = locate_head(head, sizes.query_heads_per_row, sizes.key_length, sizes)
    store_tile(key_grad, grad_place, start, (k_grad * rules.scale).to(k.dtype), sizes)
    store_tile(value_grad, grad_place, start, (v_grad * rules.kept_scale).to(v.dtype), sizes)


def backward(
    inputs: Inputs, settings: Settings, outputs: Outputs, output_grad: torch.Tensor
) -> Gradients:
    call = TiledCall(inputs, settings)
    output, output_grad = call.widened(outputs.output), call.widened(output_grad)
    log_sums, log_rests = outputs.log_sums, None
    if inputs.bias is not None:
        log_sums, log_rests = log_sums.chunk(2, 2)
        log_rests = pad_to_tiles(log_rests).contiguous()
    # Queries past the end have no gradient, and this gives them no weights either.
    log_sums = pad_to_tiles(log_sums, 1, torch.inf).contiguous()
    baselines = torch.empty_like(log_sums)
    ungrouped = list(call.key.shape)
    ungrouped[settings.heads_dim] = call.heads_per_batch
    query_grad, key_grad, value_grad = map(output.new_empty, (output.shape, ungrouped, ungrouped))
    bias, bias_grad = inputs.bias, None
    if bias is not None and settings.needs_bias_grad:
        shape = *bias.shape[:2], 1 if bias.shape[2] == 1 else padded(call.query_length)
        if torch.are_deterministic_algorithms_enabled():
            # Each score gets an element of its own, so that no two atomics meet.
            shape = len(inputs.query), call.heads_per_batch, padded(call.query_length)
        bias_grad = log_sums.new_zeros(*shape, padded(call.key_length))

    tiling = call.config.query_gradient
    flash_attention_query_gradient[(call.heads * log_sums.shape[2] // tiling.queries,)](
        call.tiled(call.query, tiling.queries),
        call.tiled(call.key, tiling.keys),
        call.tiled(call.value, tiling.keys),
        *(call.tiled(tensor, tiling.queries) for tensor in (output, output_grad, query_grad)),
        Table.of(bias_grad),
        log_sums,
        log_rests,
        baselines,
        **call.common_arguments(tiling),
    )
    tiling = call.config.key_value_gradient
    flash_attention_key_value_gradient[(call.heads * ceil_div(call.key_length, tiling.keys),)](
        call.tiled(call.query, tiling.queries),
        call.tiled(call.key, tiling.keys),
        call.tiled(call.value, tiling.keys),
        call.tiled(output_grad, tiling.queries),
        call.tiled(key_grad, tiling.keys),
        call.tiled(value_grad, tiling.keys),
        log_sums,
        log_rests,
        baselines,
        **call.common_arguments(tiling, keys_first=True),
    )

    def sum_groups(grad: torch.Tensor, size: int) -> torch.Tensor:
        """Adds up the gradients of the query heads that share a key head."""
        if call.group_size == 1:
            return grad[..., :size]
        groups = grad[..., :size].unflatten(settings.heads_dim, (-1, call.group_size))
        return groups.sum(settings.heads_dim + 1)

    sinks_grad = None
    if inputs.sinks is not None:
        exponents = inputs.sinks.float()[:, None] * masking.LOG2_E - log_sums
        weights = torch.exp2(exponents if log_rests is None else exponents - log_rests)
        sinks_grad = -(weights * baselines).sum((0, 2)).to(inputs.sinks.dtype)
    if bias is not None and bias_grad is not None:
        bias_grad = bias_grad[:, :, : call.query_length, : bias.shape[3]]
        bias_grad = bias_grad.sum_to_size(bias.shape).to(bias.dtype)
    return Gradients(
        query_grad[..., : inputs.query.shape[3]],
        sum_groups(key_grad, inputs.key.shape[3]),
        sum_groups(value_grad, inputs.value.shape[3]),
        bias_grad,
        sinks_grad,
    )
