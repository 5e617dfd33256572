"""The dispatcher's collectives, on XLA tensors. See Note [Ranks]."""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import wait_tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from torch_xla_triton.device.ranks.exchange import Exchange
from torch_xla_triton.device.ranks.group import Group
from torch_xla_triton.dispatch.custom_ops import set_xla_kernel
from torch_xla_triton.patching import Function, at_init, leave_uncompiled, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        f"{name} was given an XLA tensor, which only a process group of the back end 'xla' takes."
        ' Use init_process_group("xla") or new_group(backend="xla"), or pass a CPU tensor.'
    )


def _exchange(name: str) -> Exchange:
    group = _resolve_process_group(name)
    if not isinstance(group, Group):
        _refuse(f"A group of the back end '{dist.get_backend(group)}'")
    return group.exchange


def _all_reduce(tensor: torch.Tensor, reduction: str, group: str) -> torch.Tensor:
    if not group:  # From `xla_model.all_reduce`.
        return xlac.BINDINGS._xla_all_reduce(reduction, tensor, 1.0, [], True)
    return _exchange(group).all_reduce(tensor, reduction.upper())


def _all_gather(tensor: torch.Tensor, size: int, group: str) -> torch.Tensor:
    stacked = _exchange(group).all_gather(tensor)
    return stacked.flatten(0, 1) if tensor.dim() else stacked


def _reduce_scatter(tensor: torch.Tensor, reduction: str, size: int, group: str) -> torch.Tensor:
    shape = (len(tensor) // size, *tensor.shape[1:])
    return _exchange(group).reduce_scatter(tensor, reduction.upper(), shape)


def _all_to_all(
    tensor: torch.Tensor, received: list[int], sent: list[int], group: str
) -> torch.Tensor:
    return _exchange(group).all_to_all_single(tensor, received, sent)


def _broadcast(tensor: torch.Tensor, source: int, group: str) -> torch.Tensor:
    return _exchange(group).broadcast(tensor, source)


def _reshard(tensor: torch.Tensor, gathered: int, split: int, group: str) -> torch.Tensor:
    """DTensor's move from shards of one dimension to shards of another."""
    exchange = _exchange(group)
    parts = tensor.tensor_split(exchange.size, split)
    shapes = [parts[exchange.rank].shape] * exchange.size
    is_even = tensor.shape[split] % exchange.size == 0
    return torch.cat(exchange.all_to_all(parts, shapes, are_even=is_even), gathered)


def _for_each(kernel: Function) -> Function:
    return lambda tensors, *args: [kernel(tensor, *args) for tensor in tensors]


_KERNELS: dict[str, Function] = {
    "all_reduce": _all_reduce,
    "all_reduce_coalesced": _for_each(_all_reduce),
    "all_gather_into_tensor": _all_gather,
    "all_gather_into_tensor_coalesced": _for_each(_all_gather),
    "reduce_scatter_tensor": _reduce_scatter,
    "reduce_scatter_tensor_coalesced": _for_each(_reduce_scatter),
    "all_to_all_single": _all_to_all,
    "broadcast": _broadcast,
    # Functionalization gives the result a storage of its own, so it has to be a copy.
    "wait_tensor": torch.clone,
}


@patch("torch.distributed._functional_collectives", "_maybe_wrap_tensor")
def leave_unwrapped(wrap: Function) -> Function:
    """PyTorch puts a result in a subclass that waits for it, whose views do not work on XLA."""
    return lambda result: wait_tensor(result) if result.is_xla else wrap(result)


@at_init()
def _register_collectives() -> None:
    """torch_xla's functional collectives ignore their group. The other operators, through which
    Gloo's and NCCL's groups work, would fall back to copies on the CPU, whose results are dropped.
    """
    kernels = {f"_c10d_functional::{name}": kernel for name, kernel in _KERNELS.items()}
    for name, kernel in (kernels | {"_dtensor::shard_dim_alltoall": _reshard}).items():
        set_xla_kernel(name, functools.partial(leave_uncompiled(storage.on_wrappers), kernel))
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            set_xla_kernel(name, functools.partial(_refuse, name))
