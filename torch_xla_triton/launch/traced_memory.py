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
        blocks = [b for b in map(traced.dense_block, aliases.values()) if b is not None]
        block = max(blocks, key=lambda b: len(_bytes_of(b)), default=None)
        whole = range(0) if block is None else _bytes_of(block)
        byte_offsets = {}
        for index, tensor in aliases.items():
            part = _bytes_of(tensor)
            if part.start < whole.start or part.stop > whole.stop:
                block = None
            byte_offsets[index] = part.start - whole.start
            if self._writes([index]):
                if traced.is_retyped(tensor):
                    raise self._refusal(
                        index,
                        "is written in a compiled graph, and is a view as another dtype. Pass the"
                        " original, and cast the pointer in the kernel.",
                    )
                leaf = self._kernel.memory[index]
                traced.note_writer(tensor, self._kernel.describe("writes", leaf))

        if block is None:
            first = next(iter(aliases))
            if traced.is_recording():
                raise self._refusal(
                    first,
                    "is a view with gaps, and this tracer does not tell its base. Pass the base,"
                    " or a clone().",
                )
            block = aliases[first]  # Only shapes matter.
        self._blocks.append(block)
        self._add(traced.in_memory_order(block), byte_offsets, traced.is_fresh(block))


def _bytes_of(tensor: torch.Tensor) -> range:
    start, size = int(tensor.storage_offset()), tensor.element_size()
    return range(start * size, (start + traced.span(tensor)) * size)
