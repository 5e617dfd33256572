"""The sizes to which batches, prompts and caches are rounded up, and the padding itself."""

from typing import Any

import torch
import torch.nn.functional as F

from torch_xla_triton.compile.buckets import edges
from torch_xla_triton.integrations.transformers.decoding.packing import Unfit, upload
from torch_xla_triton.tensors import storage

# A GPU takes about as long for this many tokens as for one, since it has to read the weights.
_FREE_TOKENS = 256


def bucket(size: int, smallest: int, coarse_until: int = 512) -> int:
    """Powers of two, and past `coarse_until` also the sizes halfway between them."""
    power = max(smallest, 1 << (size - 1).bit_length())
    return power * 3 // 4 if power > coarse_until and size <= power * 3 // 4 else power


def rows_for(batch: int) -> int:
    return bucket(batch, 1, coarse_until=32)


def length_for(length: int, rows: int, context: int, smallest: int | None = None) -> int:
    """What fits in the model's context stays in it, since a table of positions may end there."""
    smallest = smallest or bucket(_FREE_TOKENS // rows, 64)
    padded = bucket(length, smallest)
    return min(padded, context) if length <= context else padded


def context_of(config: Any) -> int:
    names = "max_target_positions", "max_position_embeddings", "max_seq_len"
    sizes = (getattr(config, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int) and size > 0), 1 << 40)


def with_rows(tensor: torch.Tensor, batch: int, rows: int, dim: int = 0) -> torch.Tensor:
    """For a tensor on the CPU. The extra rows repeat the last, so they are valid inputs."""
    if tensor.shape[dim] not in (1, batch):
        raise Unfit("its inputs differ in their numbers of rows")
    index = torch.arange(rows, device="cpu").clamp(max=tensor.shape[dim] - 1)
    return tensor.index_select(dim, index)


def with_length(
    tensor: torch.Tensor, length: int, value: int = 0, at_start: bool = False
) -> torch.Tensor:
    extra = length - tensor.shape[-1]
    return F.pad(tensor, (extra, 0) if at_start else (0, extra), value=value)


def with_sizes(tensor: torch.Tensor, sizes: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Pads the first dimensions of activations, on the device, with values that mean nothing."""
    tensor, shape = upload(tensor, device), (*sizes, *tensor.shape[len(sizes) :])
    if tensor.shape == shape and edges.padded_value(tensor) is None:
        # A recording's argument must be a whole tensor, with no gradient of its own.
        is_plain = storage.is_like_base(tensor) and not tensor.requires_grad
        return tensor if is_plain else tensor.detach().clone()
    return edges.pad(tensor, shape)


def trimmed(tensor: torch.Tensor, sizes: tuple[int, ...]) -> torch.Tensor:
    """Undoes `with_sizes`. Nothing is computed unless something other than that uses the result."""
    shape = (*sizes, *tensor.shape[len(sizes) :])
    return tensor if tensor.shape == shape else edges.trim(tensor, shape, None)
