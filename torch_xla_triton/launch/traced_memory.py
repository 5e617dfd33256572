"""`Memory` for the stand-in tensors of an FX trace."""

from collections.abc import Sequence

import torch

from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.launch.memory import Memory
from torch_xla_triton.tensors import traced


class TracedMemory(Memory):
    """In an FX trace, tensors report CUDA's strides, so the kernel must get CUDA's memory."""

    def __init__(self, kernel: Kernel, arguments: Sequence[torch.Tensor | None]) -> None:
        self._blocks: list[torch.Tensor] = []
        super().__init__(kernel, arguments)

    def write_back(self, buffer: int, value: torch.Tensor) -> None:
        traced.overwrite(self._blocks[buffer], value)

    def _place(self, aliases: dict[int, torch.Tensor]) -> None:
        blocks = (traced.dense_block(tensor) for tensor in aliases.values())
        block = max((b for b in blocks if b is not None), key=lambda b: int(b.nbytes), default=None)
        byte_offsets = {}
        for index, tensor in aliases.items():
            start, end = _byte_range(tensor)
            if block is None or start < _byte_range(block)[0] or end > _byte_range(block)[1]:
                raise self._refusal(
                    index,
                    "is a view whose base cannot be found in a compiled graph, as after detach()."
                    " Pass the base, or a clone().",
                )
            byte_offsets[index] = start - _byte_range(block)[0]
        assert block is not None
        is_fresh = traced.is_fresh(block)
        self._blocks.append(block)
        self._add(traced.in_memory_order(block), byte_offsets, is_fresh)


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    reach = sum(
        int(stride * (size - 1)) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return start * tensor.element_size(), (start + reach + 1) * tensor.element_size()
