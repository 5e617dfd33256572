"""Loss functions. ops/cross_entropy.py has the fast path of `cross_entropy`."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.aten import special_values
from torch_xla_triton.dispatch import (
    Stage,
    declare,
    decompose,
    override,
    take_standard_gradient,
    widening,
)
from torch_xla_triton.nodes import as_node
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

_MEAN = 1

declare("huber_loss_backward mse_loss_backward nll_loss", layout="row_major")
declare("mse_loss smooth_l1_loss", layout="pointwise", promote="common", widen=True)
declare("binary_cross_entropy binary_cross_entropy_backward", layout="like_input")
declare("huber_loss poisson_nll_loss", autocast="float32")
declare("multilabel_margin_loss_forward ctc_loss.IntList ctc_loss.Tensor", autocast="nothing")
decompose("huber_loss_backward", cause="torch_xla would run it on the CPU.")
take_standard_gradient("kl_div")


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


@override("huber_loss", Stage.IMPLEMENT, layout="pointwise")
def _huber_loss(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """torch_xla has no kernel. PyTorch's result has the input's dtype, whatever the target's."""
    return dispatch.decomposition("huber_loss")(x, *args, **kwargs).to(x.dtype)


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


def _per_class(grad: torch.Tensor, scores: torch.Tensor, reduction: int) -> torch.Tensor:
    """The gradient of each term of a margin loss, for rows of scores."""
    return grad.reshape(-1, 1) / (scores.numel() if reduction == _MEAN else scores.shape[1])


@override("multi_margin_loss_backward", Stage.IMPLEMENT, widen=True, layout="row_major")
@as_node
def _multi_margin_loss_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    power: float,
    margin: float,
    weight: torch.Tensor | None = None,
    reduction: int = _MEAN,
) -> torch.Tensor:
    """torch_xla would run it on the CPU."""
    scores, target = torch.atleast_2d(x), target.reshape(-1, 1)
    is_target = xlac.iota(scores.shape[1:], scores) == target
    excess = margin - scores.gather(1, target) + scores
    slopes = _per_class(grad, scores, reduction) * (1 if power == 1 else 2 * excess)
    slopes = slopes if weight is None else slopes * weight.take(target)
    slopes = torch.where((excess > 0) & ~is_target, slopes, 0)
    return torch.where(is_target, -slopes.sum(1, keepdim=True), slopes).view(x.shape)


def _excesses(x: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """By how much each class comes within 1 of each label, and whether it is a label itself.

    The first is by sample, label and class. A sample's labels end at its first -1.
    """
    scores, labels = torch.atleast_2d(x, labels)
    is_listed, labels = (labels < 0).cumsum(1) == 0, labels.clamp(min=0)
    is_label = torch.zeros_like(labels).scatter_add(1, labels, is_listed.long()) > 0
    excess = 1 - scores.gather(1, labels)[..., None] + scores[:, None]
    counts = (excess > 0) & is_listed[..., None] & ~is_label[:, None]
    return torch.where(counts, excess, 0), is_label


@override("multilabel_margin_loss_forward", Stage.IMPLEMENT, widen=True, layout="row_major")
@as_node
def _multilabel_margin_loss(
    x: torch.Tensor, labels: torch.Tensor, reduction: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's decomposition is wrong for a sample that has no labels."""
    special_values.require_floats("multilabel_margin_loss", x)
    shapes = [torch.atleast_1d(each).shape for each in (x, labels)]
    if x.dim() > 2 or not shapes[0][-1]:
        raise RuntimeError(
            "Expected non-empty vector or matrix with optional 0-dim batch size, but got:"
            f" {list(x.shape)}"
        )
    if shapes[0] != shapes[1] or labels.dtype is not torch.int64:
        raise RuntimeError(
            f"inconsistent target size: {list(labels.shape)} for input of size: {list(x.shape)},"
            f" or a target of {labels.dtype} and not of torch.int64"
        )
    excess, is_label = _excesses(x, labels)
    losses = (excess.sum((1, 2)) / excess.shape[2]).view(x.shape[:-1])
    if reduction:
        losses = losses.mean() if reduction == _MEAN else losses.sum()
    return losses, is_label.to(x.dtype).view(labels.shape)


@override("multilabel_margin_loss_backward", Stage.IMPLEMENT, widen=True, layout="row_major")
@as_node
def _multilabel_margin_loss_backward(
    grad: torch.Tensor, x: torch.Tensor, labels: torch.Tensor, reduction: int, _: torch.Tensor
) -> torch.Tensor:
    """torch_xla would run it on the CPU."""
    counts = _excesses(x, labels)[0] > 0
    slopes = counts.sum(1).scatter_add(1, torch.atleast_2d(labels).clamp(min=0), -counts.sum(2))
    return (slopes * _per_class(grad, slopes, reduction)).view(x.shape)
