"""The strides that CUDA gives each operator's results.

Note [Layouts]

A new tensor is not always row-major: on CUDA, `x.t() * 2` is laid out like `x.t()`. XLA's value has
no layout, so we only note the strides, and a launch asks XLA for its buffer in that order.

Each operator follows a rule in layout_rules.py. One in no list gives row-major results, if its
inputs' dimensions are in that order. If they are not, the layout is *unknown*. Such a tensor says
that it is not contiguous, whatever is computed from it is unknown too, and a launch refuses it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from torch_xla_triton import _tensors
from torch_xla_triton._tensors import Rule
from torch_xla_triton.dispatch import layout_rules
from torch_xla_triton.tensors import storage

# The operator because of which a lazy tensor's layout is unknown, or None.
unknown_since = _tensors.unknown_since
# `follow(name, rule, inputs, results)`, for an operator whose results were computed in another way.
follow = _tensors.apply_rule


def install() -> None:
    for name, schema in _operators():
        rule, deciding = layout_rules.rule_of(schema)
        if rule != Rule.ROW_MAJOR:
            names = [argument.name for argument in schema.arguments]
            positions = [names.index(argument) for argument in deciding if argument in names]
            _tensors.follow_rule(name, "Functionalize", rule, positions)
    # A CPU tensor is no wrapper, so its copy on XLA goes straight to torch_xla's kernel.
    for name in ("_to_copy", *layout_rules.LIKE_FACTORIES):
        _tensors.follow_rule(name, "XLA", Rule.LIKE_INPUT, [0])


def basic_operators() -> Iterator[tuple[str, Any]]:
    """The name and schema of each of PyTorch's operators that is not defined by others."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::") and not has_kernel(
            qualified, "CompositeImplicitAutograd"
        ):
            name, _, overload = qualified.partition(".")
            yield qualified.removeprefix("aten::"), torch._C._get_schema(name, overload)


def _operators() -> Iterator[tuple[str, Any]]:
    """Those that make new tensors from others."""
    for name, schema in basic_operators():
        inputs = [argument for argument in schema.arguments if not argument.is_out]
        has_out = len(inputs) < len(schema.arguments)
        results = [r for r in schema.returns if "Tensor" in str(r.type)]
        is_new = any(has_out or not result.alias_info for result in results)
        if is_new and any("Tensor" in str(argument.type) for argument in inputs):
            yield name, schema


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
