"""Fused `flex_attention` as two operators of PyTorch, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import library
from torch_xla_triton.ops.attention.flex import backward, forward
from torch_xla_triton.ops.attention.flex.problem import Inputs, Settings

_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor[] key_blocks, Tensor[] query_blocks,"
    " Tensor[] captured, str settings"
)


@as_node
def _flex_attention_forward(inputs: Inputs, settings: str) -> list[torch.Tensor]:
    return [each.contiguous() for each in forward.forward(inputs, Settings.from_json(settings))]


@as_node
def _flex_attention_backward(inputs: Inputs, settings: str, *results: Any) -> list[torch.Tensor]:
    grads = backward.backward(inputs, Settings.from_json(settings), *results)
    return [grad.contiguous() for grad in grads]


def _run_forward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    return tuple(_flex_attention_forward(Inputs(*arguments[:-1]), arguments[-1]))


def _empty_outputs(query: torch.Tensor, _: Any, value: torch.Tensor, *rest: Any) -> Any:
    statistics = (query.new_empty(query.shape[:3], dtype=torch.float32) for _ in range(2))
    return query.new_empty(*query.shape[:3], value.shape[3]), *statistics


def _run_backward(*arguments: Any) -> list[torch.Tensor]:
    return list(_flex_attention_backward(Inputs(*arguments[4:-1]), arguments[-1], *arguments[:4]))


def differentiable(inputs: Any, settings: Settings) -> list[Any]:
    """Those of `inputs` whose gradients the backward operator gives."""
    return [*inputs[:3], *(inputs.captured[position] for position in settings.mods.learned)]


def _empty_gradients(*arguments: Any) -> list[torch.Tensor]:
    sources = differentiable(Inputs(*arguments[4:-1]), Settings.from_json(arguments[-1]))
    return [tensor.new_empty(tensor.shape) for tensor in sources]


attend = library.define(
    f"flex_attention({_INPUTS}) -> (Tensor, Tensor, Tensor)", _run_forward, _empty_outputs
)
_gradients = library.define(
    "flex_attention_backward(Tensor output, Tensor log_sums, Tensor output_grad,"
    f" Tensor? log_sums_grad, {_INPUTS}) -> Tensor[]",
    _run_backward,
    _empty_gradients,
)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    query, key, value, *lists, ctx.settings = inputs
    ctx.counts = list(map(len, lists))
    ctx.save_for_backward(*output[:2], query, key, value, *(t for each in lists for t in each))
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, output_grad: Any, log_sums_grad: Any, _: None) -> tuple[Any, ...]:
    mods = Settings.from_json(ctx.settings).mods
    if mods.score_grad is None:
        raise RuntimeError("This call of flex_attention was traced with no gradient.")
    output, log_sums, query, key, value, *others = ctx.saved_tensors
    lists = [[others.pop(0) for _ in range(count)] for count in ctx.counts]
    if output_grad is None:
        output_grad = torch.zeros_like(output)
    grads = _gradients(
        output, log_sums, output_grad, log_sums_grad, query, key, value, *lists, ctx.settings
    )
    of_lists: list[list[Any]] = [[None] * count for count in ctx.counts]
    for position, grad in zip(mods.learned, grads[3:], strict=True):
        of_lists[2][position] = grad
    return *grads[:3], *of_lists, None


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("flex_attention has no second derivative.")


library.set_gradient(attend, _save, _differentiate)
library.set_gradient(_gradients, lambda ctx, inputs, output: None, _refuse_second_derivative)
