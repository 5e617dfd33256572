"""torch_xla 2.9's `nll_loss`, and so `cross_entropy`, crashes the process on a single sample.

It also says that the targets' total weight is 1, which a decomposed gradient would divide by.
And it counts classes in the targets' dtype, which uint8 is too narrow for.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.nodes import as_node
from torch_xla_triton.tensors import storage


def _as_batch(scores: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if scores.dim() == 1:
        scores, target = torch.unsqueeze_copy(scores, 0), torch.view_copy(target, [1])
    if scores.dim() < 2:
        raise RuntimeError("nll_loss needs scores with at least one dimension.")
    return scores, target.long()


@as_node
def _total_weight(target: torch.Tensor, weight: torch.Tensor | None, ignored: int) -> torch.Tensor:
    counts = target != ignored
    return (counts if weight is None else weight.take(target).where(counts, 0)).sum()


def forward(
    kernel: Callable[..., Any],
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, target = _as_batch(scores, target)
    loss = kernel(batch, target, weight, reduction, ignored)[0]
    if scores.dim() == 1:
        loss = torch.view_copy(loss, [])
    if loss.dim():
        return loss, loss.new_zeros(())
    return loss, storage.unwrap(_total_weight(target, weight, ignored)).to(loss.dtype)


def backward(
    kernel: Callable[..., Any],
    grad: torch.Tensor,
    scores: torch.Tensor,
    target: torch.Tensor,
    *rest: Any,
) -> torch.Tensor:
    gradient = kernel(grad, *_as_batch(scores, target), *rest)
    return torch.view_copy(gradient, scores.shape) if scores.dim() == 1 else gradient
