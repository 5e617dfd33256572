"""PyTorch's loss functions, which count only the real elements."""

from typing import Any

from torch_xla_triton.compile.buckets.padded import Padded
from torch_xla_triton.compile.buckets.rules.pointwise import elementwise
from torch_xla_triton.compile.buckets.sizes import number, scope
from torch_xla_triton.compile.buckets.steps import named, rule
from torch_xla_triton.dispatch.widening import widened

_NONE, _MEAN, _SUM = range(3)


def _of_each_element(op: Any, given: dict[str, Any]) -> Padded:
    """In 32 bits or more."""
    wide = {k: v.like(widened(v.tensor)) for k, v in given.items() if isinstance(v, Padded)}
    return elementwise(op, **given | wide | {"reduction": _NONE})


@rule(
    """binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss
    soft_margin_loss"""
)
def _loss(op: Any, *args: Any, **kwargs: Any) -> Any:
    given, dtype = named(op, args, kwargs), scope().example.dtype
    losses = _of_each_element(op, given)
    if given["reduction"] == _NONE:
        return losses.like(losses.tensor.to(dtype))
    loss = losses.filled(0).tensor.sum()
    if given["reduction"] == _MEAN:
        loss = loss / number(losses.count(), loss.dtype)
    return loss.to(dtype)


@rule(
    """binary_cross_entropy_backward huber_loss_backward mse_loss_backward smooth_l1_loss_backward
    soft_margin_loss_backward"""
)
def _loss_backward(op: Any, *args: Any, **kwargs: Any) -> Padded:
    given = named(op, args, kwargs)
    grad, x = given["grad_output"], given["self"]
    if not grad.rank:
        given["grad_output"] = x.like(grad.tensor.expand(x.tensor.shape))
    result = _of_each_element(op, given)
    tensor = result.tensor
    if given["reduction"] == _MEAN:
        tensor = tensor / number(result.count(), tensor.dtype)
    return result.like(tensor.to(scope().example.dtype))


def _operands(scores: Padded, target: Padded, weight: Padded | None, ignored: int) -> list[Any]:
    """Padding is ignored."""
    classes = min(1, scores.rank - 1)
    scores = scores.plain([classes])
    target = target.broadcast_to(scores.dims[:classes] + scores.dims[classes + 1 :])
    indices = target.tensor.long()
    weights = None if weight is None else weight.plain().filled(0).tensor
    return [scores.filled(0), target.like(indices).filled(ignored), weights]


@rule("nll_loss2d_forward nll_loss_forward")
def _nll_loss(
    op: Any, scores: Padded, target: Padded, weight: Padded | None, reduction: int, ignored: int
) -> list[Any]:
    scores, target, weights = _operands(scores, target, weight, ignored)
    loss, total_weight = op(scores.tensor, target.tensor, weights, reduction, ignored)
    return [target.like(loss) if reduction == _NONE else loss, total_weight]


@rule("nll_loss2d_backward nll_loss_backward")
def _nll_loss_backward(
    op: Any,
    grad: Padded,
    scores: Padded,
    target: Padded,
    weight: Padded | None,
    reduction: int,
    ignored: int,
    total_weight: Padded,
) -> Padded:
    scores, target, weights = _operands(scores, target, weight, ignored)
    tensors = grad.broadcast_to(target.dims).tensor, scores.tensor, target.tensor
    return scores.like(op(*tensors, weights, reduction, ignored, total_weight.tensor))
