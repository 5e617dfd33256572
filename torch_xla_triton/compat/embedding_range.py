"""XLA's gather clamps its indices, so torch_xla 2.9 gives an unknown token the last token's row.

CUDA stops the program. A graph cannot, so such a row is NaN here, and spoils what follows from it.
"""

from collections.abc import Callable
from typing import Any

import torch


def embedding(
    kernel: Callable[..., Any], weight: torch.Tensor, indices: torch.Tensor, *args: Any
) -> torch.Tensor:
    rows = kernel(weight, indices, *args)
    if not (rows.is_floating_point() and indices.device == rows.device):
        return rows
    is_unknown = (indices < 0) | (indices >= weight.shape[0])
    return rows.masked_fill(torch.unsqueeze_copy(is_unknown, -1), torch.nan)
