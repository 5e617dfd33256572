"""torch_xla 2.9's `diagonal` mixes up the other dimensions of a tensor that has more than two.

The cause is the permutation in its `BuildDiagonal`. Here a diagonal is a slice with a step, of the
matrices flattened.
"""

import torch


def _flattened(
    tensor: torch.Tensor, offset: int, dim1: int, dim2: int
) -> tuple[torch.Tensor, slice]:
    """The matrices, each as a row in the last dimension, and where the diagonal is in a row."""
    rows, columns = tensor.shape[dim1], tensor.shape[dim2]
    length = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = offset if offset >= 0 else -offset * columns
    where = slice(start, start + (length - 1) * (columns + 1) + 1, columns + 1)
    return tensor.movedim((dim1, dim2), (-2, -1)).flatten(-2), where if length else slice(0, 0)


def take(tensor: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    flat, where = _flattened(tensor, offset, dim1, dim2)
    return flat[..., where]


def put(
    tensor: torch.Tensor, source: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> torch.Tensor:
    flat, where = _flattened(tensor, offset, dim1, dim2)
    flat = flat.clone()
    flat[..., where] = source
    matrices = flat.unflatten(-1, (tensor.shape[dim1], tensor.shape[dim2]))
    return matrices.movedim((-2, -1), (dim1, dim2))
