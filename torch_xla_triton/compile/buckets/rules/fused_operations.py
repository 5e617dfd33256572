"""Our own cross entropy, max pooling and grouped products on padded tensors."""

from typing import Any

import torch

from torch_xla_triton.compile.buckets.padded import Padded
from torch_xla_triton.compile.buckets.rules import windows
from torch_xla_triton.compile.buckets.rules.reductions import lowest
from torch_xla_triton.compile.buckets.sizes import NoRule, Size, capacity, number
from torch_xla_triton.compile.buckets.steps import require_of_real, rule
from torch_xla_triton.xla.checks import Range

_IGNORED, _NO_CLASS = -1, -2


@rule("torch_xla_triton::cross_entropy")
def _cross_entropy(op: Any, logits: Padded, targets: Padded, ignored: Any) -> tuple[Padded, Padded]:
    """Each row is on its own. A padded class has no share, and is no valid target."""
    rows, classes = logits.dims[0], logits.shape[1]
    chosen = targets.arranged(0, rows).tensor
    if isinstance(classes, Size) or isinstance(ignored, Size):
        is_ignored = chosen == (number(ignored) if isinstance(ignored, Size) else ignored)
        is_class = (chosen >= 0) & (chosen < number(classes))
        chosen = torch.where(is_ignored, _IGNORED, torch.where(is_class, chosen, _NO_CLASS))
        ignored = _IGNORED
    losses, log_sums = op(logits.plain([1]).filled(-torch.inf, [1]).tensor, chosen, ignored)
    return Padded(losses, [rows]), Padded(log_sums, [(2,), rows])


@rule("torch_xla_triton::within", checked=True)
def _within(op: Any, *arguments: Any) -> Padded:
    return require_of_real(Range(*arguments))


@rule("torch_xla_triton::max_pool")
def _max_pool(op: Any, x: Padded, *settings: Any) -> list[Padded]:
    x = windows.image(x, 2, -torch.inf)
    return [windows.pooled(each, x, 2, i) for i, each in enumerate(op(x.tensor, *settings))]


@rule("torch_xla_triton::max_pool_backward")
def _max_pool_backward(op: Any, grad: Padded, places: Padded, size: Any, *settings: Any) -> Padded:
    grad = windows.image(grad, 2, 0)
    places, sides = places.broadcast_to(grad.dims), list(map(capacity, size))
    return windows.pooled(op(grad.tensor, places.tensor, sides, *settings), grad, 2)


@rule("xla::max_pool2d_forward")
def _max_pool_without_gradient(op: Any, x: Padded, *settings: Any) -> Padded:
    x = windows.image(x, 2, lowest(x.dtype))
    return windows.pooled(op(x.tensor, *settings), x, 2)


def _true_ends(ends: Padded, rows: Any) -> torch.Tensor:
    """The kernels read no row after the last group's end, and so no padding."""
    if ends.padded_axes():
        raise NoRule("a changing number of groups")
    return torch.minimum(ends.tensor, number(rows))


@rule("torch_xla_triton::grouped_rows")
def _grouped_rows(
    op: Any, left: Padded, right: Padded, ends: Padded, transposed: bool
) -> torch.Tensor:
    inner = 2 if transposed else 1
    matrices = left.plain().filled(0, [1]).tensor, right.plain().filled(0, [inner]).tensor
    return op(*matrices, _true_ends(ends, left.shape[0]), transposed)


@rule("torch_xla_triton::grouped_outer")
def _grouped_outer(op: Any, left: Padded, right: Padded, ends: Padded) -> torch.Tensor:
    return op(left.plain().tensor, right.plain().tensor, _true_ends(ends, left.shape[0]))
