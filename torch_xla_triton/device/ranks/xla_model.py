"""The collectives of torch_xla's `xla_model`, which stay lazy. See Note [Ranks]."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.runtime as xr

from torch_xla_triton.device.ranks import world
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

Function = Callable[..., Any]

_gather_into = xlac.BINDINGS._xla_all_gather_out


def only_within_reach(collective: Function) -> Function:
    def wrapper(*args: Any) -> Any:
        world.check_reach()
        return collective(*args)

    return wrapper


def write_to_aliases(collective: Function, position: int) -> Function:
    """torch_xla changes the value of the argument at `position`, and tells none of its aliases."""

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


def keep_token_finite(collective: Function) -> Function:
    """torch_xla orders collectives by a zero, which it adds to each one's input.

    It multiplies that token by the first element of each result. After an infinity or a NaN, all
    the later collectives of the step would give NaNs.
    """

    @functools.wraps(collective)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if xr.is_spmd():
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


def clear_before_broadcast(broadcast: Function) -> Function:
    """torch_xla multiplies the other ranks' tensors by zero, which leaves their NaNs in the sum."""

    @functools.wraps(broadcast)
    def wrapper(
        tensors: list[torch.Tensor], root_ordinal: int = 0, *args: Any, **kwargs: Any
    ) -> None:
        world.check_reach()
        is_other = torch.tensor(xr.global_ordinal() != root_ordinal, device="cpu")
        with torch.no_grad():
            for tensor in tensors:
                tensor.masked_fill_(xlac.upload(is_other, tensor.device), 0)
        broadcast(tensors, root_ordinal, *args, **kwargs)

    return wrapper
