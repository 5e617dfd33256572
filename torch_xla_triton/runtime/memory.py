"""An XLA buffer as an ordinary tensor of the same device, and the reverse, with no copy.

Ordinary means CUDA on the GPU back end, and CPU on the host back end. The C++ half is
csrc/pjrt/shared_memory.h.
"""

import functools
from typing import Any

import torch
import torch_xla

from torch_xla_triton import _C
from torch_xla_triton.runtime import backend
from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES, dtype_problem

# What XLA requires of a graph's inputs, on the host. The GPU needs less.
ALIGNMENT = 64
_CPU = torch.device("cpu")

_lenders: dict[_C.Loan, torch.Tensor] = {}


class _WithoutData(torch.Tensor):
    """torch_xla copies a tensor on the host before it uploads it. This one's copy costs nothing."""

    @classmethod
    def __torch_dispatch__(cls, _: Any, types: Any, args: Any, kwargs: Any) -> Any:  # type: ignore[override]
        return _blank(args[0].shape, args[0].dtype)


# Kept, since otherwise one of XLA's threads would free it, and wait for the GIL to do so.
@functools.lru_cache(maxsize=4096)
def _blank(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty((), dtype=dtype, device=_CPU).expand(shape)


def ordinary_device(on_xla: torch.device) -> torch.device:
    gpus = backend.current().gpus
    return torch.device("cuda", gpus[on_xla.index].ordinal) if gpus else _CPU


def xla_device(ordinary: torch.device) -> torch.device | None:
    candidates = (torch_xla.device(), *torch_xla.devices())
    return next((device for device in candidates if ordinary_device(device) == ordinary), None)


def obstacle(dtype: torch.dtype) -> str | None:
    """Completes "the tensor ..." with why its XLA buffer would not be laid out as it is."""
    if torch_xla.runtime.is_spmd():
        return "is spread over devices by SPMD"
    return dtype_problem(dtype)


def wait_for_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def as_ordinary(value: torch.Tensor) -> torch.Tensor:
    """The buffer of an XLA tensor, row-major. It lasts until `value` is changed or the next sync.

    If `value` is used for nothing else, it lasts as long as the result does.
    """
    if xlac.element_type(value) != (name := ELEMENT_TYPES[value.dtype].name):
        value = xlac.convert(value, name)
    if xlac.are_pending([value])[0]:
        xlac.compute([value])
    xlac.wait_for_device()
    return _buffer_of(value)


def _buffer_of(value: torch.Tensor) -> torch.Tensor:
    try:
        address = xlac.BINDINGS._unsafe_buffer_pointer(value)
    except RuntimeError:
        xlac.read_all([value])  # Its error says why, as after a failed check.
        raise
    return tensor_at(address, value.shape, ordinary_device(value.device), value)


def tensor_at(
    address: int, shape: torch.Size, device: torch.device, owner: torch.Tensor
) -> torch.Tensor:
    """It has the dtype of `owner`, and keeps it alive."""
    size = shape.numel() * owner.element_size()
    block = torch._C._construct_storage_from_data_pointer(address, device, size)
    block._xla_owner = owner  # type: ignore[attr-defined]
    return torch.empty(0, dtype=owner.dtype, device=device).set_(block).view(shape)


def _make(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, address: int
) -> tuple[torch.Tensor, _C.Loan]:
    template = torch.Tensor._make_wrapper_subclass(_WithoutData, shape, dtype=dtype, device=_CPU)
    return _C.without_transfer(functools.partial(xlac.upload, template, device), address)


def allocate(
    shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """A new XLA tensor, and its buffer as an ordinary tensor, which the caller must fill."""
    # A running graph may still use the memory. Asking for its address would wait with the GIL.
    xlac.wait_for_device()
    value, _ = _make(shape, dtype, device, 0)
    return value, _buffer_of(value)


def as_xla(ordinary: torch.Tensor, device: torch.device) -> torch.Tensor:
    """An XLA tensor whose buffer is a contiguous, aligned tensor's memory. No graph writes it."""
    value, loan = _make(ordinary.shape, ordinary.dtype, device, ordinary.data_ptr())
    _lenders[loan] = ordinary
    return value


def lenders() -> list[torch.Tensor]:
    """The ordinary tensors whose memory XLA may still use."""
    release_lenders()
    return list(_lenders.values())


def release_lenders() -> None:
    """XLA's threads cannot do this themselves, since they must not wait for the GIL."""
    for loan in list(_lenders):
        if loan.is_over:
            _lenders.pop(loan, None)
