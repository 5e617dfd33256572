"""`torch.utils.checkpoint` would save no memory on XLA, which sees that the recomputation equals
the forward pass, and keeps the first results.

An optimization barrier on the inputs hides that they are equal.
"""

import functools
from typing import Any

import torch
from torch.utils import checkpoint

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac


def _is_activation(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and storage.is_lazy(value) and value.is_floating_point()


def _behind_barrier(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    tensors = list(filter(_is_activation, inputs))
    if not tensors:
        return inputs
    copies = iter(xlac.behind_barrier(tensors))
    return tuple(
        next(copies).requires_grad_(value.requires_grad) if _is_activation(value) else value
        for value in inputs
    )


@patch(checkpoint, "detach_variable", cause=__doc__)
def hide_reentrant_inputs(detach_variable: Function) -> Function:
    @functools.wraps(detach_variable)
    def wrapper(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return _behind_barrier(detach_variable(inputs))

    return wrapper


@patch(checkpoint._CheckpointFrame, "__init__", cause=__doc__)
def hide_inputs(init_frame: Function) -> Function:
    """For `use_reentrant=False`."""

    @functools.wraps(init_frame)
    def wrapper(self: Any, recompute: Function, *args: Any, **kwargs: Any) -> None:
        init_frame(self, lambda *inputs: recompute(*_behind_barrier(inputs)), *args, **kwargs)

    return wrapper
