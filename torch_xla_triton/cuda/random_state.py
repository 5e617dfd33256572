"""Programs seed, save and restore random state through `torch.cuda`, which does not reach XLA's.

Where there is no CUDA device, the state that they get here is XLA's. Where there is one, it has to
be the bytes that CUDA's generators take, so XLA's state goes with it as an attribute.
"""

import functools
from typing import Any

import torch

from torch_xla_triton.cuda.queries import is_xla
from torch_xla_triton.device import seeding
from torch_xla_triton.patching import Function, patch

_ATTRIBUTE = "xla_rng_state"
_MAX_REMEMBERED = 64
# `clone()` drops the attribute, so XLA's state is also remembered by the bytes of CUDA's.
_remembered: dict[tuple[Any, ...], int] = {}


def _patch(name: str) -> Function:
    return patch(torch.cuda.random, name, aliases=[f"torch.cuda:{name}"], cause=__doc__)


def _counterpart(device: Any) -> int | None:
    """The XLA device's index, or None for the current one: a rank's only GPU has any number."""
    index = device if isinstance(device, int | None) else torch.device(device).index
    return index if index in seeding.devices() else None


def _also(on_xla: Function, on_cuda: Function) -> Function:
    @functools.wraps(on_cuda)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        on_cuda(*args, **kwargs)
        on_xla(*args, **kwargs)

    return wrapper


def _without_cuda(on_xla: Function, on_cuda: Function) -> Function:
    @functools.wraps(on_cuda)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (on_cuda if torch.cuda.is_available() else on_xla)(*args, **kwargs)

    return wrapper


@_patch("get_rng_state")
def _get_both(get_rng_state: Function) -> Function:
    @functools.wraps(get_rng_state)
    def wrapper(device: Any = "cuda") -> torch.Tensor:
        if is_xla(device):
            return seeding.get_rng_state(device)
        index = _counterpart(device)
        if not torch.cuda.is_available():
            return seeding.get_rng_state(index)
        state, own = get_rng_state(device), seeding.get_state(index)
        setattr(state, _ATTRIBUTE, own)
        key = index, *state.tolist()
        _remembered.pop(key, None)
        _remembered[key] = own
        if len(_remembered) > _MAX_REMEMBERED:
            del _remembered[next(iter(_remembered))]
        return state

    return wrapper


@_patch("set_rng_state")
def _set_both(set_rng_state: Function) -> Function:
    @functools.wraps(set_rng_state)
    def wrapper(new_state: torch.Tensor, device: Any = "cuda") -> None:
        index = device if is_xla(device) else _counterpart(device)
        own = getattr(new_state, _ATTRIBUTE, None)
        if torch.cuda.is_available() and not is_xla(device):
            set_rng_state(new_state, device)
            if new_state.numel() > 8 and own is None:
                own = _remembered.get((index, *new_state.tolist()))
                if own is None:
                    return  # It is CUDA's alone. A checkpoint restores XLA's by itself.
        if own is None:
            seeding.set_rng_state(new_state, index)
        else:
            seeding.set_state(own, index)

    return wrapper


for _name in ("manual_seed", "manual_seed_all", "seed", "seed_all"):
    _patch(_name)(functools.partial(_also, getattr(seeding, _name)))
for _name in ("get_rng_state_all", "set_rng_state_all", "initial_seed"):
    _patch(_name)(functools.partial(_without_cuda, getattr(seeding, _name)))
