"""The forward pass for a few queries, as against a cache.

Its time is that of reading the keys and values. So all the queries that share a key head are the
rows of one tile, and a long cache is split among programs, whose results are then merged.
"""

import functools

import torch
import triton
import triton.language as tl

from torch_xla_triton.ops.attention import masking
from torch_xla_triton.ops.attention.arguments import Table
from torch_xla_triton.ops.attention.forward import NO_PEAK
from torch_xla_triton.ops.attention.problem import Inputs, Outputs, Settings
from torch_xla_triton.ops.attention.scores import LOG2_E, tanh
from torch_xla_triton.ops.library import ceil_div, multiprocessors

_MAX_QUERIES = 16
_MAX_ROWS = 64
# Merging costs a kernel of its own, which fewer keys for each program would not repay.
_MIN_SPLIT = 512
# The most that a tile of keys takes of shared memory, and of registers for its scores.
_TILE_BYTES, _TILE_SCORES = 32 << 10, 4096


@triton.jit
def flash_attention_decoding(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    bias: tl.tuple,
    output: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    key_length: tl.tensor,
    split_length: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    key_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    is_row = rows < GROUP_SIZE * QUERIES
    positions = key_head * GROUP_SIZE * QUERIES + rows
    is_key_column, is_value_column = columns < KEY_SIZE, columns < VALUE_SIZE
    q = tl.load(query + positions[:, None] * KEY_SIZE + columns, is_row[:, None] & is_key_column, 0)
    if bias is not None:
        heads = key_head % KEY_HEADS * GROUP_SIZE + rows // QUERIES
        bias_rows = bias.start + key_head // KEY_HEADS * bias.batch_stride
        bias_rows += heads * bias.head_stride + rows % QUERIES * bias.row_stride

    weighted = tl.zeros([ROWS, COLUMNS], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.full([ROWS], NO_PEAK, tl.float32)
    end = tl.minimum((split + 1) * split_length, key_length)
    for start in range(split * split_length, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        is_seen = keys < end
        added = tl.where(is_seen, 0.0, float("-inf"))[None, :]
        if bias is not None:
            inside = is_row[:, None] & is_seen[None, :]
            added = tl.load(bias_rows[:, None] + keys[None, :], inside, float("-inf"))
            # Slots that no query sees are not read, so they cost nothing and may hold anything.
            is_seen = tl.max(added, 0) > float("-inf")
        slots = (key_head * key_length + keys)[:, None]
        k = tl.load(key + slots * KEY_SIZE + columns, is_seen[:, None] & is_key_column, 0)
        v = tl.load(value + slots * VALUE_SIZE + columns, is_seen[:, None] & is_value_column, 0)
        # Rounded as the backward pass will round them.
        scores, factor = tl.dot(q, k.T), scale * LOG2_E
        if softcap is not None:
            scores, factor = tanh(scores * (scale / softcap)), softcap * LOG2_E
        scores = scores * factor + added
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])

    total = tl.where(total == 0, 1.0, total)
    positions += split * tl.num_programs(0) * GROUP_SIZE * QUERIES
    tl.store(peaks + positions, peak, is_row)
    tl.store(totals + positions, total, is_row)
    results = output + positions[:, None] * VALUE_SIZE + columns
    tl.store(results, weighted / total[:, None], is_row[:, None] & is_value_column)


def applies(inputs: Inputs, settings: Settings) -> bool:
    queries = inputs.query.shape[settings.length_dim]
    group_size = inputs.query.shape[settings.heads_dim] // inputs.key.shape[settings.heads_dim]
    return (
        queries <= _MAX_QUERIES
        and queries * group_size <= _MAX_ROWS
        and not settings.dropout
        and inputs.sequence_ids is None
    )


def _one_bias(inputs: Inputs, settings: Settings, queries: int, keys: int) -> torch.Tensor | None:
    """With so few queries, everything that hides a key fits in one table."""
    masks = [] if inputs.mask is None else [inputs.mask]
    if settings.causal or settings.window:
        masks.append(masking.by_position(queries, keys, settings, inputs.query.device)[None, None])
    bias = None if inputs.bias is None else masking.base_2_bias(inputs.bias)
    if not masks:
        return bias
    shown = functools.reduce(torch.logical_and, masks)
    return torch.where(
        shown, shown.new_zeros((), dtype=torch.float32) if bias is None else bias, -torch.inf
    )


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    query, key, value = (
        (tensor.transpose(1, 2) if settings.heads_last else tensor).contiguous()
        for tensor in inputs[:3]
    )
    batch, heads, queries, key_size = query.shape
    _, key_heads, keys, value_size = value.shape
    columns = max(16, triton.next_power_of_2(max(key_size, value_size)))
    step = 64 if columns <= 128 else 32
    wanted_splits = ceil_div(2 * multiprocessors(), batch * key_heads)
    split_length = max(_MIN_SPLIT, ceil_div(keys, wanted_splits * step) * step)
    splits = ceil_div(keys, split_length)
    rows, stages = max(16, triton.next_power_of_2(heads // key_heads * queries)), 2
    if batch * key_heads * splits <= multiprocessors():
        # The GPU is not full, so each turn of the loop costs a wait for memory. Take fewer.
        most = min(_TILE_BYTES // (columns * key.element_size()), _TILE_SCORES // rows)
        step, stages = max(step, min(most, triton.next_power_of_2(keys))), 1
    is_final = splits == 1 and inputs.sinks is None

    peaks = query.new_empty((splits, batch, heads, queries), dtype=torch.float32)
    totals = torch.empty_like(peaks)
    parts = (query if is_final else peaks).new_empty((*peaks.shape, value_size))
    bias = Table.of(_one_bias(inputs, settings, queries, keys))
    flash_attention_decoding[(batch * key_heads, splits)](
        *(query, key, value, bias, parts, peaks, totals),
        *(keys, split_length, settings.scale, settings.softcap),
        *(key_heads, heads // key_heads, queries, key_size, value_size),
        ROWS=rows,
        COLUMNS=columns,
        KEYS=step,
        num_stages=stages,
    )

    output, peak, total = parts[0], peaks[0], totals[0]
    if not is_final:
        peak = peaks.amax(0)
        if inputs.sinks is not None:
            sinks = inputs.sinks.float()[:, None] * masking.LOG2_E
            peak = torch.maximum(peak, sinks)
        shares = totals * torch.exp2(peaks - peak)
        total = shares.sum(0) if inputs.sinks is None else shares.sum(0) + torch.exp2(sinks - peak)
        output = (parts * (shares / total)[..., None]).sum(0).to(query.dtype)
    log_sums = peak + total.log2() if inputs.bias is None else torch.cat([peak, total.log2()], 2)
    return Outputs(output.transpose(1, 2) if settings.heads_last else output, log_sums)
