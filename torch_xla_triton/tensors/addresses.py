"""`data_ptr()` of XLA tensors and their storages.

Note [Addresses]

XLA moves buffers as it likes, so a tensor has no address until its graph runs. But code compares
addresses, to see what shares memory or is aligned, and hands them to kernels. So each memory gets a
range of made-up ones when it is first asked. No two ranges ever overlap, and none can be read.
"""

import functools
from collections.abc import Callable

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.patching import at_init, patch
from torch_xla_triton.tensors import geometry

# Where the memory that a lazy tensor lies in starts.
start_of_memory = _tensors.memory_address


@at_init()
def answer_for_tensors() -> None:
    """Code compares tensors' addresses and passes them to kernels, but XLA tensors have none."""
    _tensors.replace_data_ptr(torch._C.TensorBase.data_ptr)


@patch(torch.UntypedStorage, "data_ptr")
def answer_for_storages(data_ptr: Callable[[torch.UntypedStorage], int]) -> Callable[..., int]:
    """Code compares storages' addresses to see what shares memory, but XLA's have none."""

    @functools.wraps(data_ptr)
    def wrapper(self: torch.UntypedStorage) -> int:
        return (
            _tensors.storage_address(self._cdata) if self.device.type == "xla" else data_ptr(self)
        )

    return wrapper


def tensor_at(address: int, dtype: torch.dtype) -> torch.Tensor | None:
    """The elements from `address` to the end of its memory. None if no XLA tensor has it."""
    memory = _tensors.memory_at(address) if 0 < address < 2**63 else None
    if memory is None:
        return None
    offset, remainder = divmod(address - start_of_memory(memory), dtype.itemsize)
    if remainder:
        raise ValueError(f"A pointer to {dtype} is {remainder} bytes off its alignment.")
    return geometry.view_at(memory, dtype, [memory.nbytes // dtype.itemsize - offset], [1], offset)
