"""Cross entropy that keeps only its logits, and two numbers a row, for the backward pass.

PyTorch's is a log-softmax and then a choice from it, and keeps the log-softmax. Over a vocabulary,
that is the largest tensor of a step, in float32. Here each pass reads the logits, in whatever
dtype the cast before it started from.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.dispatch import Stage, assertions, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import library
from torch_xla_triton.ops.library import wide
from torch_xla_triton.xla import xlac

_NONE, _MEAN, _SUM = range(3)
# A vocabulary is too long for a fused kernel to hold, so it would be read once for its greatest
# logit and again for its sum. Parts of this length are read once. See Note [Fusion].
_PART, _MANY_CLASSES = 128, 8192


def _is_target(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    classes = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    return classes == targets.int()[:, None]


def _spoiled(values: torch.Tensor, targets: torch.Tensor, classes: int) -> torch.Tensor:
    """A target that is no class gives NaN, which other ranks see too, unlike a failed check."""
    return torch.where((targets >= 0) & (targets < classes), values, torch.nan)


def _peaks_of_parts(parts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each part's greatest score, and how many times that the whole part counts."""
    peaks = parts.amax(2, keepdim=True)
    # A part of -inf alone counts for nothing.
    finite = peaks.clamp(min=torch.finfo(parts.dtype).min)
    return peaks.squeeze(2), (parts - finite).exp().sum(2)


@as_node
def _row_losses(
    logits: torch.Tensor, targets: torch.Tensor, ignored: int
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = wide(logits)
    # A sum shares the pass over the logits. For a gather, XLA would copy them to float32.
    chosen, counts = torch.where(_is_target(logits, targets), scores, 0), None
    if logits.shape[1] % _PART == 0 and logits.shape[1] > _MANY_CLASSES:
        scores, counts = _peaks_of_parts(scores.unflatten(1, (-1, _PART)))
        chosen = chosen.unflatten(1, (-1, _PART)).sum(2)
    peaks, chosen = scores.amax(1), chosen.sum(1)
    shares = (scores - peaks[:, None]).exp()
    logs = (shares if counts is None else shares * counts).sum(1).log()
    losses = _spoiled(logs - (chosen - peaks), targets, logits.shape[1])
    # Without a barrier XLA computes `chosen` late, so the gradient cannot reuse the logits' buffer.
    losses, log_sums = xlac.behind_barrier(
        [torch.where(targets == ignored, 0, losses), torch.stack([peaks, logs])]
    )
    return losses, log_sums


@as_node
def _logits_gradient(
    grad: torch.Tensor,
    logits: torch.Tensor,
    targets: torch.Tensor,
    log_sums: torch.Tensor,
    ignored: int,
) -> torch.Tensor:
    grad = torch.where(targets == ignored, 0, _spoiled(grad, targets, logits.shape[1]))
    peaks, logs = log_sums[..., None].unbind()
    shares = (wide(logits) - peaks - logs).exp()
    shares = torch.where(_is_target(logits, targets), shares - 1, shares)
    return (shares * grad[:, None]).to(logits.dtype)


def _empty_rows(logits: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    rows = logits.shape[0]
    return logits.new_empty(rows, dtype=dtype), logits.new_empty(2, rows, dtype=dtype)


# Each row's loss, and the logarithm of its softmax's denominator. That has two terms, the greatest
# logit and the rest, since their sum would lose the rest if the logit is -1e9.
row_losses = library.define(
    "cross_entropy(Tensor logits, Tensor targets, SymInt ignored) -> (Tensor, Tensor)",
    functools.partial(assertions.call_checked, "torch_xla_triton::cross_entropy", _row_losses),
    _empty_rows,
)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    logits, targets, ctx.ignored = inputs
    ctx.save_for_backward(logits, targets, output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
    logits, targets, log_sums = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return _logits_gradient(grad, logits, targets, log_sums, ctx.ignored), None, None
    # For a second derivative, autograd has to see every step.
    peaks = log_sums[0]
    log_sums = torch.stack([peaks, (wide(logits) - peaks[:, None]).exp().sum(1).log()])
    return (
        inspect.unwrap(_logits_gradient)(grad, logits, targets, log_sums, ctx.ignored),
        None,
        None,
    )


library.set_gradient(row_losses, _save, _differentiate)


@override("cross_entropy_loss", Stage.ROUTE, layout="row_major")
def _cross_entropy(
    logits: torch.Tensor,
    targets: torch.Tensor,
    weight: torch.Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """For rows against class indices, ours does not keep the log-softmax."""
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
