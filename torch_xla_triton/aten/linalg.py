"""Factorizations, inverses and Fourier transforms.

XLA's factorizations square their elements, and its SVD stops at an absolute tolerance. So the
singular values of a matrix of size 1e-8 are those of its first guess, and a matrix of size 1e20
overflows. Here each matrix is first scaled to about 1, by a power of two, which is exact.
"""

from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.patching import Function
from torch_xla_triton.xla import instructions, xlac

_EXPONENT_BITS = {
    torch.float32: (torch.int32, 0xFF << 23),
    torch.float64: (torch.int64, 0x7FF << 52),
}

declare(
    """cholesky cholesky_inverse cholesky_solve _fft_c2c _fft_c2r _fft_r2c linalg_cholesky_ex
    _linalg_det _linalg_eigh linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex
    linalg_ldl_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_qr _linalg_slogdet
    _linalg_solve_ex linalg_solve_triangular _linalg_svd ormqr triangular_solve""",
    layout="always_meta",
)
declare("geqrf linalg_eig linalg_lstsq linalg_pinv", layout="always_unknown")
declare(
    """cholesky cholesky_inverse cholesky_solve inverse linalg_inv_ex linalg_svd qr svd
    triangular_solve""",
    autocast="nothing",
)
declare("cholesky triangular_solve", check=True)


def _scaled(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Divides each matrix by a power of two near its largest element, and gives those too."""
    if matrices.dtype not in _EXPONENT_BITS or matrices.dim() < 2 or not matrices.numel():
        return matrices, matrices.new_ones(matrices.shape[:-2])
    integer, mask = _EXPONENT_BITS[matrices.dtype]
    largest = instructions.reinterpret(matrices.abs().amax((-2, -1)), integer)
    size = instructions.reinterpret(largest & mask, matrices.dtype)
    size = size.masked_fill((size == 0) | (size == torch.inf), 1)
    return matrices / torch.view_copy(size, [*size.shape, 1, 1]), size


def _needs_more_digits(matrices: torch.Tensor) -> bool:
    """XLA gives only seven digits, so float64 goes to the CPU, except in a compiled function."""
    return matrices.dtype is torch.float64 and xlac.may_execute()


def _on_cpu(operator: Function, matrices: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    return tuple(part.to(matrices.device) for part in operator(matrices.cpu(), *args))


@override("_linalg_svd", Stage.REPAIR)
def _svd(kernel: Function, matrix: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """XLA is wrong for tiny and huge elements. For a batch, torch_xla also infers the wrong shapes
    and transposes the wrong dimensions of V, so that runs on the CPU.
    """
    if matrix.dim() != 2 or not matrix.numel() or _needs_more_digits(matrix):
        return _on_cpu(torch._linalg_svd, matrix, *args)
    matrix, size = _scaled(matrix)
    left, values, right = kernel(matrix, *args, **kwargs)
    return left, values * size, right


@override("_linalg_eigh", Stage.REPAIR, check=True)
def _eigh(kernel: Function, matrices: torch.Tensor, half: str = "L", *args: Any) -> Any:
    """XLA is wrong for tiny and huge elements."""
    if _needs_more_digits(matrices):
        return _on_cpu(torch._linalg_eigh, matrices, half, *args)
    matrices, size = _scaled(matrices.tril() if half.upper() == "L" else matrices.triu())
    values, vectors = kernel(matrices, half, *args)
    return values * torch.unsqueeze_copy(size, -1), vectors


@override("linalg_inv_ex", Stage.REPAIR, check=True)
def _inverse(kernel: Function, matrices: torch.Tensor, **options: Any) -> Any:
    """XLA is wrong for tiny and huge elements. torch_xla's status is always a success."""
    scaled, size = _scaled(matrices)
    inverse = kernel(scaled, **options)[0] / torch.view_copy(size, [*size.shape, 1, 1])
    # As on CUDA, a NaN in the input is no error. The status does not say which pivot was zero.
    is_finite, was_finite = (each.isfinite().all((-2, -1)) for each in (inverse, matrices))
    return inverse, (was_finite & ~is_finite).int()


@override("_linalg_slogdet", Stage.REPAIR, check=True)
def _signed_logarithm(kernel: Function, matrices: torch.Tensor) -> Any:
    """XLA is wrong for tiny and huge elements."""
    matrices, size = _scaled(matrices)
    sign, logarithm, *rest = kernel(matrices)
    return sign, logarithm + size.log() * matrices.shape[-1], *rest


@override("logdet", Stage.REPAIR, check=True)
def _logarithm(kernel: Function, matrices: torch.Tensor) -> torch.Tensor:
    """XLA is wrong for tiny and huge elements."""
    matrices, size = _scaled(matrices)
    return kernel(matrices) + size.log() * matrices.shape[-1]


@override("lu_unpack", Stage.REPAIR)
def _unpack_factors(
    kernel: Function,
    factors: torch.Tensor,
    pivots: torch.Tensor,
    unpack_data: bool = True,
    unpack_pivots: bool = True,
) -> Any:
    """This runs the CPU's kernel, which writes out of bounds if the pivots do not fit."""
    if unpack_pivots and factors.dim() >= 2:
        shape = [*factors.shape[:-2], min(factors.shape[-2:])]
        if [*pivots.shape] != shape:
            raise RuntimeError(f"lu_unpack needs pivots of shape {shape}, not {[*pivots.shape]}.")
    return kernel(factors, pivots, unpack_data, unpack_pivots)


@override(
    """linalg_matrix_rank.out linalg_matrix_rank.out_tol_tensor
    linalg_matrix_rank.atol_rtol_float_out linalg_matrix_rank.atol_rtol_tensor_out""",
    Stage.REWRITE,
    with_name=True,
)
def _rank_into(name: str, *args: Any, out: torch.Tensor, **options: Any) -> torch.Tensor:
    """For a functionalized tensor, PyTorch's own kernel leaves `out` as it was."""
    plain = name.replace(".out_", ".").removesuffix("_out").removesuffix(".out")
    ranks = dispatch.find(plain)(*args, **options)
    return out.resize_(ranks.shape).copy_(ranks)
