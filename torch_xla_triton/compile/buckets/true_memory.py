"""Between a padded tensor and the memory that it would have with no padding."""

import math
from collections.abc import Sequence

import torch

from torch_xla_triton.compile.buckets.padded import Dim, Padded, capacity_of, merged, size_of
from torch_xla_triton.compile.buckets.sizes import Extent, Size, capacity


def _as_rows(dims: Sequence[Dim]) -> tuple[Dim, int]:
    """All up to the last padded dimension as one, and the size of the rest, which moves whole."""
    count = max((i + 1 for i, dim in enumerate(dims) if isinstance(dim[-1], Size)), default=0)
    rows = merged(factor for dim in dims[:count] for factor in dim)
    return rows, math.prod(map(capacity_of, dims[count:]))


def compact(tensor: Padded) -> torch.Tensor:
    """A tensor that starts with the real elements, in row-major order and with no gaps."""
    if not tensor.padded_axes():
        return tensor.tensor
    rows, width = _as_rows(tensor.dims)
    matrix = Padded(tensor.tensor.reshape(capacity_of(rows), width), [rows, (width,)])
    return matrix.plain([0]).tensor


def compact_shape(shape: Sequence[Extent]) -> tuple[int, ...]:
    """That of `compact`, for a tensor of this true shape."""
    if not any(isinstance(size, Size) for size in shape):
        return tuple(map(capacity, shape))
    rows, width = _as_rows([(size,) for size in shape])
    return capacity(size_of(rows)), width


def spread(memory: torch.Tensor, shape: Sequence[Extent]) -> Padded:
    """The inverse of `compact`. It moves nothing if only the first dimension is padded."""
    dims = [(size,) for size in shape]
    rows, width = _as_rows(dims)
    matrix = Padded.of(memory.reshape(-1, width), [size_of(rows), width]).arranged(0, rows)
    return Padded(matrix.tensor.reshape(list(map(capacity, shape))), dims)
