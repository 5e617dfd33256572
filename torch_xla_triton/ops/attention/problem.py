"""What the three kernels have in common: the sizes of one call, as kernel arguments."""

from typing import Any, NamedTuple

import torch

from torch_xla_triton.ops.attention.configs import QUERY_PADDING, Config, Tiling
from torch_xla_triton.ops.attention.masking import broadcast_strides

# Specializing on these would compile more variants and gain nothing.
UNSPECIALIZED = ["heads_per_batch", "group_size", "query_heads_per_row", "key_heads_per_row"]


class Problem(NamedTuple):
    batch: int
    heads_per_batch: int
    group_size: int  # Query heads for each key head.
    head_size: int
    causal: bool
    scale: float


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def padded_length(query: torch.Tensor) -> int:
    return ceil_div(query.shape[1], QUERY_PADDING) * QUERY_PADDING


def common_arguments(
    problem: Problem,
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    config: Config,
    tiling: Tiling,
) -> dict[str, Any]:
    batch_stride, head_stride, query_stride, key_stride = broadcast_strides(mask)
    return {
        "mask": mask,
        "mask_batch_stride": batch_stride,
        "mask_head_stride": head_stride,
        "mask_query_stride": query_stride,
        "mask_key_stride": key_stride,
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
        "MASK_PER_QUERY": mask is not None and mask.shape[2] > 1,
        "TMA": config.tma,
        "QUERIES": tiling.queries,
        "KEYS": tiling.keys,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
