"""The Triton driver. It answers for XLA's device, and for CUDA tensors' once there may be any."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch_xla
import triton
from triton.backends.compiler import GPUTarget

from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.launch import device
from torch_xla_triton.runtime import backend
from torch_xla_triton.tensors import storage

# In place of a CUDA module, for a kernel that Triton's own driver has not loaded.
NOT_LOADED = object()

_is_for_xla = contextvars.ContextVar("is_for_xla", default=False)


@contextlib.contextmanager
def answering_for_xla() -> Iterator[None]:
    """Triton's own driver would compile C for each kernel, and load it where it is not needed."""
    token = _is_for_xla.set(True)
    try:
        yield
    finally:
        _is_for_xla.reset(token)


def cuda_in_use() -> bool:
    """Asking Triton's own driver anything would give torch a CUDA context, so we put that off."""
    return torch.cuda.is_initialized() or (
        not backend.current().on_gpu and torch.cuda.is_available()
    )


def is_ours(args: Iterable[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a launch with these arguments goes to XLA, not to Triton's own driver."""
    values = itertools.chain(args, kwargs.values())
    return any(map(storage.is_on_xla, arguments.tensors_in(values))) or not cuda_in_use()


class _XlaDriver:
    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", device.gpu().capability, 32)

    def get_device_capability(self, ordinal: int | None = None) -> tuple[int, int]:
        return divmod(device.gpu().capability, 10)

    def get_active_torch_device(self) -> torch.device:
        return torch_xla.device()

    def launcher_cls(self, source: Any, metadata: Any) -> object:
        return NOT_LOADED


class _XlaUtils:
    def get_device_properties(self, ordinal: int) -> dict[str, int]:
        gpu = device.gpu()
        return {
            "max_shared_mem": gpu.max_shared_bytes,
            "max_num_regs": gpu.max_registers,
            "multiprocessor_count": gpu.multiprocessors,
            "warpSize": 32,
            "sm_clock_rate": gpu.clock_khz,
            "mem_clock_rate": gpu.memory_clock_khz,
            "mem_bus_width": gpu.memory_bus_bits,
        }

    def load_binary(self, name: str, cubin: bytes, shared: int, ordinal: int) -> tuple[Any, ...]:
        return NOT_LOADED, 0, *jit.registers_and_spills(cubin), device.MAX_THREADS


def _choose(ours: object, name: str, path: str) -> Any:
    if (_is_for_xla.get() or not cuda_in_use()) and hasattr(ours, name):
        return getattr(ours, name)
    if not torch.cuda.is_available():
        raise AttributeError(
            f"Triton's driver has no '{name}' without a CUDA build of torch and a GPU"
        )
    native = triton.runtime.driver.default
    return getattr(getattr(native, path) if path else native, name)


class _Utils:
    _ours = _XlaUtils()

    def __getattr__(self, name: str) -> Any:
        return _choose(self._ours, name, "utils")

    def unload_module(self, module: Any) -> None:
        if module is not NOT_LOADED:
            self.__getattr__("unload_module")(module)


class Driver:
    _ours = _XlaDriver()
    utils = _Utils()

    def __getattr__(self, name: str) -> Any:
        return _choose(self._ours, name, "")
