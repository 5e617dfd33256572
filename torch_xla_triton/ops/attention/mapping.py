"""Attention under `vmap`: the examples join the batch, or else run one by one."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.ops.attention.problem import Inputs, Settings
from torch_xla_triton.patching import Function

# These have no batch dimension.
_SHARED = ("sinks", "key_bits")
# These may broadcast along it.
_TABLES = ("mask", "bias")


def rule(operator: Function, is_backward: bool) -> Function:
    names = (*(("output", "log_sums", "output_grad") if is_backward else ()), *Inputs._fields)

    def mapped(info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        *tensors, settings = arguments
        count = info.batch_size
        is_mapped = {name: dim is not None for name, dim in zip(names, dims, strict=False)}
        stacks = {
            name: tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for name, tensor, dim in zip(names, tensors, dims, strict=False)
            if tensor is not None
        }
        batch = stacks["query"].shape[1]
        has_bias_grad = is_backward and Settings.from_json(settings).needs_bias_grad
        # The gradient of what the batch shares is a sum over it, which would mix the examples.
        has_shared_grad = (is_backward and "sinks" in stacks) or (
            has_bias_grad and stacks["bias"].shape[1] != batch
        )

        def joined(name: str) -> torch.Tensor:
            stack = stacks[name]
            is_broadcast = name in _TABLES and stack.shape[1] == 1 and not is_mapped[name]
            if name in _SHARED or (is_broadcast and not has_bias_grad):
                return stack[0]
            return stack.expand(count, batch, *stack.shape[2:]).flatten(0, 1)

        if has_shared_grad or any(is_mapped[name] for name in _SHARED):
            examples = (
                operator(*(stacks[name][i] if name in stacks else None for name in names), settings)
                for i in range(count)
            )
            results = [torch.stack(parts) for parts in zip(*examples, strict=True)]
        else:
            parts = operator(*(joined(n) if n in stacks else None for n in names), settings)
            results = [part.unflatten(0, (count, batch)) for part in parts]
        return (results, [0] * len(results)) if is_backward else (tuple(results), (0, 0))

    return mapped
