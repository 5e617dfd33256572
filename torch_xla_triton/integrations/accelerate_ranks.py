"""What accelerate does for several ranks on CUDA, where it makes a process group and uses DDP.

On XLA it only averages the gradients, inside the optimizer's step.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from torch_xla_triton.device.ranks import group
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.runtime import options
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

_BYTES_IN_A_BROADCAST = 250 * 2**20  # As in DDP.


@patch("accelerate.state:PartialState", "__init__")
def with_process_group(initialize: Function) -> Function:
    """On XLA, accelerate makes no process group, and knows the local rank only under torchrun."""
    is_first_call = True

    @functools.wraps(initialize)
    def wrapper(state: Any, cpu: bool = False, **kwargs: Any) -> None:
        nonlocal is_first_call
        # Each use of the state comes here, also after the program has destroyed the group.
        is_first, is_first_call = is_first_call, False
        are_ranks = (
            options.current_process().world_size > 1
            and sys.modules["accelerate.state"].is_torch_xla_available()
            and not (cpu or xr.is_spmd())
        )
        if is_first and are_ranks and not dist.is_initialized():
            method = kwargs.get("init_method") or "xla://"
            dist.init_process_group("xla", method, timeout=kwargs.get("timeout"))
        initialize(state, cpu, **kwargs)
        if _ranks_of(state) and state.local_process_index < 0:
            state.local_process_index = xr.local_ordinal()

    return wrapper


def _ranks_of(accelerator: Any) -> group.Group | None:
    return group.of_all_ranks() if accelerator.distributed_type == "XLA" else None


def _replicated(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Each once, without the shards of `fully_shard` and of torch_xla's FSDP."""
    return [
        tensor
        for tensor in dict.fromkeys(tensors)
        if storage.is_lazy(tensor) and not getattr(tensor, "_is_sharded", False)
    ]


def _saved_buffers(model: torch.nn.Module) -> list[torch.Tensor]:
    return [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


@patch("accelerate.accelerator:Accelerator", "prepare_model")
def with_weights_of_rank_0(prepare: Function) -> Function:
    """On XLA, ranks that have initialized a model differently would train different models."""

    @functools.wraps(prepare)
    def wrapper(
        accelerator: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        is_new = not getattr(model, "_is_accelerate_prepared", False)
        model = prepare(accelerator, model, device_placement, evaluation_mode)
        ranks = _ranks_of(accelerator)
        if ranks and is_new and not evaluation_mode and _is_trained(model):
            state = [t.detach() for t in _replicated([*model.parameters(), *model.buffers()])]
            dist._broadcast_coalesced(ranks, state, _BYTES_IN_A_BROADCAST, 0)
        return model

    return wrapper


def _is_trained(model: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


@patch("accelerate.accelerator:Accelerator", "backward")
def with_mean_gradients(backward: Function) -> Function:
    """On XLA, what clips or reads gradients before the step would see only this rank's. Ranks that
    used different parameters would pair the wrong gradients, and running statistics would drift.
    """

    @functools.wraps(backward)
    def wrapper(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        backward(accelerator, *args, **kwargs)
        if (ranks := _ranks_of(accelerator)) is None:
            return
        if accelerator.sync_gradients:
            models = list(filter(_is_trained, accelerator._models))
            holders = [model.parameters() for model in models]
            holders += [
                each["params"] for held in accelerator._optimizers for each in held.param_groups
            ]
            _average_gradients(_replicated(p for holder in holders for p in holder), ranks)
            if buffers := _replicated(b for model in models for b in _saved_buffers(model)):
                xm.collective_broadcast([buffer.data for buffer in buffers])
        accelerator.gradient_state.is_xla_gradients_synced = True

    return wrapper


def _average_gradients(parameters: list[torch.Tensor], ranks: group.Group) -> None:
    are_used = [parameter.grad is not None for parameter in parameters]
    if xlac.may_execute():
        are_used = ranks.exchange.on_any_rank(are_used)
    gradients = []
    for parameter, is_used in zip(parameters, are_used, strict=True):
        if is_used:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad.data)
    xm.all_reduce("sum", gradients, scale=1 / ranks.size())
