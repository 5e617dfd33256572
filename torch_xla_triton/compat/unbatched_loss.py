"""torch_xla 2.9's `nll_loss`, and so `cross_entropy`, crashes the process on a single sample."""

from typing import Any

import torch


def nll_loss(scores: torch.Tensor, target: torch.Tensor, *options: Any) -> Any:
    if scores.dim() != 1:
        return NotImplemented
    return torch.ops.aten.nll_loss(scores[None], target.reshape(1), *options).reshape(())
