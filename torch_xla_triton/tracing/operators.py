"""PyTorch operators that stand for custom calls in FX graphs: torch.compile, scan and export."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_xla_triton.xla.custom_call import CustomCall

_library = torch.library.Library("torch_xla_triton", "DEF")
_library.define("custom_call(Tensor[] inputs, str call) -> Tensor[]")
_library.define("missing_gradient(Tensor gradient, Tensor input, str name) -> Tensor")
_gradients_are_unused = contextvars.ContextVar("gradients_are_unused", default=False)


def _lower(inputs: list[torch.Tensor], call: str) -> list[torch.Tensor]:
    return CustomCall.from_json(call)(inputs)


def _results_of(inputs: list[torch.Tensor], call: str) -> list[torch.Tensor]:
    results = CustomCall.from_json(call).results
    return [inputs[0].new_empty(result.shape, dtype=result.dtype) for result in results]


def _refuse_gradient(gradient: torch.Tensor, input: torch.Tensor, name: str) -> torch.Tensor:
    if _gradients_are_unused.get():
        return torch.zeros_like(input)
    raise RuntimeError(
        f"{name} has no gradient. Call it inside a torch.autograd.Function that defines backward,"
        " or detach its inputs."
    )


_library.impl("custom_call", _lower, "XLA")
_library.impl("custom_call", _results_of, "Meta")
_library.impl("missing_gradient", _refuse_gradient, "CompositeExplicitAutograd")
_library.impl("missing_gradient", lambda gradient, input, name: torch.empty_like(input), "Meta")


def trace(call: CustomCall, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    detached = [input.detach() if input.requires_grad else input for input in inputs]
    return torch.ops.torch_xla_triton.custom_call(detached, call.to_json())


@contextlib.contextmanager
def ignoring_missing_gradients() -> Iterator[None]:
    """For a backward pass whose results are thrown away."""
    token = _gradients_are_unused.set(True)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _gradients_are_unused.reset(token)


class _WithoutGradient(torch.autograd.Function):
    # Compilers trace backward in advance, so the error comes from an operator, when it runs.

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, input: torch.Tensor, name: str) -> torch.Tensor:
        ctx.name, ctx.shape, ctx.dtype = name, input.shape, input.dtype
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        like = gradient.new_empty(ctx.shape, dtype=ctx.dtype)
        return gradient, torch.ops.torch_xla_triton.missing_gradient(gradient, like, ctx.name), None


def forbid_gradient(
    result: torch.Tensor, inputs: Sequence[torch.Tensor], name: str
) -> torch.Tensor:
    """`result`, such that a gradient for `inputs` through it raises rather than vanishes."""
    if torch.is_grad_enabled() and result.is_floating_point():
        for input in inputs:
            if input.requires_grad:
                result = _WithoutGradient.apply(result, input, name)
    return result
