"""Dropout whose mask is a hash of each element's position and of a seed.

XLA fuses that into the operators around it. With 32 bits, it costs less than `random_bits.words`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import library
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

_INT32 = 1 << 31
# The shifts and odd factors of MurmurHash3's finalizer, as signed numbers.
_MIXING = ((16, 0x85EBCA6B - 2 * _INT32), (13, 0xC2B2AE35 - 2 * _INT32))


def _folded(bits: torch.Tensor, shift: int) -> torch.Tensor:
    return bits ^ ((bits >> shift) & ((1 << 32 - shift) - 1))


@as_node
def _hash_positions(seeds: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    if storage.is_on_xla(seeds):
        bits = xlac.iota(shape, seeds)
    else:
        bits = torch.arange(math.prod(shape), device=seeds.device).int().view(shape)
    return hashed(seeds, bits)


def hashed(seeds: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    """Uniform bits for each of these int32 positions."""
    # With one seed, added at the start, each mask would be a shifted copy of every other.
    for seed, (shift, factor) in zip(seeds.unbind(), _MIXING, strict=True):
        bits = _folded(bits + seed, shift) * factor
    return _folded(bits, 16) * _MIXING[0][1]


_hash = library.define(
    "hash_positions(Tensor seeds, SymInt[] shape) -> Tensor",
    _hash_positions,
    lambda seeds, shape: seeds.new_empty(shape),
)


def random_bits(shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """Uniform int32 values, which follow the device's random state."""
    return _hash(torch.randint(-_INT32, _INT32, (2,), dtype=torch.int32, device=device), shape)


def threshold(probability: float) -> int:
    """Random bits are below this with that probability."""
    return min(round(probability * 2 * _INT32), 2 * _INT32 - 1) - _INT32


@as_node
def _drop(tensor: torch.Tensor, p: float) -> tuple[torch.Tensor, ...]:
    bits = random_bits(tensor.shape, tensor.device)
    kept = bits >= threshold(p) if p < 1 else torch.zeros_like(tensor).bool()
    return scale_kept(tensor, kept, 1 / (1 - p) if p < 1 else 0.0), kept


def scale_kept(tensor: torch.Tensor, kept: torch.Tensor, scale: float) -> torch.Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    scaled = tensor.to(wide) * (kept.to(wide) * scale)
    return scaled.to(tensor.dtype) if tensor.is_floating_point() else scaled


@override("native_dropout", Stage.IMPLEMENT, bare=True, layout="like_input")
def dropout_with_mask(
    tensor: torch.Tensor, p: float, train: bool | None
) -> tuple[torch.Tensor, ...]:
    """torch_xla divides by p, where it should divide by 1 - p."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise RuntimeError(f"dropout cannot scale a tensor of {tensor.dtype}.")
    if train is False:
        return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    return _drop(tensor, p)


@override("native_dropout_backward", Stage.IMPLEMENT, bare=True, layout="input_format")
@as_node
def _dropout_backward(grad: torch.Tensor, kept: torch.Tensor, scale: float) -> torch.Tensor:
    """The gradient has to be scaled as our forward pass scales, in float32."""
    return scale_kept(grad, kept, scale)


@override("dropout", Stage.ROUTE, layout="like_input")
def _dropout(tensor: torch.Tensor, p: float, train: bool) -> Any:
    """PyTorch uses `native_dropout` only on the devices that it knows."""
    if not (train and 0 < p < 1 and tensor.numel()):
        return NotImplemented
    return torch.native_dropout(tensor, p, True)[0]
