"""`torch.cuda`'s queries and device guard refuse an XLA device, which code written for CUDA passes
them as `x.device`.

Here they answer for its GPU. None of this needs a CUDA build of torch.
"""

import functools
import os
import resource
import warnings
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.variables import ctx_manager

from torch_xla_triton import _C
from torch_xla_triton.compile.constants import fold_while_compiling
from torch_xla_triton.device import device_module
from torch_xla_triton.launch import device as devices
from torch_xla_triton.launch.streams import Stream
from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.runtime import backend
from torch_xla_triton.xla import xlac

# What the host back end's imaginary Hopper has in place of `DeviceInfo.torch_properties`.
_ON_HOST = {
    **dict.fromkeys(("is_integrated", "is_multi_gpu_board"), 0),
    **dict.fromkeys(("pci_bus_id", "pci_device_id", "pci_domain_id"), 0),
    "L2_cache_size": 50 << 20,
    "max_threads_per_multi_processor": 2048,
    "regs_per_multiprocessor": 65536,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_multiprocessor": 228 << 10,
    "total_memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
}


def is_xla(device: Any) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "xla"
    return isinstance(device, torch.device) and device.type == "xla"


class Properties:
    """The fields of `torch.cuda.get_device_properties`."""

    total_memory: int

    def __init__(self, gpu: Any) -> None:
        self.name = self.gcnArchName = getattr(gpu, "name", "XLA host back end")
        self.major, self.minor = divmod(gpu.capability, 10)
        self.multi_processor_count = gpu.multiprocessors
        self.shared_memory_per_block_optin = gpu.max_shared_bytes
        self.warp_size = 32
        vars(self).update(getattr(gpu, "torch_properties", _ON_HOST))

    def __repr__(self) -> str:
        return f"Properties({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


_properties_of = functools.cache(Properties)


def _properties(device: Any) -> Properties:
    gpus, index = backend.current().gpus, torch.device(device).index or 0
    if gpus and index >= len(gpus):
        raise ValueError(f"There is no {device}: this process has {len(gpus)} GPUs.")
    return _properties_of(gpus[index] if gpus else devices.gpu())


def _memory(field: str, device: Any) -> int:
    """What XLA's allocator has in use. On the host back end, it is the process's peak instead."""
    if not backend.current().on_gpu:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    info: Any = xm.get_memory_info(torch.device(device_module.name_of(device)))
    return info[field]


def _free_and_total(device: Any) -> tuple[int, int]:
    total = _properties(device).total_memory
    limit = _memory("bytes_limit", device) if backend.current().on_gpu else total
    return limit - _memory("bytes_used", device), total


def _reset_peak(device: Any) -> None:
    if not backend.current().on_gpu:
        warnings.warn("The host back end cannot reset its peak memory.", stacklevel=3)
        return
    place = torch.device(device_module.name_of(device))
    _C.reset_peak_at_next_query()
    xm.get_memory_info(place)


# By their names in `torch.cuda`. Its `get_device_name` and `get_device_capability` call the first.
ANSWERS: dict[str, Function] = {
    "get_device_properties": _properties,
    "mem_get_info": _free_and_total,
    "memory_allocated": functools.partial(_memory, "bytes_used"),
    "memory_reserved": functools.partial(_memory, "bytes_used"),
    "max_memory_allocated": functools.partial(_memory, "peak_bytes_used"),
    "max_memory_reserved": functools.partial(_memory, "peak_bytes_used"),
    "reset_peak_memory_stats": _reset_peak,
    "synchronize": device_module.synchronize,
    "set_device": device_module.set_device,
    "current_stream": Stream,
    "default_stream": Stream,
}


def answer_for_xla(query: Function, answer: Function) -> Function:
    @functools.wraps(query)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        return answer(device) if is_xla(device) else query(*args, **kwargs)

    return fold_while_compiling(wrapper) if answer is _properties else wrapper


for _name, _answer in ANSWERS.items():
    patch(torch.cuda, _name, cause=__doc__)(functools.partial(answer_for_xla, answer=_answer))


@at_init()
def _tell_dynamo() -> None:
    """Dynamo has its own copy of `current_stream`, and does not know that `Properties` is fixed."""
    CudaInterface.current_stream = staticmethod(torch.cuda.current_stream)
    dynamo_utils.common_constant_types.add(Properties)


@patch(torch.cuda.device, "__init__", cause=__doc__)
def remember_xla_device(init: Function) -> Function:

    @functools.wraps(init)
    def wrapper(self: Any, device: Any) -> None:
        if is_xla(device):
            self._xla_device, device = device, -1  # PyTorch's guard does nothing for -1.
        init(self, device)

    return wrapper


@patch(torch.cuda.device, "__enter__", cause=__doc__)
def enter_xla_device(enter: Function) -> Function:
    @functools.wraps(enter)
    def wrapper(self: Any) -> None:
        if hasattr(self, "_xla_device") and xlac.runtime_is_initialized():
            self._xla_guard = device_module.device(self._xla_device)
            self._xla_guard.__enter__()
        enter(self)

    return wrapper


@patch(torch.cuda.device, "__exit__", cause=__doc__)
def leave_xla_device(exit: Function) -> Function:
    @functools.wraps(exit)
    def wrapper(self: Any, *exception: Any) -> bool:
        if hasattr(self, "_xla_guard"):
            self._xla_guard.__exit__(None, None, None)
        return exit(self, *exception)

    return wrapper


@patch(ctx_manager.CUDADeviceVariable, "create")
def compile_without_guard(create: Function) -> Function:
    """Dynamo's stand-in for the guard refuses an XLA device. A compiled launch needs no guard."""

    @functools.wraps(create)
    def wrapper(tx: Any, device: Any, **kwargs: Any) -> Any:
        return ctx_manager.NullContextVariable() if is_xla(device) else create(tx, device, **kwargs)

    return wrapper
