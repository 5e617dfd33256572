"""Copies between XLA and CUDA tensors on the device. Each runs on torch's stream, and waits."""

from typing import Any

import numpy as np
import torch

from torch_xla_triton.dispatch import Stage, override, registry
from torch_xla_triton.patching import Function, at_init
from torch_xla_triton.runtime import backend, memory
from torch_xla_triton.tensors import layouts, storage


@at_init()
def _wait_for_cuda() -> None:
    """With these layers every cast passes through Python, so they wait until torch starts CUDA."""
    torch.cuda._lazy_call(lambda: registry.install_stage(Stage.CUDA_COPIES))


@override("_to_copy", Stage.CUDA_COPIES)
def _to_copy(kernel: Function, source: Any, **options: Any) -> torch.Tensor:
    """torch_xla refuses `to("cuda")`, and copies from CUDA through the host."""
    if not torch.is_tensor(source):
        # PyTorch unwraps the tensor that stands for a number, as in `x | True`.
        return kernel(torch.from_numpy(np.array(source)), **options)
    device, dtype = options.get("device") or source.device, options.get("dtype") or source.dtype
    order = options.get("memory_format")
    order = None if order is torch.preserve_format else order
    if device.type == "xla" and _is_direct(source, dtype):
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
    return _copy_into(kernel, destination, source)


@override("copy", Stage.CUDA_COPIES)
def _copy(
    kernel: Function, destination: torch.Tensor, source: torch.Tensor, *args: Any
) -> torch.Tensor:
    """torch_xla copies from CUDA through the host."""
    if torch.is_tensor(source) and _is_direct(source, destination.dtype):
        source = _to_xla(source, destination.dtype, destination.device)
    return kernel(destination, source, *args)


@override("copy_", Stage.CUDA_COPIES)
def _copy_into(
    _: Function, destination: torch.Tensor, source: torch.Tensor, *args: Any
) -> torch.Tensor:
    """torch_xla copies to CUDA through the host."""
    if _is_direct(destination, source.dtype):
        buffer = memory.as_ordinary(source)
        destination.copy_(buffer)
        memory.wait_for_stream(buffer.device)  # XLA may reuse the buffer from here on.
    elif destination.is_cuda:
        destination.copy_(source.cpu())
    else:
        torch._copy_from(source, destination, *args)
    return destination


def _is_direct(other: torch.Tensor, dtype_on_xla: torch.dtype) -> bool:
    """Whether `other` can see XLA's memory. If not, the copy goes through the host."""
    return (
        other.device.type == ("cuda" if backend.current().on_gpu else "cpu")
        and other.numel() > 0
        and memory.obstacle(dtype_on_xla) is None
    )


def _to_xla(source: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    value, buffer = memory.allocate(source.shape, dtype, device)
    buffer.copy_(source.detach())
    memory.wait_for_stream(buffer.device)
    return value
