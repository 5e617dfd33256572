"""Each half of `clip_grad_norm_` would trace operators for every gradient. Here it is a node."""

import functools
from typing import Any

import torch
from torch.nn.utils import clip_grad

from torch_xla_triton.ops.optimizers import turns, updates
from torch_xla_triton.ops.optimizers.torch_optim import are_plain
from torch_xla_triton.patching import Function, patch, replace
from torch_xla_triton.xla import xlac


def _as_list(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _are_ours(tensors: list[torch.Tensor]) -> bool:
    return (
        not torch.compiler.is_compiling()
        and are_plain(tensors)
        and len({tensor.get_device() for tensor in tensors if tensor.numel()}) == 1
    )


@patch(clip_grad, "_get_total_norm", aliases=["torch.nn.utils:get_total_norm"], cause=__doc__)
def route_total_norm(original: Function) -> Function:
    @functools.wraps(original)
    def wrapper(
        tensors: Any,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> torch.Tensor:
        tensors, order = _as_list(tensors), float(norm_type)
        if not _are_ours(tensors):
            return original(tensors, norm_type, error_if_nonfinite, foreach)
        if order == 0:
            return original(tensors, order, error_if_nonfinite, False)
        norm = updates.total_norm(tensors, order)
        # The norm of one number is itself, and PyTorch has the message for one that is not finite.
        return original(norm, order, True, False) if error_if_nonfinite else norm

    return wrapper


@patch(
    clip_grad,
    "_clip_grads_with_norm_",
    aliases=["torch.nn.utils:clip_grads_with_norm_"],
    cause=__doc__,
)
def route_clipping(original: Function) -> Function:
    @functools.wraps(original)
    def wrapper(
        parameters: Any, max_norm: float, total_norm: torch.Tensor, foreach: bool | None = None
    ) -> None:
        parameters = _as_list(parameters)
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not _are_ours(grads):
            return original(parameters, max_norm, total_norm, foreach)
        device = grads[0].device
        limit = xlac.upload(torch.tensor([float(max_norm)], device="cpu"), device)[0]
        factor = (limit / (total_norm.detach().to(device).double() + 1e-6)).clamp(max=1).float()
        for turn in turns.divide(grads):
            members = [grads[position] for position in turn]
            updates.scale(members, members, factor)

    return wrapper


replace(
    torch.nn.utils,
    "clip_grad_norm_",
    cause="torch_xla has put its own there, which calls neither half.",
)(clip_grad.clip_grad_norm_)
