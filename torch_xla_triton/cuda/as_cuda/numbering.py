"""Which GPU a number means, in a program that is run as CUDA's from end to end.

A CUDA process sees every GPU and uses those that it names. XLA takes its GPUs when it starts, and
numbers them from 0. So a rank takes one GPU, and every number means that one. So does a child
process that calls `set_device` before it has any tensor, as the workers of `mp.spawn` do.
"""

import multiprocessing
import os
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_triton import _C
from torch_xla_triton.runtime import options
from torch_xla_triton.xla import xlac

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# As the driver found it.
_visible_at_start: str | None = None
_chosen: int | None = None


def follow_the_program() -> None:
    global _visible_at_start
    _visible_at_start = os.environ.get(_VISIBLE)
    options.narrow_gpus = _to_take


def has_one_gpu() -> bool:
    is_rank = options.current_process().world_size > 1 or (
        dist.is_initialized() and dist.get_world_size() > 1
    )
    return _chosen is not None or (is_rank and not options.flag("XLA_USE_SPMD"))


def choose(device: Any) -> bool:
    """For `set_device`. False if XLA has to be told."""
    global _chosen
    if not has_one_gpu() and multiprocessing.parent_process() and not xlac.runtime_is_initialized():
        _chosen = device if isinstance(device, int) else torch.device(device).index or 0
    return has_one_gpu()


def are_hidden() -> bool:
    """Whether the program has hidden all GPUs from itself, to run on the CPU."""
    now = os.environ.get(_VISIBLE)
    return now != _visible_at_start and now is not None and now.strip() in ("", "-1")


def visible(gpus: list[_C.DeviceInfo]) -> list[_C.DeviceInfo]:
    """Scripts set CUDA_VISIBLE_DEVICES in their first lines, but the driver has read it by then."""
    now = os.environ.get(_VISIBLE)
    if now in (None, _visible_at_start) or are_hidden() or not gpus:
        return gpus
    names = _names(_visible_at_start) if _visible_at_start else map(str, range(len(gpus)))
    found = [gpu for gpu, name in zip(gpus, names, strict=False) if name in _names(now or "")]
    if not found:
        raise RuntimeError(
            f"The program has set {_VISIBLE}={now}, but none of those GPUs could be seen when it"
            " started. Set the variable in the shell instead."
        )
    return found


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _to_take(gpus: list[_C.DeviceInfo]) -> list[_C.DeviceInfo]:
    gpus = visible(gpus)
    if _chosen is None or not gpus:
        return gpus
    if _chosen >= len(gpus):
        raise RuntimeError(f"There is no cuda:{_chosen}: this process sees {len(gpus)} GPUs.")
    return [gpus[_chosen]]
