"""What the three kernels have in common: the sizes of one call, as kernel arguments."""

from typing import Any, NamedTuple

import torch

from torch_xla_triton.ops.attention.configs import QUERY_PADDING, Config, Tiling
from torch_xla_triton.ops.attention.masking import broadcast_stride, varies_by_query, visible_spans

# Specializing on these would compile more variants and gain nothing.
UNSPECIALIZED = ["heads_per_batch", "group_size", "query_heads_per_row", "key_heads_per_row"]


class Problem(NamedTuple):
    batch: int
    heads_per_batch: int
    group_size: int  # Query heads for each key head.
    head_size: int
    causal: bool
    scale: float

    @property
    def heads(self) -> int:
        return self.batch * self.heads_per_batch


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def padded_length(query: torch.Tensor) -> int:
    return ceil_div(query.shape[1], QUERY_PADDING) * QUERY_PADDING


def mask_arguments(
    problem: Problem, mask: torch.Tensor | None, tiles: int, rows: int, transposed: bool
) -> dict[str, Any]:
    """For a kernel whose programs each own `rows` queries or, if `transposed`, keys."""
    spans = None
    if mask is not None and varies_by_query(mask):
        mask = mask.transpose(2, 3).contiguous() if transposed else mask
        spans = visible_spans(mask, problem.batch, problem.heads_per_batch, tiles, rows)
    return {
        "mask": mask,
        "mask_batch_stride": broadcast_stride(mask, 0),
        "mask_head_stride": broadcast_stride(mask, 1),
        "spans": spans,
    }


def size_arguments(
    problem: Problem, query: torch.Tensor, key: torch.Tensor, config: Config, tiling: Tiling
) -> dict[str, Any]:
    return {
        "scale": problem.scale,
        "query_length": query.shape[1],
        "key_length": key.shape[1],
        "padded_length": padded_length(query),
        "heads_per_batch": problem.heads_per_batch,
        "group_size": problem.group_size,
        "query_heads_per_row": query.shape[2] // problem.head_size,
        "key_heads_per_row": key.shape[2] // problem.head_size,
        "HEAD_SIZE": problem.head_size,
        "CAUSAL": problem.causal,
        "TMA": config.tma,
        "QUERIES": tiling.queries,
        "KEYS": tiling.keys,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        "maxnreg": tiling.registers,
    }
