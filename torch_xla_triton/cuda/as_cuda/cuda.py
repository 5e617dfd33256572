"""What rewritten code gets for `torch.cuda`. See Note [As CUDA].

Each function works out which XLA device the caller means, and cuda/queries.py answers for that.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torch_xla_triton import _C
from torch_xla_triton.compile.constants import fold_while_compiling
from torch_xla_triton.cuda import queries
from torch_xla_triton.cuda.as_cuda import importing, numbering, tensor_types
from torch_xla_triton.cuda.as_cuda.device_names import means_xla, resolved
from torch_xla_triton.device import device_module
from torch_xla_triton.launch import streams
from torch_xla_triton.patching import Function
from torch_xla_triton.runtime import backend, options
from torch_xla_triton.xla import xlac


def __getattr__(name: str) -> Any:
    if importing.is_whole_program and name in tensor_types.BY_NAME:
        return tensor_types.BY_NAME[name]
    return getattr(torch.cuda, name)


def _query(name: str) -> Function:
    def query(device: Any = None) -> Any:
        return getattr(torch.cuda, name)(resolved(device))

    query.__name__ = query.__qualname__ = name
    return query


globals().update({name: _query(name) for name in (*queries.ANSWERS, "device")})
get_device_name = fold_while_compiling(_query("get_device_name"))
get_device_capability = fold_while_compiling(_query("get_device_capability"))


reset_max_memory_allocated = reset_max_memory_cached = _query("reset_peak_memory_stats")


def set_device(device: Any) -> None:
    if not (importing.is_whole_program and numbering.choose(device)):
        torch.cuda.set_device(resolved(device))


def memory_stats(device: Any = None) -> Any:
    if not queries.is_xla(place := resolved(device)):
        return torch.cuda.memory_stats(device)
    used, peak = torch.cuda.memory_allocated(place), torch.cuda.max_memory_allocated(place)
    kinds = "allocated_bytes", "active_bytes", "reserved_bytes"
    known = {f"{kind}.all.current": used for kind in kinds}
    return collections.defaultdict(int, known | {f"{kind}.all.peak": peak for kind in kinds})


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    if not queries.is_xla(resolved(device)):
        return torch.cuda.memory_summary(device, abbreviated)
    return "\n".join(f"{name}: {size >> 20} MiB" for name, size in memory_stats(device).items())


def ipc_collect() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()


@fold_while_compiling
def is_available() -> bool:
    return not (importing.is_whole_program and numbering.are_hidden())


is_initialized = is_available


def init() -> None:
    pass


@fold_while_compiling
def device_count() -> int:
    if backend.current().on_gpu:
        gpus = _C.list_devices()
        return len(numbering.visible(gpus) if importing.is_whole_program else gpus)
    # Each rank of the host back end stands for a GPU.
    local_ranks = options.current_process().local_size
    return max(options.client_options("host")["cpu_device_count"], local_ranks)


@fold_while_compiling
def current_device() -> int:
    if not means_xla():
        return torch.cuda.current_device()
    return device_module.current_device() if xlac.runtime_is_initialized() else 0


def device_of(tensor: Any) -> Any:
    return torch.cuda.device(tensor.device) if tensor.is_xla else torch.cuda.device_of(tensor)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return including_emulation or get_device_capability()[0] >= 8


def is_tf32_supported() -> bool:
    return get_device_capability()[0] >= 8


def is_current_stream_capturing() -> bool:
    return not means_xla() and torch.cuda.is_current_stream_capturing()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    torch.cuda.set_rng_state(new_state, resolved("cuda" if device is None else device))


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.cuda.get_rng_state(resolved("cuda" if device is None else device))


class _NoProfiler:
    """`torch.cuda.nvtx`, which in a CPU build only raises."""

    range_push = range_pop = range_start = range_end = mark = staticmethod(lambda *_: 0)

    @staticmethod
    @contextlib.contextmanager
    def range(*message: Any, **fields: Any) -> Iterator[None]:
        yield


nvtx = torch.cuda.nvtx if torch.backends.cuda.is_built() else _NoProfiler


class _Philox:
    """CUDA's default generator, for kernels that take a seed and an offset from its state.

    XLA's state is one number. So the offset always reads 0, and adding to it changes the seed.
    """

    def __init__(self, index: int) -> None:
        self.device = torch.device(resolved(index))

    def initial_seed(self) -> int:
        return device_module.get_rng_state(self.device).view(torch.int64).item()  # type: ignore[return-value]

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> None:
        self._move_to(self.initial_seed(), offset)

    def get_state(self) -> torch.Tensor:
        return torch.tensor([self.initial_seed(), 0], device="cpu").view(torch.uint8)

    def set_state(self, state: torch.Tensor) -> None:
        self._move_to(*state.view(torch.int64).tolist())

    def manual_seed(self, seed: int) -> "_Philox":
        self._move_to(seed, 0)
        return self

    def _move_to(self, seed: int, offset: int) -> None:
        device_module.manual_seed(hash((seed, offset)) if offset else seed, self.device)


class _Generators:
    def __getitem__(self, index: int) -> Any:
        return _Philox(index) if means_xla() else torch.cuda.default_generators[index]


default_generators = _Generators()


class Stream(streams.Stream):
    def __new__(cls, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        if queries.is_xla(resolved(device)):
            return super().__new__(cls)
        return torch.cuda.Stream(device, *args, **kwargs)

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(resolved(device))


class Event(streams.Event):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls) if means_xla() else torch.cuda.Event(*args, **kwargs)


def stream(stream: Any) -> Any:
    is_real = stream is not None and not isinstance(stream, streams.Stream)
    return torch.cuda.stream(stream) if is_real else contextlib.nullcontext()


def set_stream(stream: Any) -> None:
    if not isinstance(stream, streams.Stream):
        torch.cuda.set_stream(stream)


class CUDAGraph:
    """A CUDA graph would capture none of XLA's work, and then replay nothing."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if means_xla():
            raise NotImplementedError(
                "A CUDA graph cannot capture work on XLA tensors: use torch_xla_triton.replay."
            )
        return torch.cuda.CUDAGraph(*args, **kwargs)
