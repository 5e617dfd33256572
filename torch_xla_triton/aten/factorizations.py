"""XLA's factorizations square their elements, and its SVD stops at an absolute tolerance.

So the singular values of a matrix of size 1e-8 are those of its first guess, and a matrix of size
1e20 overflows. Here each matrix is first scaled to size 1, by a power of two, which is exact.

torch_xla 2.9's SVD of a batch is wrong, so that runs on the CPU. It infers the singular values'
shape without the batch, and transposes V's first two dimensions.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.xla import bits, xlac

Function = Callable[..., Any]

_EXPONENT_BITS = {
    torch.float32: (torch.int32, 0xFF << 23),
    torch.float64: (torch.int64, 0x7FF << 52),
}


def _scaled(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The matrices of size 1, and the size that each had."""
    if matrices.dtype not in _EXPONENT_BITS or matrices.dim() < 2 or not matrices.numel():
        return matrices, matrices.new_ones(matrices.shape[:-2])
    integer, mask = _EXPONENT_BITS[matrices.dtype]
    largest = bits.reinterpret(matrices.abs().amax((-2, -1)), integer)
    size = bits.reinterpret(largest & mask, matrices.dtype)
    size = size.masked_fill((size == 0) | (size == torch.inf), 1)
    return matrices / torch.view_copy(size, [*size.shape, 1, 1]), size


def _needs_more_digits(matrices: torch.Tensor) -> bool:
    """XLA's iterations stop at seven digits. A compiled function cannot turn to the CPU here."""
    return matrices.dtype is torch.float64 and xlac.may_execute()


def _on_cpu(operator: Function, matrices: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    return tuple(part.to(matrices.device) for part in operator(matrices.cpu(), *args))


def _svd(kernel: Function, matrix: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if matrix.dim() != 2 or not matrix.numel() or _needs_more_digits(matrix):
        return _on_cpu(torch._linalg_svd, matrix, *args)
    matrix, size = _scaled(matrix)
    left, values, right = kernel(matrix, *args, **kwargs)
    return left, values * size, right


def _eigh(kernel: Function, matrices: torch.Tensor, half: str = "L", *args: Any) -> Any:
    if _needs_more_digits(matrices):
        return _on_cpu(torch._linalg_eigh, matrices, half, *args)
    matrices, size = _scaled(matrices.tril() if half.upper() == "L" else matrices.triu())
    values, vectors = kernel(matrices, half, *args)
    return values * torch.unsqueeze_copy(size, -1), vectors


def _inverse(kernel: Function, matrices: torch.Tensor, **options: Any) -> Any:
    matrices, size = _scaled(matrices)
    inverse, status = kernel(matrices, **options)
    return inverse / torch.view_copy(size, [*size.shape, 1, 1]), status


def _signed_logarithm(kernel: Function, matrices: torch.Tensor) -> Any:
    matrices, size = _scaled(matrices)
    sign, logarithm, *rest = kernel(matrices)
    return sign, logarithm + size.log() * matrices.shape[-1], *rest


def _logarithm(kernel: Function, matrices: torch.Tensor) -> torch.Tensor:
    matrices, size = _scaled(matrices)
    return kernel(matrices) + size.log() * matrices.shape[-1]


# By the operator's name.
WRAPPERS: dict[str, Function] = {
    "_linalg_svd": _svd,
    "_linalg_eigh": _eigh,
    "linalg_inv_ex": _inverse,
    "_linalg_slogdet": _signed_logarithm,
    "logdet": _logarithm,
}
