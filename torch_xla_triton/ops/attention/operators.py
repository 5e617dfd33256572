"""Attention as two operators of PyTorch, forward and backward, and the choice of implementation."""

from collections.abc import Sequence
from typing import Any

import torch
import torch_xla

from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import library
from torch_xla_triton.ops.attention import (
    backward,
    configs,
    cudnn,
    decoding,
    forward,
    mapping,
    sharded,
)
from torch_xla_triton.ops.attention.problem import Gradients, Inputs, Outputs, Settings
from torch_xla_triton.tensors import storage

_INPUTS = ", ".join(
    f"Tensor{'?' * (name in Inputs._field_defaults)} {name}" for name in Inputs._fields
)


def _dense(tensors: Sequence[torch.Tensor | None]) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


@as_node
def _attention_forward(inputs: Inputs, settings: Settings) -> list[torch.Tensor]:
    configs.check_device()
    chosen = next((way for way in (cudnn, decoding) if way.applies(inputs, settings)), forward)
    return _dense(chosen.forward(inputs, settings))


@as_node
def _attention_backward(
    inputs: Inputs, settings: Settings, outputs: Outputs, output_grad: torch.Tensor
) -> list[torch.Tensor | None]:
    chosen = cudnn if cudnn.applies(inputs, settings) else backward
    return _dense(chosen.backward(inputs, settings, outputs, output_grad))


def _needs_sharding(inputs: Inputs, settings: Settings) -> bool:
    return (
        storage.is_on_xla(inputs.query) and torch_xla.runtime.is_spmd() and not settings.on_shards
    )


def _unpack(arguments: Sequence[Any]) -> tuple[Inputs, Settings]:
    *tensors, settings = arguments
    return Inputs(*tensors), Settings.from_json(settings)


def _run_forward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    inputs, settings = _unpack(arguments)
    if _needs_sharding(inputs, settings):
        return tuple(storage.on_wrappers(sharded.forward, _attention_forward, inputs, settings))
    return tuple(_attention_forward(inputs, settings))


def _empty_outputs(*arguments: Any) -> tuple[torch.Tensor, ...]:
    (query, _, value, _, bias, *_), settings = _unpack(arguments)
    statistics = [query.shape[dim] for dim in (0, settings.heads_dim, settings.length_dim)]
    statistics[2] *= 1 if bias is None else 2
    output = query.new_empty(*query.shape[:3], value.shape[3])
    return output, query.new_empty(statistics, dtype=torch.float32)


def _run_backward(
    output: torch.Tensor, log_sums: torch.Tensor, output_grad: torch.Tensor, *arguments: Any
) -> list[torch.Tensor]:
    inputs, settings = _unpack(arguments)
    call = inputs, settings, Outputs(output, log_sums), output_grad
    if _needs_sharding(inputs, settings):
        grads = storage.on_wrappers(sharded.backward, _attention_backward, *call)
    else:
        grads = _attention_backward(*call)
    return [grad for grad in grads if grad is not None]


def _differentiable(inputs: Inputs, settings: Settings) -> dict[str, torch.Tensor]:
    tensors = {name: getattr(inputs, name) for name in Gradients._fields}
    if not settings.needs_bias_grad:
        del tensors["bias"]
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _empty_gradients(*arguments: Any) -> list[torch.Tensor]:
    return [t.new_empty(t.shape) for t in _differentiable(*_unpack(arguments[3:])).values()]


attention = library.define(
    f"attention({_INPUTS}, str settings) -> (Tensor, Tensor)", _run_forward, _empty_outputs
)
_gradients = library.define(
    f"attention_backward(Tensor output, Tensor log_sums, Tensor output_grad, {_INPUTS},"
    " str settings) -> Tensor[]",
    _run_backward,
    _empty_gradients,
)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    *tensors, ctx.settings = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, output_grad: torch.Tensor | None, _: None) -> tuple[Any, ...]:
    output, log_sums, *tensors = ctx.saved_tensors
    grads = {}
    if output_grad is not None:
        names = _differentiable(*_unpack([*tensors, ctx.settings]))
        found = _find_gradients(output, log_sums, output_grad, *tensors, ctx.settings)
        grads = dict(zip(names, found, strict=True))
    return *map(grads.get, Inputs._fields), None


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError(
        "Fused attention has no second derivative. Call scaled_dot_product_attention under"
        " torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
    )


def _save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    pass


library.set_gradient(attention, _save, _differentiate)
library.set_gradient(_gradients, _save_nothing, _refuse_second_derivative)
library.set_vmap(attention, mapping.rule(attention, is_backward=False))
library.set_vmap(_gradients, mapping.rule(_gradients, is_backward=True))
attend = library.also_under_torch_func(attention, _save, _differentiate)
_find_gradients = library.also_under_torch_func(
    _gradients, _save_nothing, _refuse_second_derivative
)
