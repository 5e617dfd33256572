"""PyTorch operators that stand for custom calls in FX graphs: torch.compile, scan and export."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from torch_xla_triton.launch import stored_calls
from torch_xla_triton.xla.custom_call import CustomCall

Reader = Callable[[str], CustomCall]

_library = torch.library.Library("torch_xla_triton", "DEF")
_library.define("custom_call(Tensor[] inputs, str call) -> Tensor[]")
# Like `custom_call`, but its text holds the kernel too. See Note [Stored calls].
_library.define("stored_call(Tensor[] inputs, str call) -> Tensor[]")
_library.define("missing_gradient(Tensor gradient, Tensor input, str message) -> Tensor")
_gradients_are_unused = contextvars.ContextVar("gradients_are_unused", default=False)


def _lower(inputs: list[torch.Tensor], call: str) -> list[torch.Tensor]:
    return CustomCall.from_json(call)(inputs)


def _lower_stored(inputs: list[torch.Tensor], text: str) -> list[torch.Tensor]:
    call = stored_calls.load(text)
    for given, expected in zip(inputs, call.operands, strict=False):
        if (given.shape, given.dtype) != (expected.shape, expected.dtype):
            raise RuntimeError(
                f"This program's Triton kernel '{call.name}' was exported for {expected.dtype} of"
                f" shape {expected.shape}, but gets {given.dtype} of shape {tuple(given.shape)}."
            )
    return call(inputs)


def _results_of(read: Reader, inputs: list[torch.Tensor], call: str) -> list[torch.Tensor]:
    return [inputs[0].new_empty(result.shape, dtype=result.dtype) for result in read(call).results]


def _refuse_other_devices(inputs: list[torch.Tensor], call: str) -> None:
    raise RuntimeError(
        f"This program's Triton kernel '{stored_calls.call_of(call).name}' runs on XLA tensors,"
        f" not on {inputs[0].device}."
    )


def _refuse_stored_gradient(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError("A Triton kernel in an exported program has no gradient.")


def _refuse_gradient(gradient: torch.Tensor, input: torch.Tensor, message: str) -> torch.Tensor:
    if _gradients_are_unused.get():
        return torch.zeros_like(input)
    raise RuntimeError(message)


_library.impl("custom_call", _lower, "XLA")
_library.impl("custom_call", partial(_results_of, CustomCall.from_json), "Meta")
_library.impl("stored_call", _lower_stored, "XLA")
_library.impl("stored_call", partial(_results_of, stored_calls.call_of), "Meta")
_library.impl("stored_call", _refuse_other_devices, "CompositeExplicitAutograd")
torch.library.register_vmap(
    "torch_xla_triton::missing_gradient",
    lambda info, dims, *args: (_refuse_gradient(*args), dims[1]),
    lib=_library,
)
torch.library.register_autograd(
    "torch_xla_triton::stored_call", _refuse_stored_gradient, lib=_library
)
_library.impl("missing_gradient", _refuse_gradient, "CompositeExplicitAutograd")
_library.impl("missing_gradient", lambda gradient, input, _: torch.empty_like(input), "Meta")


def trace(call: CustomCall, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if torch.compiler.is_exporting():
        return torch.ops.torch_xla_triton.stored_call(list(inputs), stored_calls.write(call))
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

    generate_vmap_rule = True

    @staticmethod
    def forward(result: torch.Tensor, input: torch.Tensor, name: str) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        _, input, ctx.name = inputs
        ctx.shape, ctx.dtype = input.shape, input.dtype

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        like = gradient.new_empty(ctx.shape, dtype=ctx.dtype)
        message = (
            f"{ctx.name} has no gradient. Call it inside a torch.autograd.Function that defines"
            " backward, or detach its inputs."
        )
        return gradient, torch.ops.torch_xla_triton.missing_gradient(gradient, like, message), None


def forbid_gradient(
    result: torch.Tensor, inputs: Sequence[torch.Tensor], name: str
) -> torch.Tensor:
    """`result`, such that a gradient for `inputs` through it raises rather than vanishes."""
    if torch.is_grad_enabled() and result.is_floating_point():
        for input in inputs:
            # Under vmap, `requires_grad` is always false.
            if input.requires_grad or torch._C._are_functorch_transforms_active():
                result = _WithoutGradient.apply(result, input, name)
    return result
