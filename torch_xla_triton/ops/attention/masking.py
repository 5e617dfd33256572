"""Which keys a query may see. Hidden scores become minus infinity."""

import torch
import triton
import triton.language as tl


def broadcast_strides(mask: torch.Tensor | None) -> list[int]:
    """A 4-D mask's strides, with 0 along the dimensions that broadcast."""
    if mask is None:
        return [0, 0, 0, 0]
    return [0 if mask.shape[dim] == 1 else mask.stride(dim) for dim in range(4)]


@triton.jit
def key_range(
    query_start: tl.tensor,
    key_length: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the key tiles that need `hide_edge` begin, and where the visible keys end."""
    edge = key_length // KEYS * KEYS
    end = key_length
    if CAUSAL:
        edge = tl.minimum(edge, query_start // KEYS * KEYS)
        end = tl.minimum(end, query_start + QUERIES)
    return edge, end


@triton.jit
def hide_edge(
    scores: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    key_length: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """Hides the keys past the end of the sequence and, if causal, past the query."""
    last_key = key_length - 1
    if CAUSAL:
        last_key = tl.minimum(queries, last_key)
    return tl.where(keys <= last_key, scores, float("-inf"))


@triton.jit
def head_mask(
    mask: tl.tensor,
    head: tl.tensor,
    heads_per_batch: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
) -> tl.tensor:
    head = head.to(tl.int64)
    return mask + head // heads_per_batch * batch_stride + head % heads_per_batch * head_stride


@triton.jit
def hide_masked(
    scores: tl.tensor,
    mask: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    query_length: tl.tensor,
    key_length: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    PER_QUERY: tl.constexpr,
) -> tl.tensor:
    """Hides what one head's boolean mask forbids. A padding mask loads one row, not a tile."""
    pointers = mask + keys.to(tl.int64) * key_stride
    in_bounds = keys < key_length
    if PER_QUERY:
        pointers = pointers + queries.to(tl.int64) * query_stride
        in_bounds = in_bounds & (queries < query_length)
    return tl.where(tl.load(pointers, in_bounds, other=False), scores, float("-inf"))
