"""LU factorization with row exchanges, and the solutions, inverses and determinants from it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.aten.linalg import matrices
from torch_xla_triton.aten.linalg.matrices import as_kernel, diagonal, implement, solve_triangle
from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.nodes import loops
from torch_xla_triton.xla.checks import Range
from torch_xla_triton.xla.numerics import slice_at

Tensor = torch.Tensor
Tensors = tuple[Tensor, ...]


def _eliminate(may_exchange: bool, panel: Tensor, pivots: Tensor, step: Tensor) -> Tensors:
    rows, columns = matrices.grid(panel)
    column = slice_at(panel, -1, step)
    sizes = column.real.abs() + column.imag.abs() if column.is_complex() else column.abs()
    are_excluded = rows < step if may_exchange else rows != step
    chosen = sizes.masked_fill(are_excluded, -1).argmax(-2, keepdim=True)
    row = panel.masked_fill(rows != chosen, 0).sum(-2, keepdim=True)
    exchanged = torch.where(rows == chosen, slice_at(panel, -2, step), panel)
    column, pivot = slice_at(exchanged, -1, step), slice_at(row, -1, step)
    # A row that is a multiple of another must cancel exactly, for the matrix to be found singular.
    # XLA's quotients of float32 on a GPU, and of complex numbers, are too rough for that.
    factors = matrices.in_double(column) / matrices.in_double(pivot.masked_fill(pivot == 0, 1))
    factors = factors.to(panel.dtype).masked_fill((column == pivot) & (pivot != 0), 1)
    below = torch.where(columns > step, exchanged - factors * row, exchanged)
    below = torch.where(columns == step, factors, below)
    panel = torch.where(rows > step, below, torch.where(rows == step, row, panel))
    return panel, torch.where(columns == step, chosen[..., 0].int() + 1, pivots), step + 1


def _order(pivots: Tensor, count: int, is_inverse: bool = False) -> Tensor:
    """Where each of `count` rows comes from, once row i has been exchanged with `pivots[i] - 1`.

    Each exchange is a permutation. Composing them in pairs needs no loop on the device.
    """
    rows = torch.arange(count, device=pivots.device)
    if not pivots.numel():
        return rows.expand(*pivots.shape[:-1], count)
    own, other = rows[: pivots.shape[-1], None], pivots[..., None].long() - 1
    orders = torch.where(rows == own, other, torch.where(rows == other, own, rows))
    orders = orders.flip(-2) if is_inverse else orders
    while (left := orders.shape[-2]) > 1:
        composed = orders[..., :-1:2, :].gather(-1, orders[..., 1::2, :])
        orders = torch.cat([composed, orders[..., left - left % 2 :, :]], -2)
    return orders[..., 0, :]


def _exchanged(rows: Tensor, pivots: Tensor, is_inverse: bool = False) -> Tensor:
    rows, order = matrices.broadcast(rows, _order(pivots, rows.shape[-2], is_inverse)[..., None])
    return rows.gather(-2, order.expand_as(rows)) if rows.numel() else rows


def _factorize(whole: Tensor, may_exchange: bool = True) -> Tensors:
    """Both triangles in one matrix, and the pivots."""
    height, width = whole.shape[-2:]
    steps = min(height, width)
    if not whole.numel() or width == steps <= matrices.BLOCK:
        pivots = whole.new_zeros((*whole.shape[:-2], steps), dtype=torch.int32)
        state = [whole.clone(), pivots, pivots.new_zeros(())]
        if whole.numel():
            state = loops.repeat(steps, functools.partial(_eliminate, may_exchange), state)
        return state[0], state[1]
    split = steps if steps <= matrices.BLOCK else steps // 2
    left, pivots = _factorize(whole[..., :split], may_exchange)
    corner, below = left.split([split, height - split], -2)
    top, rest = _exchanged(whole[..., split:], pivots).split([split, height - split], -2)
    top = solve_triangle(corner, top, is_lower=True, is_unit=True)
    rest, later = _factorize(rest - matrices.product(below, top), may_exchange)
    halves = torch.cat([corner, top], -1), torch.cat([_exchanged(below, later), rest], -1)
    return torch.cat(halves, -2), torch.cat([pivots, later + split], -1)


@implement("linalg_lu_factor_ex")
@as_kernel
def _factorize_with_status(whole: Tensor, *, pivot: bool = True) -> Tensors:
    factors, pivots = _factorize(whole, pivot)
    return factors, pivots, matrices.first_zero(diagonal(factors))


@dispatch.asserts("lu_unpack linalg_lu_solve")
def _pivots_are_rows(
    factors: Tensor, pivots: Tensor, *rest: Any, **options: Any
) -> Iterator[Range]:
    if factors.dim() >= 2 and all(rest[1:]):  # `lu_unpack` may be told to ignore them.
        yield Range(pivots, 1, factors.shape[-2], "LU: pivot {value} is not between 1 and {high}")


@implement("lu_unpack")
@as_kernel
def _unpack(
    factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> Tensors:
    *batch, height, width = factors.shape
    steps = min(height, width)
    permutation, lower, upper = (factors.new_zeros(0) for _ in range(3))
    if unpack_pivots:
        if [*pivots.shape] != (shape := [*batch, steps]):
            raise RuntimeError(f"lu_unpack needs pivots of shape {shape}, not {[*pivots.shape]}.")
        permutation = _exchanged(matrices.identity(factors, height, height), pivots, True)
    if unpack_data:
        lower = factors[..., :steps].tril(-1) + matrices.identity(factors, height, steps)
        upper = factors[..., :steps, :].triu()
    return permutation, lower, upper


@implement("linalg_lu")
@as_kernel
def _three_factors(whole: Tensor, *, pivot: bool = True) -> Tensors:
    factors, pivots = _factorize(whole, pivot)
    return torch.lu_unpack(factors, pivots, unpack_pivots=pivot)


@implement("linalg_lu_solve")
@as_kernel
def _solve(
    factors: Tensor, pivots: Tensor, sides: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return torch.linalg.lu_solve(factors, pivots, sides.mH, adjoint=not adjoint).mH
    if adjoint:
        sides = solve_triangle(factors.mH, sides, is_lower=True)
        sides = solve_triangle(factors.mH, sides, is_lower=False, is_unit=True)
        return _exchanged(sides, pivots, is_inverse=True)
    sides = solve_triangle(factors, _exchanged(sides, pivots), is_lower=True, is_unit=True)
    return solve_triangle(factors, sides, is_lower=False)


@override("linalg_inv_ex", Stage.REWRITE)
def _invert_transpose(whole: Tensor, **options: Any) -> Any:
    """PyTorch factors the transpose of a real matrix only if it is contiguous, and the status shows
    which it took. A kernel on XLA cannot see strides, so it always takes the transpose.
    """
    if whole.is_contiguous() or whole.is_complex() or whole.dim() < 2:
        return NotImplemented
    inverse, status = torch.linalg.inv_ex(whole.mT.contiguous(), **options)
    return inverse.contiguous().mT, status


@implement("linalg_inv_ex", autocast="nothing")
@as_kernel
def _inverse(whole: Tensor) -> Tensors:
    is_real = not whole.is_complex()
    factors, pivots, status = torch.linalg.lu_factor_ex(whole.mT if is_real else whole)
    identity = matrices.identity(whole, *whole.shape[-2:])
    return torch.linalg.lu_solve(factors, pivots, identity, adjoint=is_real), status


@override("_linalg_det _linalg_slogdet _linalg_solve_ex", Stage.REWRITE, with_name=True)
def _from_row_major(name: str, whole: Tensor, *args: Any, **options: Any) -> Any:
    """The gradient expects the factors of the transpose if the matrix is real and contiguous. A
    kernel on XLA cannot see strides, so every matrix is made contiguous.
    """
    if whole.is_contiguous():
        return NotImplemented
    return dispatch.find(name)(whole.contiguous(), *args, **options)


@implement("_linalg_solve_ex")
@as_kernel
def _factorize_and_solve(whole: Tensor, sides: Tensor, *, left: bool = True) -> Tensors:
    are_vectors, is_real = (
        sides.dim() == 1 or sides.shape == whole.shape[:-1],
        not whole.is_complex(),
    )
    factors, pivots, status = torch.linalg.lu_factor_ex(whole.mT if is_real else whole)
    sides = sides[..., None] if are_vectors else sides
    result = torch.linalg.lu_solve(factors, pivots, sides, left=left, adjoint=is_real)
    return result[..., 0] if are_vectors else result, factors, pivots, status


def _for_determinant(whole: Tensor) -> Tensors:
    """The sign of the permutation, the factors and the pivots."""
    factors, pivots = _factorize(whole if whole.is_complex() else whole.mT)
    exchanges = (pivots != matrices.grid(whole)[1] + 1).sum(-1)
    return 1 - exchanges % 2 * 2, factors, pivots


@implement("_linalg_det")
@as_kernel
def _determinant(whole: Tensor) -> Tensors:
    sign, factors, pivots = _for_determinant(whole)
    return diagonal(factors).prod(-1) * sign, factors, pivots


@implement("_linalg_slogdet")
@as_kernel
def _signed_logarithm(whole: Tensor) -> Tensors:
    sign, factors, pivots = _for_determinant(whole)
    values = diagonal(factors)
    return values.sgn().prod(-1) * sign, values.abs().log().sum(-1), factors, pivots
