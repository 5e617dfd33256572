"""Loss functions. ops/cross_entropy.py has the fast path of `cross_entropy`."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.dispatch import Stage, declare, override, widening
from torch_xla_triton.nodes import as_node
from torch_xla_triton.tensors import storage

_MEAN = 1

declare("huber_loss_backward mse_loss_backward nll_loss", layout="row_major")
declare("mse_loss smooth_l1_loss", layout="pointwise", promote="common", widen=True)
declare("huber_loss", layout="pointwise")
declare("binary_cross_entropy binary_cross_entropy_backward", layout="like_input")
declare("huber_loss poisson_nll_loss", autocast="float32")
declare("multilabel_margin_loss_forward ctc_loss.IntList ctc_loss.Tensor", autocast="nothing")


@override("binary_cross_entropy", Stage.AUTOCAST, widen=True)
def _refuse_probabilities(*_: Any) -> None:
    """CUDA refuses this loss under autocast, since 16 bits cannot hold its gradient."""
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast, as"
        " on CUDA. Pass the sigmoid's input to binary_cross_entropy_with_logits or"
        " BCEWithLogitsLoss, or call them under torch.autocast(..., enabled=False)."
    )


@override("binary_cross_entropy_with_logits", Stage.REPAIR)
def _loss_of_logits(
    kernel: Callable[..., Any], logits: torch.Tensor, target: torch.Tensor, *args: Any
) -> torch.Tensor:
    """torch_xla computes in 16 bits. The result has the dtype of the target, not of the logits."""
    if not target.is_floating_point():
        raise RuntimeError(f"A binary cross entropy needs a target of floats, not {target.dtype}.")
    return widening.narrowed(kernel(*map(widening.widened, (logits, target, *args))), target.dtype)


@override("smooth_l1_loss_backward", Stage.IMPLEMENT, layout="row_major")
def _smooth_l1_loss_backward(
    grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int, beta: float
) -> torch.Tensor:
    """torch_xla's gradient hides a NaN."""
    wide = torch.promote_types(x.dtype, torch.float32)
    slope = ((x.to(wide) - target.to(wide)) / beta).clamp(-1, 1)
    return (slope * grad / (x.numel() if reduction == _MEAN else 1)).to(x.dtype)


def _as_batch(scores: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """torch_xla counts classes in the targets' dtype, for which uint8 is too narrow."""
    if scores.dim() == 1:
        scores, target = torch.unsqueeze_copy(scores, 0), torch.view_copy(target, [1])
    if scores.dim() < 2:
        raise RuntimeError("nll_loss needs scores with at least one dimension.")
    return scores, target.long()


@as_node
def _total_weight(target: torch.Tensor, weight: torch.Tensor | None, ignored: int) -> torch.Tensor:
    counts = target != ignored
    return (counts if weight is None else weight.take(target).where(counts, 0)).sum()


@override("nll_loss_forward nll_loss2d_forward", Stage.REPAIR, widen=True, layout="row_major")
def _nll_loss(
    kernel: Callable[..., Any],
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """torch_xla ends the process on a single sample. It also says that the targets' total weight
    is 1, which a decomposed gradient would divide by.
    """
    batch, target = _as_batch(scores, target)
    loss = kernel(batch, target, weight, reduction, ignored)[0]
    if scores.dim() == 1:
        loss = torch.view_copy(loss, [])
    if loss.dim():
        return loss, loss.new_zeros(())
    return loss, storage.unwrap(_total_weight(target, weight, ignored)).to(loss.dtype)


@override("nll_loss_backward nll_loss2d_backward", Stage.REPAIR, widen=True, layout="row_major")
def _nll_loss_backward(
    kernel: Callable[..., Any],
    grad: torch.Tensor,
    scores: torch.Tensor,
    target: torch.Tensor,
    *rest: Any,
) -> torch.Tensor:
    """torch_xla ends the process on a single sample."""
    gradient = kernel(grad, *_as_batch(scores, target), *rest)
    return torch.view_copy(gradient, scores.shape) if scores.dim() == 1 else gradient
