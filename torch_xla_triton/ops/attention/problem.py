"""What the three kernels have in common: the sizes of one call, as kernel arguments."""

from typing import Any, NamedTuple

import torch

from torch_xla_triton.ops.attention.configs import LARGEST_TILE, Config, Tiling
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
    # Whether tensors are [batch, length, heads, head size], not [batch, heads, length, head size].
    heads_last: bool

    @property
    def heads(self) -> int:
        return self.batch * self.heads_per_batch

    @property
    def heads_dim(self) -> int:
        return 2 if self.heads_last else 1

    def as_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """The view of a contiguous tensor that the kernels take: [outer, length, columns]."""
        first, second, third, head_size = tensor.shape
        # contiguous() leaves any stride on a dimension of size 1, and TMA checks them all.
        flat = tensor.view(-1)
        if self.heads_last:
            return flat.view(first, second, third * head_size)
        return flat.view(first * second, third, head_size)


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def padded(length: int) -> int:
    return ceil_div(length, LARGEST_TILE) * LARGEST_TILE


def mask_arguments(
    problem: Problem, mask: torch.Tensor | None, tiles: int, rows: int, transposed: bool
) -> dict[str, Any]:
    """For a kernel whose programs each own `rows` queries or, if `transposed`, keys."""
    spans = None
    if mask is not None and varies_by_query(mask):
        mask = mask.transpose(2, 3) if transposed else mask
        # Whole tiles load as wide vectors, with no bounds checks.
        extra_rows, extra_columns = (padded(size) - size for size in mask.shape[2:])
        mask = torch.nn.functional.pad(mask, (0, extra_columns, 0, extra_rows)).contiguous()
        spans = visible_spans(mask, problem.batch, problem.heads_per_batch, tiles, rows)
    return {
        "mask": mask,
        "mask_batch_stride": broadcast_stride(mask, 0),
        "mask_head_stride": broadcast_stride(mask, 1),
        "mask_row_stride": broadcast_stride(mask, 2),
        "spans": spans,
    }


def size_arguments(
    problem: Problem, query: torch.Tensor, key: torch.Tensor, config: Config, tiling: Tiling
) -> dict[str, Any]:
    return {
        "scale": problem.scale,
        "query_length": query.shape[1],
        "key_length": key.shape[1],
        "padded_length": padded(query.shape[1]),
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
    }
