"""The Triton driver. It answers for XLA's device, and for CUDA tensors' once there are any."""

import contextlib
import contextvars
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
import torch_xla
import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.backends.nvidia.driver import ty_to_cpp

from torch_xla_triton import _tensors
from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.launch import device, pointers, streams
from torch_xla_triton.patching import at_init
from torch_xla_triton.runtime import backend
from torch_xla_triton.tensors import storage

# In place of a CUDA module, for a kernel that Triton's own driver has not loaded.
NOT_LOADED = object()
_CACHE_BYTES = 256 << 20

_is_for_xla = contextvars.ContextVar("is_for_xla", default=False)
_has_cuda_tensors = False


@contextlib.contextmanager
def answering_for_xla() -> Iterator[None]:
    """Triton's own driver would compile C for each kernel, and load it where it is not needed."""
    token = _is_for_xla.set(True)
    try:
        yield
    finally:
        _is_for_xla.reset(token)


def cuda_in_use() -> bool:
    """Whether the process has had CUDA tensors. `torch.compile` starts CUDA without any."""
    global _has_cuda_tensors
    if not _has_cuda_tensors and torch.cuda.is_initialized():
        ordinals = range(torch.cuda.device_count())
        _has_cuda_tensors = any(map(_has_allocated, ordinals))
    return _has_cuda_tensors


def _has_allocated(ordinal: int) -> bool:
    return bool(torch.cuda.memory_stats_as_nested_dict(ordinal)["reserved_bytes"]["all"]["peak"])


def tensors_of(args: Iterable[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return list(arguments.tensors_in(pointers.resolved(itertools.chain(args, kwargs.values()))))


def is_ours(args: Collection[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a launch with these arguments goes to XLA, not to Triton's own driver."""
    global _has_cuda_tensors
    tensors = tensors_of(args, kwargs)
    if any(map(storage.is_on_xla, tensors)):
        return True
    # PyTorch's allocator does not know of pinned tensors, or those of another library.
    _has_cuda_tensors = _has_cuda_tensors or any(t.is_cuda or t.is_pinned() for t in tensors)
    return not cuda_in_use() or _has_xla_address((*args, *kwargs.values()))


def _has_xla_address(values: tuple[Any, ...]) -> bool:
    """A kernel may get its tensors only as integers. On CUDA, ours would make it fault."""
    first, end = _tensors.issued_addresses()
    return any(
        _has_xla_address(value)
        if isinstance(value, tuple)
        else isinstance(value, int) and first <= value < end
        for value in values
    )


def _is_native() -> bool:
    """Triton's own driver needs a C compiler, and gives torch a CUDA context."""
    return not _is_for_xla.get() and cuda_in_use()


def _native() -> Any:
    return triton.runtime.driver.default


def _only_native(name: str) -> Any:
    if name.startswith("__") or not torch.cuda.is_available():
        raise AttributeError(
            f"Triton's driver has no '{name}' without a CUDA build of torch and a GPU"
        )
    return _native()


class _Utils:
    def get_device_properties(self, ordinal: int) -> dict[str, int]:
        if _is_native():
            return _native().utils.get_device_properties(ordinal)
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
        if _is_native():
            return _native().utils.load_binary(name, cubin, shared, ordinal)
        return NOT_LOADED, 0, *jit.registers_and_spills(cubin), device.MAX_THREADS

    def unload_module(self, module: Any) -> None:
        if module is not NOT_LOADED:
            _native().utils.unload_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(_only_native(name).utils, name)


class Driver(DriverBase):
    utils = _Utils()

    @classmethod
    def is_active(cls) -> bool:
        return backend.is_started()

    def map_python_to_cpp_type(self, ty: str) -> str:
        return ty_to_cpp(ty)

    def get_current_target(self) -> GPUTarget:
        major, minor = self.get_device_capability()
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_device_capability(self, ordinal: int | None = None) -> tuple[int, int]:
        if _is_native():
            return torch.cuda.get_device_capability(ordinal)
        return divmod(device.gpu().capability, 10)

    def get_current_device(self) -> int:
        return torch.cuda.current_device() if _is_native() else 0

    def get_current_stream(self, device: int | None = None) -> int:
        if not _is_native():
            return 0
        return torch._C._cuda_getCurrentRawStream(
            self.get_current_device() if device is None else device
        )

    def get_active_torch_device(self) -> torch.device:
        if _is_native():
            return torch.device("cuda", self.get_current_device())
        return torch_xla.device()

    def launcher_cls(self, source: Any, metadata: Any) -> object:
        return _native().launcher_cls(source, metadata) if _is_native() else NOT_LOADED

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_device_interface(self) -> Any:
        return torch.cuda if _is_native() else streams

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        if _is_native():
            return _native().get_empty_cache_for_benchmark()
        size = _CACHE_BYTES if backend.current().on_gpu else 1
        return torch.empty(size, dtype=torch.uint8, device="xla")

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()

    def __getattr__(self, name: str) -> Any:
        return getattr(_only_native(name), name)


@at_init()
def _set_tritons_driver() -> None:
    """Triton's own driver needs a CUDA build of torch, and knows nothing of XLA's device."""
    triton.runtime.driver.set_active(Driver())
