"""Which keys a query may see. Hidden scores become minus infinity."""

import torch
import triton
import triton.language as tl


def varies_by_query(mask: torch.Tensor | None) -> bool:
    return mask is not None and mask.shape[2] > 1


def broadcast_stride(mask: torch.Tensor | None, dim: int) -> int:
    return 0 if mask is None or mask.shape[dim] == 1 else mask.stride(dim)


def visible_spans(
    mask: torch.Tensor, batch: int, heads: int, tiles: int, rows: int
) -> torch.Tensor:
    """For each head and tile of rows, the first visible column and the one after the last.

    Kernels walk only that span, so causal, windowed and packed masks cost what they leave visible.
    """
    columns = mask.shape[3]
    visible = mask[:, :, : tiles * rows].unflatten(2, (tiles, rows)).any(3)
    index = torch.arange(columns, dtype=torch.int32, device=mask.device)
    begin = torch.where(visible, index, columns).amin(3)
    end = torch.where(visible, index + 1, 0).amax(3)
    return torch.stack([begin, end], 3).expand(batch, heads, tiles, 2).contiguous()


@triton.jit
def narrow_to_span(
    begin: tl.tensor, end: tl.tensor, spans: tl.tensor, tile: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if spans is not None:
        begin = tl.maximum(begin, tl.load(spans + 2 * tile) // STEP * STEP)
        end = tl.minimum(end, tl.load(spans + 2 * tile + 1))
    return begin, end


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
        last_key = tl.minimum(queries[:, None], last_key)
    return tl.where(keys[None, :] <= last_key, scores, float("-inf"))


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
def padding_bias(mask: tl.tensor, keys: tl.tensor, key_length: tl.tensor) -> tl.tensor:
    """What to add to each key's scores, for a mask that is the same for every query."""
    return tl.where(tl.load(mask + keys, keys < key_length, other=False), 0.0, float("-inf"))


@triton.jit
def hide_masked(
    scores: tl.tensor, mask: tl.tensor, row_stride: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    visible = tl.load(mask + rows[:, None].to(tl.int64) * row_stride + columns[None, :])
    return tl.where(visible, scores, float("-inf"))
