"""XLA tensors that share their memory with another library's, which torch_xla 2.9 dropped.

Note [Shared tensors]

The base of a shared tensor has a buffer that is a view of the shared memory. Graphs read it when
they run, and none writes it: an in-place operator gives the tensor a new value, as it always does.

Writes reach the other side at each sync. The sync first waits for torch's stream, so that the graph
sees the other library's writes. Then it waits for the graph, and copies any new value into the
shared memory. By then no pending operator needs the old one.
"""

import contextlib
import operator
from collections.abc import Iterator

import torch
import torch_xla

from torch_xla_triton.patching import Function
from torch_xla_triton.runtime import memory
from torch_xla_triton.tensors import geometry, storage
from torch_xla_triton.xla import graphs, xlac
from torch_xla_triton.xla.locking import exclusive

_shares: dict[torch.UntypedStorage, "_Share"] = {}


class _Share:
    """One shared memory, as an XLA tensor and as an ordinary one."""

    def __init__(
        self, base: torch.Tensor, ordinary: torch.Tensor, window: Function = torch.detach
    ) -> None:
        """`window` gives the part of either tensor that is shared. The rest is only read."""
        self.base, self.ordinary, self._window = base, ordinary, window
        self.point_at_memory()

    def point_at_memory(self) -> None:
        """Gives the base the shared memory as its value. Its views are derived again from that."""
        storage.overwrite(self.base, memory.as_xla(self.ordinary, self.base.device))
        self.clean_state = self._state()

    def _state(self) -> tuple[int, int]:
        """Changes with each write: an operator raises the counter, and a launch sets a value."""
        value = storage.unwrap(storage.base_of(self.base))
        return graphs.tensor_id(value), torch._functionalize_mutation_counter(self.base)

    @property
    def is_written(self) -> bool:
        return self._state() != self.clean_state

    def write_back(self) -> None:
        if self.is_written:
            value = storage.unwrap(self.base)
            if xlac.are_pending([value])[0]:
                return  # The sync was of another device.
            try:
                written = memory.as_ordinary(value)
            except RuntimeError:
                # It is spoiled, so the write is dropped. Otherwise every later sync would raise.
                self.point_at_memory()
                raise
            self._window(self.ordinary).copy_(self._window(written))
            memory.wait_for_stream(self.ordinary.device)
        self.point_at_memory()


def _forget_unused() -> None:
    for block, share in list(_shares.items()):
        # With two uses, this key and `share.base`, the program no longer has the tensor.
        if torch._C._storage_Use_Count(block._cdata) <= 2 and not share.is_written:
            del _shares[block]
    memory.release_lenders()


def around_sync() -> contextlib.AbstractContextManager[None]:
    # Pending operators may read the memory of a shared tensor that is gone.
    devices = {lender.device for lender in memory.lenders()}
    return _exchanging_writes(devices) if devices or _shares else contextlib.nullcontext()


@contextlib.contextmanager
def _exchanging_writes(devices: set[torch.device]) -> Iterator[None]:
    with exclusive:
        for device in devices:
            memory.wait_for_stream(device)
        for share in _shares.values():
            storage.unwrap(share.base)  # Applies the writes to its views.
        yield
        xlac.wait_for_device()
        for share in _shares.values():
            share.write_back()
        _forget_unused()


def lend(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor with the memory of an XLA tensor."""
    with exclusive, torch.inference_mode(False), torch.no_grad():
        _forget_unused()
        share = _shares.get(tensor.untyped_storage())
        if share is None:
            base = storage.memory_of(tensor)
            if not base.is_contiguous():
                base = base.permute(geometry.memory_order(base)).detach()
            share = _shares[tensor.untyped_storage()] = _Share(base, _private_memory(base))
        elif share.is_written:
            torch_xla.sync()
    return share.ordinary.new_empty(0, dtype=tensor.dtype).set_(
        share.ordinary.untyped_storage(),
        _byte_offset(share.ordinary) // tensor.element_size() + tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
    )


def _private_memory(base: torch.Tensor) -> torch.Tensor:
    """Copies the tensor, since pending operators and other tensors may use its present buffer."""
    value = storage.unwrap(base.clone())
    if xlac.are_pending([value])[0]:
        return memory.as_ordinary(value)
    _, copy = memory.allocate(base.shape, base.dtype, base.device)
    copy.copy_(memory.as_ordinary(value))
    memory.wait_for_stream(copy.device)
    return copy


def borrow(ordinary: torch.Tensor, device: torch.device) -> torch.Tensor:
    """An XLA tensor with the memory of an ordinary tensor."""
    memory.wait_for_stream(ordinary.device)
    block, offset = _aligned_block(ordinary)
    with exclusive, torch.inference_mode(False):
        _forget_unused()
        base = torch.empty(block.shape, dtype=block.dtype, device=device)
        if block is ordinary:
            _shares[base.untyped_storage()] = _Share(base, block)
            return base.detach()
        strides = ordinary.stride()
        sizes = [size if step else 1 for size, step in zip(ordinary.shape, strides, strict=True)]
        window = operator.methodcaller("as_strided", sizes, strides, offset)
        _shares[base.untyped_storage()] = _Share(base, block, window)
        return base.detach().as_strided(ordinary.shape, strides, offset)


def _byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _aligned_block(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Memory that XLA can take and that holds `tensor`, and where in it `tensor` starts."""
    address, size = tensor.data_ptr(), tensor.element_size()
    if address % size:
        raise BufferError(f"A tensor of {tensor.dtype} must start at a multiple of {size} bytes.")
    offset = address % memory.ALIGNMENT // size
    if tensor.is_contiguous() and not offset:
        return tensor, 0
    shape = torch.Size([offset + geometry.span(tensor)])
    return memory.tensor_at(address - offset * size, shape, tensor.device, tensor), offset
