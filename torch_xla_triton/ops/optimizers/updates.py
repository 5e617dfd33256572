"""The updates of Adam and SGD, and clipping, each as one node over all parameters.

They compute in float32, or in a parameter's wider dtype. XLA fuses each parameter's update into one
pass over memory. Settings come in a float64 tensor, so that a new value compiles nothing.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_xla_triton.nodes import as_node, as_update
from torch_xla_triton.ops.library import wide
from torch_xla_triton.ops.row_major import in_rows
from torch_xla_triton.xla import xlac

Tensors = Sequence[torch.Tensor]


class Scaling(NamedTuple):
    """What a GradScaler gives a fused optimizer."""

    # What the gradients have been multiplied by.
    scale: torch.Tensor | None
    # 1 if a gradient has overflowed, and the step must change nothing.
    overflowed: torch.Tensor | None


def shortened(numbers: list[float]) -> list[float]:
    """For a list with a number for each parameter, if those are all equal.

    Parameters of one shape then get equal kernels, which XLA compiles once. Two numbers are left,
    since XLA joins the kernels of small parameters only if they share an operand that is no scalar.
    """
    return numbers[:2] if len(set(numbers)) == 1 else numbers


def _coefficients(parameters: Tensors, *values: torch.Tensor) -> list[torch.Tensor]:
    """The barrier keeps XLA from working them out again, in float64, for every element."""
    dtype = functools.reduce(torch.promote_types, (p.dtype for p in parameters), torch.float32)
    return xlac.behind_barrier([value.to(dtype) for value in values])


def _for_each(values: torch.Tensor, count: int) -> Tensors:
    return values.unbind() if len(values) == count else [values[0]] * count


def _gradient(grad: torch.Tensor, scaling: Scaling) -> torch.Tensor:
    # A convolution's comes with its channels last. XLA would transpose every state there and back.
    grad = in_rows(grad) if grad.dim() > 3 else grad
    return wide(grad) if scaling.scale is None else wide(grad) / scaling.scale


def _with_decay(grad: torch.Tensor, decay: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Without the test, an infinite weight would become NaN even with no decay."""
    return torch.where(decay == 0, grad, grad + decay * weight)


def _stored(olds: Tensors, news: Tensors, scaling: Scaling) -> list[torch.Tensor]:
    news = [new.to(old.dtype) for old, new in zip(olds, news, strict=True)]
    if scaling.overflowed is None:
        return news
    is_skipped = scaling.overflowed.reshape(()) != 0
    return [torch.where(is_skipped, old, new) for old, new in zip(olds, news, strict=True)]


@as_update
def adam(
    settings: torch.Tensor,
    states: Sequence[Tensors],
    grads: Tensors,
    counts: Tensors,
    scaling: Scaling,
    decoupled: bool,
    maximize: bool,
) -> list[torch.Tensor]:
    """Gives the new values of `states` in order, and then those of `counts`.

    Args:
        settings: The rate, both betas, epsilon and the weight decay. If there are no `counts`, each
            parameter's count of steps follows, this step included. They may be `shortened`.
        states: Each parameter, its two averages and, for AMSGrad, the maximum of the second.
        counts: Each parameter's count of earlier steps, where those are kept on the device.
    """
    rate, beta1, beta2, epsilon, decay = settings[:5].unbind()
    steps = torch.stack([count.reshape(()) for count in counts]) + 1 if counts else settings[5:]
    steps = steps.double()
    sizes, roots, pull, beta2, rest2, epsilon, decay = _coefficients(
        [state[0] for state in states],
        rate / (1 - beta1**steps),
        (1 - beta2**steps).rsqrt(),
        *(torch.where(beta1 > 0.5, 1 - beta1, -beta1), beta2, 1 - beta2, epsilon),
        1 - rate * decay if decoupled else decay,
    )
    results, own = [], (_for_each(values, len(states)) for values in (sizes, roots))
    for state, grad, size, root in zip(states, grads, *own, strict=True):
        weight, mean, square, *largest = map(wide, state)
        grad = -_gradient(grad, scaling) if maximize else _gradient(grad, scaling)
        if decoupled:
            weight = weight * decay
        else:
            grad = _with_decay(grad, decay, weight)
        # As `lerp` does, from the nearer end. With a beta of 0, a large mean then leaves no trace.
        mean = torch.where(pull > 0, mean, grad) + pull * (grad - mean)
        square = beta2 * square + rest2 * grad * grad
        largest = [torch.maximum(value, square) for value in largest]
        spread = (largest or [square])[0].sqrt() * root + epsilon
        weight = weight - size * mean / spread
        results += _stored(state, [weight, mean, square, *largest], scaling)
    return results + _stored(counts, [count + 1 for count in counts], scaling)


@as_update
def sgd(
    settings: torch.Tensor,
    states: Sequence[Tensors],
    grads: Tensors,
    scaling: Scaling,
    nesterov: bool,
    maximize: bool,
) -> list[torch.Tensor]:
    """Gives the new values of `states` in order.

    Args:
        settings: The rate, the momentum and the weight decay, then each parameter's dampening.
            Those may be `shortened`.
        states: Each parameter and, with momentum, its buffer.
    """
    rate, momentum, decay, shares = _coefficients(
        [state[0] for state in states], *settings[:3].unbind(), 1 - settings[3:]
    )
    results = []
    for state, grad, share in zip(states, grads, _for_each(shares, len(states)), strict=True):
        weight, *buffers = map(wide, state)
        grad = -_gradient(grad, scaling) if maximize else _gradient(grad, scaling)
        grad = _with_decay(grad, decay, weight)
        buffers = [momentum * buffer + share * grad for buffer in buffers]
        if buffers:
            grad = grad + momentum * buffers[0] if nesterov else buffers[0]
        results += _stored(state, [weight - rate * grad, *buffers], scaling)
    return results


@as_node
def total_norm(tensors: Tensors, order: float) -> torch.Tensor:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    sizes = [wide(tensor).abs() for tensor in tensors if tensor.numel()]
    if order in (torch.inf, -torch.inf):
        extreme = torch.amax if order > 0 else torch.amin
        return extreme(torch.stack([extreme(size.flatten(), 0) for size in sizes]), 0).to(dtype)
    total = torch.stack([(size * size if order == 2 else size**order).sum() for size in sizes])
    return (total.sum() ** (1 / order)).to(dtype)


@as_update
def scale(tensors: Tensors, factor: torch.Tensor) -> list[torch.Tensor]:
    return [(wide(tensor) * factor).to(tensor.dtype) for tensor in tensors]
