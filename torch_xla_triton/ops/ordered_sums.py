"""Adds rows to a table in a fixed order, for deterministic mode.

XLA's own deterministic scatter sorts every element. This sorts only the rows' indices.
"""

import torch

from torch_xla_triton.nodes import as_node
from torch_xla_triton.xla import xlac


@as_node
def sums_by_index(rows: torch.Tensor, indices: torch.Tensor, count: int) -> torch.Tensor:
    """[count, columns]: for each number below `count`, the sum of the rows with that index."""
    indices, order = indices.sort(stable=True)
    sums, distance = rows.index_select(0, order), 1
    # Each round doubles how many of the earlier rows with its index a row includes.
    while distance < len(indices):
        is_same = (indices[distance:] == indices[:-distance])[:, None]
        added = torch.where(is_same, sums[distance:] + sums[:-distance], sums[distance:])
        # Or XLA would fuse the rounds, and compute each one twice for the next.
        [sums] = xlac.behind_barrier([torch.cat([sums[:distance], added])])
        distance *= 2
    is_last = torch.cat([indices[1:] != indices[:-1], indices.new_ones(1, dtype=torch.bool)])
    ends = (xlac.iota(indices.shape, indices) + 1) * is_last
    # Integers add up to the same in any order.
    ends = ends.new_zeros(count).index_add(0, indices, ends)
    return torch.where(ends[:, None] > 0, sums.index_select(0, (ends - 1).clamp(min=0)), 0)
