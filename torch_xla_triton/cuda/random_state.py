"""Programs seed, save and restore random state through `torch.cuda`, which does not reach XLA's.

Where there is no CUDA device, the state that they get here is XLA's. Where there is one, it is
CUDA's bytes and then XLA's. Anything but bytes would be lost by a copy, or by a load into a tensor.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from torch_xla_triton.cuda.queries import is_xla
from torch_xla_triton.device import seeding
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.xla import xlac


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
        cudas = bytes(get_rng_state(device).tolist())
        return seeding.as_tensor(cudas + seeding.state_bytes(index))

    return wrapper


@_patch("set_rng_state")
def _set_both(set_rng_state: Function) -> Function:
    @functools.wraps(set_rng_state)
    def wrapper(new_state: torch.Tensor, device: Any = "cuda") -> None:
        if is_xla(device):
            return seeding.set_rng_state(new_state, device)
        if torch.cuda.is_available():
            cudas, xlas = seeding.parts_of(new_state)
            set_rng_state(seeding.as_tensor(cudas or xlas), device)
            if not xlas:
                return  # It is from a program without XLA.
        seeding.set_rng_state(new_state, _counterpart(device))

    return wrapper


@_patch("set_rng_state_all")
def _set_all(set_rng_state_all: Function) -> Function:
    @functools.wraps(set_rng_state_all)
    def wrapper(new_states: Iterable[torch.Tensor]) -> None:
        new_states = list(new_states)
        if not torch.cuda.is_available():
            return seeding.set_rng_state_all(new_states)
        # Until XLA starts, its devices share one state.
        if len({seeding.parts_of(each)[1] for each in new_states}) > 1:
            xlac.start_runtime()
        set_rng_state_all(new_states)

    return wrapper


for _name in ("manual_seed", "manual_seed_all", "seed", "seed_all"):
    _patch(_name)(functools.partial(_also, getattr(seeding, _name)))
for _name in ("get_rng_state_all", "initial_seed"):
    _patch(_name)(functools.partial(_without_cuda, getattr(seeding, _name)))
