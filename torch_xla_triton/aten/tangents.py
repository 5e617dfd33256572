"""The zeros into which forward-mode autograd copies a tangent, to give it its primal's strides."""

import math

import torch

from torch_xla_triton.dispatch import Stage, override


@override("_new_zeros_with_same_feature_meta", Stage.REWRITE)
def _zeros_with_strides(
    tangent: torch.Tensor, like: torch.Tensor, *, self_num_batch_dims: int = 0
) -> torch.Tensor:
    """PyTorch's kernel asks for the size of a storage, and a bare value has none."""
    batch, offset = tangent.shape[:self_num_batch_dims], like.storage_offset()
    reach = sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
    count = offset + reach + 1 if like.numel() else 0
    steps = [count * math.prod(batch[i + 1 :]) for i in range(len(batch))]
    memory = tangent.new_zeros(count * math.prod(batch), dtype=like.dtype)
    return memory.as_strided([*batch, *like.shape], [*steps, *like.stride()], offset)
