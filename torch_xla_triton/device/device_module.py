"""PyTorch and libraries expect a module like `torch.cuda` for each device type, and torch_xla 2.9
provides no `torch.xla`.

Checkpointing and `fork_rng` use it to draw the same random numbers twice.
"""

import contextlib
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from torch_xla_triton.device import seeding
from torch_xla_triton.device.seeding import Device
from torch_xla_triton.launch import streams
from torch_xla_triton.patching import provide_as
from torch_xla_triton.xla import graphs, xlac

provide_as("torch.xla", __name__)

# Checkpointing saves a device's random state only if this is set.
_initialized = True

manual_seed, manual_seed_all = seeding.manual_seed, seeding.manual_seed_all
seed, seed_all, initial_seed = seeding.seed, seeding.seed_all, seeding.initial_seed
get_rng_state, get_rng_state_all = seeding.get_rng_state, seeding.get_rng_state_all
set_rng_state, set_rng_state_all = seeding.set_rng_state, seeding.set_rng_state_all


def name_of(which: Device) -> str:
    index = which if isinstance(which, int | None) else torch.device(which).index
    return f"xla:{current_device() if index is None else index}"


def is_available() -> bool:
    return True


def device_count() -> int:
    return len(xm.get_xla_supported_devices())


def current_device() -> int:
    return torch_xla.device().index


def device(which: Device) -> contextlib.AbstractContextManager[Any]:
    return graphs.default_device(name_of(which))


def set_device(which: Device) -> None:
    xlac.BINDINGS._xla_set_default_device(name_of(which))


def synchronize(device: Device = None) -> None:
    with graphs.default_device(name_of(device)):
        torch_xla.sync()
    xm.wait_device_ops()


def empty_cache() -> None:
    """XLA keeps its memory pool for the life of the process."""


Event = streams.Event
Stream = streams.Stream


def current_stream(device: Device = None) -> Stream:
    return Stream(name_of(device))


def stream(which: Stream | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()
