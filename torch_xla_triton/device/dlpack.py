"""torch_xla 2.9 allows DLPack only for tensors on its own CPU device.

Here torch implements the protocol, for an ordinary tensor with the same memory. See Note [Shared
tensors].
"""

import functools
from typing import Any

import torch
import torch_xla
from torch.utils.dlpack import DLDeviceType

from torch_xla_triton.device import sharing
from torch_xla_triton.patching import Function, patch, replace
from torch_xla_triton.runtime import backend, memory
from torch_xla_triton.tensors import layouts, storage
from torch_xla_triton.xla import xlac


def _check_torch() -> None:
    if backend.current().on_gpu and not torch.cuda.is_available():
        raise BufferError("DLPack on a GPU needs a CUDA build of torch.")


def _check_type(dtype: torch.dtype) -> None:
    if problem := memory.obstacle(dtype):
        raise BufferError(f"DLPack cannot share this tensor: it {problem}.")


@replace("torch_xla.utils.dlpack", "from_xla_cuda_to_cuda", cause=__doc__)
def from_xla_cuda_to_cuda(tensor: torch.Tensor) -> torch.Tensor:
    """A CUDA tensor that shares an XLA tensor's memory. On the host back end, a CPU tensor."""
    if not (isinstance(tensor, torch.Tensor) and storage.is_lazy(tensor)):
        kind = getattr(tensor, "device", type(tensor).__name__)
        raise TypeError(f"Expected an XLA tensor, but got {kind}.")
    _check_torch()
    _check_type(tensor.dtype)
    if not storage.is_in_base(tensor) or layouts.unknown_since(tensor):
        raise BufferError(
            "DLPack cannot share this tensor, which is conjugated or negated, or whose strides are"
            " unknown. Share a copy from clone(memory_format=torch.contiguous_format)."
        )
    if not tensor.numel():
        device = memory.ordinary_device(tensor.device)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return sharing.lend(tensor)


# The bindings serve programs that imported torch_xla's functions before `init()`.
@replace("torch_xla.utils.dlpack", "to_dlpack", cause=__doc__)
@replace(xlac.BINDINGS, "_to_dlpack", cause=__doc__)
def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    return torch.to_dlpack(from_xla_cuda_to_cuda(xla_tensor))


@replace("torch_xla.utils.dlpack", "from_dlpack", cause=__doc__)
@replace(xlac.BINDINGS, "_from_dlpack", cause=__doc__)
def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    _check_torch()
    ordinary = torch.from_dlpack(ext_tensor)
    _check_type(ordinary.dtype)
    device = memory.xla_device(ordinary.device)
    if device is None:
        raise BufferError(
            f"DLPack cannot share a tensor on {ordinary.device}, since XLA is on"
            f" {memory.ordinary_device(torch_xla.device())}. Copy it with .to('xla')."
        )
    if not ordinary.numel():
        return torch.empty(ordinary.shape, dtype=ordinary.dtype, device=device)
    return sharing.borrow(ordinary, device)


@patch(torch.Tensor, "__dlpack__", cause=__doc__)
def export(method: Function) -> Function:

    @functools.wraps(method)
    def wrapper(self: torch.Tensor, **options: Any) -> Any:
        # torch refuses a tensor that needs a gradient.
        if not storage.is_lazy(self) or self.requires_grad:
            return method(self, **options)
        if options.get("copy"):
            self, options["copy"] = self.clone(), None
        ordinary = from_xla_cuda_to_cuda(self)
        with torch.cuda.device(ordinary.get_device()):
            return method(ordinary, **options)

    return wrapper


@patch(torch.Tensor, "__dlpack_device__", cause=__doc__)
def name_device(method: Function) -> Function:

    @functools.wraps(method)
    def wrapper(self: torch.Tensor) -> tuple[Any, int]:
        if not storage.is_lazy(self):
            return method(self)
        device = memory.ordinary_device(self.device)
        is_cuda = device.type == "cuda"
        return (DLDeviceType.kDLCUDA, device.index) if is_cuda else (DLDeviceType.kDLCPU, 0)

    return wrapper
