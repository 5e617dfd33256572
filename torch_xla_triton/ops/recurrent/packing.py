"""Packs and unpacks sequences by gathers, whose indices are data.

PyTorch takes a slice for each length, so every new set of lengths would compile a graph. The packed
tensor's own size still changes with them. So it remembers the padded tensor that it came from, and
unpacking starts from that. If nothing else uses the packed value, it never enters a graph.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.utils.weak import WeakTensorKeyDictionary

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.ops import library
from torch_xla_triton.tensors import storage

# For each live packed tensor: its value when it was made, its `Packing`, and the padded tensor.
_sources = WeakTensorKeyDictionary()


class Packing:
    """Where the rows of a packed tensor are in a padded one, which is [steps, batch, ...]."""

    def __init__(self, batch_sizes: Tensor, device: torch.device) -> None:
        self._active = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
        self.active = self._active.to(device)

    @classmethod
    def of(cls, data: Tensor, batch_sizes: Tensor) -> "Packing | None":
        """None for what is left to PyTorch, which includes its errors."""
        if storage.is_traced(data):
            # Dynamo takes this for a graph break. PyTorch's kernel would read a stand-in's memory.
            raise DynamicOutputShapeException(torch.ops.aten._pad_packed_sequence.default)
        fits = (
            _is_plain(data)
            and (batch_sizes.is_cpu, batch_sizes.dtype, batch_sizes.dim()) == (True, torch.int64, 1)
            and (sizes := batch_sizes.tolist()) == sorted(sizes, reverse=True)
            and data.shape[:1] == (sum(sizes),)
            and sizes[-1] > 0
        )
        return cls(batch_sizes, data.device) if fits else None

    def pack(self, padded: Tensor) -> Tensor:
        places = self._active.flatten().nonzero().flatten().to(padded.device)
        data = padded.flatten(0, 1).index_select(0, places)
        _sources[data] = storage.unwrap(data), self, padded.detach().clone()
        return data

    def unpack(self, data: Tensor, filler: float) -> Tensor:
        value, packing, padded = _sources.get(data, (None, self, None))
        if value is not storage.unwrap(data) or not torch.equal(packing._active, self._active):
            rows = (self._active.flatten().cumsum(0) - 1).to(data.device)
            padded = data.index_select(0, rows).unflatten(0, self.active.shape)
        active = self.active.view(*self.active.shape, *[1] * (data.dim() - 1))
        return torch.where(active, padded, data.new_full((), filler))


class Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padded: Tensor, packing: Packing) -> Tensor:
        ctx.packing = packing
        return packing.pack(padded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return Unpack.apply(grad, ctx.packing, 0), None


class Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, packing: Packing, filler: float) -> Tensor:
        ctx.packing = packing
        return packing.unpack(data, filler)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return Pack.apply(grad, ctx.packing), None, None


def _is_plain(tensor: Tensor) -> bool:
    return storage.is_lazy(tensor) and tensor.numel() > 0 and not library.is_under_torch_func()


@override("_pack_padded_sequence", Stage.ROUTE)
def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """PyTorch's graph and its gradient's grow with the lengths, and change with them."""
    if not _is_plain(padded) or padded.dim() < 2 or not lengths.is_cpu:
        return NotImplemented
    padded = padded.transpose(0, 1) if batch_first else padded
    # This also checks the lengths.
    stand_in = torch.empty(padded.shape[:2], dtype=torch.bool, device="cpu")
    _, batch_sizes = torch._pack_padded_sequence(stand_in, lengths, False)
    if len(batch_sizes) > len(padded):
        return NotImplemented
    return Pack.apply(padded[: len(batch_sizes)], Packing(batch_sizes, padded.device)), batch_sizes


@override("_pad_packed_sequence", Stage.ROUTE)
def _pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, filler: float, steps: int) -> Any:
    """PyTorch's graph grows with the lengths, and changes with them."""
    if (packing := Packing.of(data, batch_sizes)) is None:
        return NotImplemented
    stand_in = torch.empty(len(data), dtype=torch.bool, device="cpu")
    like, lengths = torch._pad_packed_sequence(stand_in, batch_sizes, False, 0, steps)
    padded = Unpack.apply(data, packing, filler)
    if missing := len(like) - len(padded):
        padded = torch.cat([padded, padded.new_full((missing, *padded.shape[1:]), filler)])
    return padded.transpose(0, 1) if batch_first else padded, lengths
