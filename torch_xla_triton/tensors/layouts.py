"""The strides that CUDA gives each operator's results.

Note [Layouts]

A new tensor is not always row-major: on CUDA, `x.t() * 2` is laid out like `x.t()`. XLA's value has
no layout, so we only note the strides, and a launch asks XLA for its buffer in that order.

Each operator is declared with a `layout`. One that has none gives row-major results, if its
inputs' dimensions are in that order. If they are not, the layout is *unknown*. Such a tensor says
that it is not contiguous, whatever is computed from it is unknown too, and a launch refuses it.
"""

from collections.abc import Sequence

import torch
from torch._prims_common import suggest_memory_format

from torch_xla_triton import _tensors
from torch_xla_triton.tensors import storage

# The operator because of which a lazy tensor's layout is unknown, or None.
unknown_since = _tensors.unknown_since
# `follow(name, rule, inputs, results)`, for an operator whose results were computed in another way.
follow = _tensors.apply_rule


def with_gradient_in_its_format(image: torch.Tensor) -> torch.Tensor:
    """For an operator whose gradient on CUDA is channels last if its input is."""
    own = suggest_memory_format(image)
    if own == torch.contiguous_format or not (image.requires_grad and torch.is_grad_enabled()):
        return image
    alias = image.view_as(image)
    if alias.requires_grad:
        alias.register_hook(
            lambda grad: grad if grad is None else grad.contiguous(memory_format=own)
        )
    return alias


def like(result: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A new result with these strides. It is a copy if they leave gaps or repeat elements."""
    if _tensors.try_to_lay_out(result, strides):
        return result
    copy = result.new_empty_strided(result.shape, strides)
    storage.overwrite(copy, result)
    return copy
