"""The collectives of torch_xla's `xla_model`, which stay lazy. See Note [Ranks]."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from torch_xla_triton.device.ranks import group, transports, world
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

# Each with the position of the tensor, or list of tensors, that it overwrites.
_IN_PLACE = {
    "_xla_all_reduce_inplace": 1,
    "_xla_all_gather_out": 0,
    "_xla_all_gather_coalesced_out": 0,
    "_xla_reduce_scatter_out": 1,
    "_xla_reduce_scatter_coalesced_out": 1,
}
_OTHERS = (
    *("_xla_all_reduce", "_xla_all_gather", "_xla_all_gather_coalesced", "_xla_all_to_all"),
    *("_xla_reduce_scatter", "_xla_reduce_scatter_coalesced", "_xla_collective_permute"),
    *("_xla_send", "_xla_recv"),
)
_gather_into = xlac.BINDINGS._xla_all_gather_out


@patch(xm, "set_replication")
def only_if_launched(set_replication: Function) -> Function:
    """accelerate declares every device that it sees a replica. Only `torch_xla.launch` starts a
    thread for each, so elsewhere the first collective would wait for the others for ever.
    """

    @functools.wraps(set_replication)
    def wrapper(device: torch.device, devices: Sequence[Any]) -> None:
        is_alone = (
            len(devices) > 1
            and "PJRT_LOCAL_PROCESS_RANK" not in os.environ
            and threading.current_thread() is threading.main_thread()
        )
        set_replication(device, [] if is_alone else devices)

    return wrapper


@patch(xlac.BINDINGS, *_IN_PLACE, *_OTHERS)
def only_within_reach(collective: Function) -> Function:
    """Where XLA does not reach the other ranks, a collective would silently leave them out."""

    def wrapper(*args: Any) -> Any:
        world.check_reach()
        return collective(*args)

    return wrapper


@patch(xlac.BINDINGS, "_xla_all_reduce", "_xla_all_reduce_inplace", outermost=True)
def through_the_group(all_reduce: Function) -> Function:
    """Where XLA does not reach the other ranks, their process group does.

    `all_gather`, `collective_broadcast`, `rendezvous` and `mesh_reduce` come here too.
    """
    names = {kind: name for name, kind in transports.XLA_REDUCTIONS.items()}

    def wrapper(kind: str, given: Any, scale: float, groups: Any, pin_layout: bool) -> Any:
        everyone = group.of_all_ranks()
        if everyone is None or groups or kind not in names or world.replica() is not None:
            return all_reduce(kind, given, scale, groups, pin_layout)

        def reduced(tensor: torch.Tensor) -> torch.Tensor:
            result = everyone.exchange.all_reduce(tensor, names[kind])
            return result if scale == 1 else (result * scale).to(tensor.dtype)

        if isinstance(given, torch.Tensor):
            return reduced(given)
        return storage.update_all(list(given), list(map(reduced, given)))

    return wrapper


def write_to_aliases(collective: Function, position: int) -> Function:
    """torch_xla changes the value of a collective's output, and tells none of its aliases."""

    def wrapper(*args: Any) -> Any:
        written = args[position]
        is_single = isinstance(written, torch.Tensor)
        tensors = [written] if is_single else list(written)
        copies = [tensor.detach().clone() for tensor in tensors]
        if not copies:
            return None
        result = collective(
            *args[:position], copies[0] if is_single else copies, *args[position + 1 :]
        )
        storage.update_all(tensors, copies)
        return result

    return wrapper


for _name, _position in _IN_PLACE.items():
    _wrap = functools.partial(write_to_aliases, position=_position)
    patch(xlac.BINDINGS, _name, innermost=True)(_wrap)


@patch(xm, "all_gather", "all_to_all", "collective_permute", "reduce_scatter")
def keep_token_finite(collective: Function) -> Function:
    """After one result with an infinity or a NaN, all the step's later collectives would give NaNs.

    torch_xla orders collectives by a token: a zero, which it adds to each one's input. It
    multiplies that token by the first element of each result.
    """

    @functools.wraps(collective)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if xr.is_spmd() or (group.of_all_ranks() and world.replica() is None):
            return collective(*args, **kwargs)
        device = str(torch_xla.device())
        token = xlac.BINDINGS._get_all_reduce_token(device)
        result = collective(*args, **kwargs)
        first = (result if isinstance(result, torch.Tensor) else result[0]).detach()
        if (first.is_floating_point() or first.is_complex()) and first.numel():
            # Only a collective makes a token. XLA drops this one, whose groups have one member.
            finite = first.reshape(-1)[:1].isnan().float()
            alone = [[replica] for replica in range(xr.global_runtime_device_count())]
            token = _gather_into(finite.clone(), finite, token, 0, 1, alone, False)
            xlac.BINDINGS._set_all_reduce_token(device, token)
        return result

    return wrapper


@patch(xm, "collective_broadcast")
def clear_before_broadcast(broadcast: Function) -> Function:
    """torch_xla multiplies the other ranks' tensors by zero, which leaves their NaNs in the sum."""

    @functools.wraps(broadcast)
    def wrapper(
        tensors: list[torch.Tensor],
        root_ordinal: int = 0,
        groups: Any = None,
        pin_layout: bool = True,
    ) -> None:
        if groups or group.of_all_ranks() is None:
            world.check_reach()  # Before any tensor is cleared.
        is_other = torch.tensor(xr.global_ordinal() != root_ordinal, device="cpu")
        with torch.no_grad():
            for tensor in tensors:
                tensor.masked_fill_(xlac.upload(is_other, tensor.device), 0)
        broadcast(tensors, root_ordinal, groups, pin_layout)

    return wrapper
