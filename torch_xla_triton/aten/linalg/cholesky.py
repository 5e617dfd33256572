"""The Cholesky factorization, and the solutions and inverses from it."""

import torch

from torch_xla_triton.aten.linalg import matrices
from torch_xla_triton.aten.linalg.matrices import as_kernel, implement, solve_triangle
from torch_xla_triton.nodes import loops
from torch_xla_triton.xla.numerics import slice_at

Tensor = torch.Tensor
Tensors = tuple[Tensor, ...]


def _eliminate(block: Tensor, status: Tensor, step: Tensor) -> Tensors:
    """As in LAPACK, a matrix stays as it is once it has failed."""
    rows, columns = matrices.grid(block)
    # In double precision, the roots and quotients of float32 are rounded correctly on a GPU too.
    column = matrices.in_double(slice_at(block, -1, step))
    square = slice_at(column, -2, step).real
    status = torch.where((status != 0) | (square[..., 0, 0] > 0), status, step + 1)
    column = torch.where(rows == step, square.sqrt(), column / square.sqrt()).to(block.dtype)
    updated = torch.where(columns == step, column, block - column * column.mH)
    return (
        torch.where((columns >= step) & (status == 0)[..., None, None], updated, block),
        status,
        step + 1,
    )


def _lower_factor(whole: Tensor) -> Tensors:
    """Reads only the lower triangle. The status is the order of the first minor that fails."""
    size = whole.shape[-1]
    if not whole.numel() or size <= matrices.BLOCK:
        status = whole.new_zeros(whole.shape[:-2], dtype=torch.int32)
        state = [whole.tril(), status, status.new_zeros(())]
        state = loops.repeat(size, _eliminate, state) if whole.numel() else state
        return state[0].tril(), state[1]
    split = size // 2
    corner, status = _lower_factor(whole[..., :split, :split])
    below = solve_triangle(corner.mH, whole[..., split:, :split], is_lower=False, is_left=False)
    rest, later = _lower_factor(whole[..., split:, split:] - matrices.product(below, below.mH))
    halves = torch.nn.functional.pad(corner, (0, size - split)), torch.cat([below, rest], -1)
    return torch.cat(halves, -2), torch.where((status == 0) & (later != 0), later + split, status)


@implement("linalg_cholesky_ex")
@as_kernel
def _factor(whole: Tensor, *, upper: bool = False) -> Tensors:
    factor, status = _lower_factor(whole.mT if upper else whole)
    return factor.mT if upper else factor, status


@implement("cholesky_solve", autocast="nothing")
@as_kernel
def _solve(sides: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    return solve_triangle(lower.mH, solve_triangle(lower, sides, is_lower=True), is_lower=False)


@implement("cholesky", autocast="nothing")
def _factor_or_raise(name: str, whole: Tensor, upper: bool = False) -> Tensor:
    factor, status = torch.linalg.cholesky_ex(whole, upper=upper)
    matrices.raise_for_status(status, name)
    return factor


@implement("cholesky_inverse", autocast="nothing")
def _inverse(name: str, factor: Tensor, upper: bool = False) -> Tensor:
    matrices.require_dtype(name, factor)
    matrices.raise_for_status(matrices.first_zero(matrices.diagonal(factor)), name)
    inverse = torch.cholesky_solve(matrices.identity(factor, *factor.shape[-2:]), factor, upper)
    return inverse / 2 + inverse.mH / 2
