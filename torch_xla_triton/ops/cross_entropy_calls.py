"""`cross_entropy` of rows against class indices, as language models use it."""

from typing import Any

import torch

from torch_xla_triton.ops import library
from torch_xla_triton.ops.cross_entropy import row_losses

_NONE, _MEAN, _SUM = range(3)


def cross_entropy(
    logits: torch.Tensor,
    targets: torch.Tensor,
    weight: torch.Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    if not (
        logits.dim() == 2
        and logits.numel()
        and logits.is_floating_point()
        and (targets.shape, targets.dtype) == (logits.shape[:1], torch.int64)
        and targets.device == logits.device
        and weight is None
        and not label_smoothing
        and not library.is_under_torch_func()
    ):
        return NotImplemented
    losses, _ = row_losses(logits, targets, ignore_index)
    if reduction == _MEAN:
        losses = losses.sum() / (targets != ignore_index).sum()
    elif reduction == _SUM:
        losses = losses.sum()
    return losses.to(logits.dtype)
