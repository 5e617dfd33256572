"""torch_xla 2.9 refuses `to("cuda")`, and makes its other copies with CUDA tensors on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_xla_triton.runtime import memory
from torch_xla_triton.tensors import layouts, storage

Function = Callable[..., Any]


@dataclass(frozen=True)
class Copies:
    """XLA kernels that copy on the device, on torch's current stream, and wait for the copy."""

    # Of the tensors that can see XLA's memory. Others go through the host.
    device_type: str

    def to_copy(self, kernel: Function, source: Any, **options: Any) -> torch.Tensor:
        if not torch.is_tensor(source):
            # PyTorch unwraps the tensor that stands for a number, as in `x | True`.
            return kernel(torch.from_numpy(np.array(source)), **options)
        device, dtype = options.get("device") or source.device, options.get("dtype") or source.dtype
        order = options.get("memory_format")
        order = None if order is torch.preserve_format else order
        if device.type == "xla" and self._is_direct(source, dtype):
            result = _to_xla(source, dtype, device)
            if not storage.is_lazy(result) or (order is None and source.is_contiguous()):
                return result
            return layouts.like(
                result, torch.empty_like(source, device="meta", memory_format=order).stride()
            )
        # Also for the CPU, since `kernel` would hold the GIL while it waits for the device.
        if device.type not in ("cpu", "cuda"):
            return kernel(source, **options)
        destination = torch.empty(
            source.shape,
            dtype=dtype,
            device=device,
            pin_memory=bool(options.get("pin_memory")),
            memory_format=order,
        )
        return self.copy_(destination, source)

    def copy(
        self, kernel: Function, destination: torch.Tensor, source: torch.Tensor, *args: Any
    ) -> torch.Tensor:
        if torch.is_tensor(source) and self._is_direct(source, destination.dtype):
            source = _to_xla(source, destination.dtype, destination.device)
        return kernel(destination, source, *args)

    def copy_(self, destination: torch.Tensor, source: torch.Tensor, *args: Any) -> torch.Tensor:
        if self._is_direct(destination, source.dtype):
            buffer = memory.as_ordinary(source)
            destination.copy_(buffer)
            memory.wait_for_stream(buffer.device)  # XLA may reuse the buffer from here on.
        elif destination.is_cuda:
            destination.copy_(source.cpu())
        else:
            torch._copy_from(source, destination, *args)
        return destination

    def _is_direct(self, other: torch.Tensor, dtype_on_xla: torch.dtype) -> bool:
        return (
            other.device.type == self.device_type
            and other.numel() > 0
            and memory.obstacle(dtype_on_xla) is None
        )


def _to_xla(source: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    value, buffer = memory.allocate(source.shape, dtype, device)
    buffer.copy_(source.detach())
    memory.wait_for_stream(buffer.device)
    return value
