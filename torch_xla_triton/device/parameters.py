"""Keeps a parameter the same object when it moves to or from XLA."""

import functools
from typing import Any

import torch

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac


@patch(torch.nn.Module, "_apply")
def keep_identity(apply: Function) -> Function:
    """`module.to("xla")` would replace each parameter with a new object, which unties shared
    weights and leaves an earlier optimizer with the old ones.

    PyTorch keeps the object only where `Tensor.data` can be assigned, and it cannot be assigned
    between XLA and another device.
    """

    @functools.wraps(apply)
    def wrapper(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        before, buffers = dict(self._parameters), dict(self._buffers)
        result = apply(self, *args, **kwargs)
        for name, old in before.items():
            new = self._parameters.get(name)
            if old is not None and new is not None and _is_needless_replacement(old, new):
                if old.device != new.device:  # A tied parameter may have moved already.
                    _move_into(old, new)
                self._parameters[name] = old
        for name, buffer in buffers.items():
            _keep_out_of_the_graph(buffer, self._buffers.get(name))
        return result

    return wrapper


def _keep_out_of_the_graph(old: Any, new: Any) -> None:
    """torch_xla makes a scalar that is 0 or 1 a constant, so a counter would compile twice."""
    if (
        old is not None
        and new is not None
        and old.is_cpu
        and storage.is_lazy(new)
        and not new.dim()
    ):
        storage.overwrite(new, xlac.upload(old.to(new.dtype), new.device))


def _is_needless_replacement(old: Any, new: Any) -> bool:
    return (
        new is not old
        and (old.is_xla or new.is_xla)
        and not (old.is_meta or new.is_meta)
        and not torch.__future__.get_overwrite_module_params_on_conversion()
    )


def assign_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`tensor.data = value`, where one of the two is on XLA."""
    _move_into(tensor, torch.nn.Parameter(value, tensor.requires_grad))


def _move_into(old: torch.Tensor, new: torch.Tensor) -> None:
    torch._C._swap_tensor_impl(old, new)
    # Assigning hooks attaches them to the tensor's new contents.
    if old._backward_hooks:
        old._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        old._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks
