"""torch_xla 2.9's `nll_loss`, and so `cross_entropy`, crashes the process on a single sample.

It also says that the targets' total weight is 1, which a decomposed gradient would divide by.
And it counts classes in the targets' dtype, which uint8 is too narrow for.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.tensors import storage
from torch_xla_triton.tracing.nodes import as_node


def of_one_sample(scores: torch.Tensor, target: torch.Tensor, *options: Any) -> Any:
    if scores.dim() != 1:
        return NotImplemented
    return torch.ops.aten.nll_loss(scores[None], target.reshape(1), *options).reshape(())


@as_node
def _total_weight(target: torch.Tensor, weight: torch.Tensor | None, ignored: int) -> torch.Tensor:
    counts = target != ignored
    return (counts if weight is None else weight.take(target).where(counts, 0)).sum()


def with_total_weight(
    kernel: Callable[..., Any],
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    target = target.long()
    loss = kernel(scores, target, weight, reduction, ignored)[0]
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
    return kernel(grad, scores, target.long(), *rest)
