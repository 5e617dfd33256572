"""Singular values and Hermitian eigenvalues, by Jacobi's one-sided method in double precision.

Pairs of rows are rotated until all rows are orthogonal. Half as many pairs as there are rows are
rotated at once, and partners change as in a round-robin tournament.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.aten.linalg import matrices
from torch_xla_triton.aten.linalg.matrices import as_kernel, identity, implement, product
from torch_xla_triton.nodes import as_node, loops
from torch_xla_triton.nodes.while_loops import repeat_while
from torch_xla_triton.xla.checks import Range

Tensor = torch.Tensor
Tensors = tuple[Tensor, ...]

# A sweep has every pair meet once. About ten are usual.
_MAX_SWEEPS = 60
# The last sweep is one that meets no larger cosine than this, by the dtype of the result.
_TOLERANCES = {torch.float32: 1e-10, torch.float64: 1e-14}
# A row with a smaller squared length counts as zero. The matrix has been scaled to about 1.
_NEGLIGIBLE = 1e-120


def _squared_lengths(rows: Tensor) -> Tensor:
    return (rows.conj() * rows).real.sum(-1, keepdim=True)


def _rotate(width: int, tops: Tensor, bottoms: Tensor, worst: Tensor) -> Tensors:
    """Makes the first `width` columns of each top row orthogonal to those of its bottom row."""
    x, y = tops[..., :width], bottoms[..., :width]
    xx, yy, xy = _squared_lengths(x), _squared_lengths(y), (x.conj() * y).sum(-1, keepdim=True)
    overlaps = torch.where(xx.minimum(yy) > _NEGLIGIBLE, xy.abs() / (xx * yy).sqrt(), 0)
    gap = yy - xx
    root = (gap * gap + 4 * _squared_lengths(xy)).sqrt()
    tangent = 2 * xy / torch.where(gap < 0, gap - root, gap + root)
    tangent = tangent.masked_fill(overlaps <= torch.finfo(torch.float64).eps, 0)
    cosine = (1 + _squared_lengths(tangent)).rsqrt()
    sine = cosine * tangent
    tops, bottoms = cosine * tops - sine.conj() * bottoms, sine * tops + cosine * bottoms
    if tops.shape[-2] > 1:
        tops, bottoms = (
            torch.cat([tops[..., :1, :], bottoms[..., :1, :], tops[..., 1:-1, :]], -2),
            torch.cat([bottoms[..., 1:, :], tops[..., -1:, :]], -2),
        )
    return tops, bottoms, worst.maximum(overlaps.amax())


def _orthogonalized(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Any columns past a square matrix are rotated along with it."""
    count = rows.shape[-2]
    half = (count + 1) // 2

    def is_unfinished(_: Tensor, __: Tensor, worst: Tensor, sweeps: Tensor) -> Tensor:
        return (worst > _TOLERANCES[dtype.to_real()]) & (sweeps < _MAX_SWEEPS)

    def sweep(tops: Tensor, bottoms: Tensor, worst: Tensor, sweeps: Tensor) -> list[Tensor]:
        state = tops, bottoms, torch.zeros_like(worst)
        return [*loops.repeat(2 * half - 1, functools.partial(_rotate, count), state), sweeps + 1]

    # After a sweep each row is back in its place, as is the row of zeros that evens their number.
    halves = torch.nn.functional.pad(rows, (0, 0, 0, count % 2)).split(half, -2)
    counters = rows.new_ones((), dtype=torch.float64), rows.new_zeros((), dtype=torch.int32)
    halves = repeat_while(is_unfinished, sweep, [*halves, *counters])[:2]
    return torch.cat(halves, -2)[..., :count, :]


def _prepared(whole: Tensor) -> Tensors:
    """Finite matrices of about size 1, and their sizes, which are NaN for those that were not."""
    is_finite = whole.isfinite().all(-1, keepdim=True).all(-2, keepdim=True)
    whole = matrices.in_double(whole.masked_fill(~is_finite, 0))
    sizes = matrices.size_of(whole, (-2, -1))
    return whole / sizes, sizes.masked_fill(~is_finite, torch.nan)


def _sorted(values: Tensor, rows: Tensor, descending: bool) -> Tensors:
    values, order = values.sort(stable=True, dim=-1, descending=descending)
    return values, rows.gather(-2, order[..., None].expand_as(rows))


@implement("_linalg_eigh")
@as_kernel
def _eigen(whole: Tensor, triangle: str = "L", has_vectors: bool = True) -> Tensors:
    dtype, ones = whole.dtype, identity(whole, *whole.shape[-2:])
    lower = (whole if triangle.upper() == "L" else whole.mH).tril()
    whole, sizes = _prepared(torch.where(ones == 1, lower.real, lower + lower.mH))
    # A shift makes the matrix positive-definite, so its singular vectors are its eigenvectors.
    shift = 2 * _squared_lengths(whole).sum(-2, keepdim=True).sqrt().clamp(min=1)
    rows = _orthogonalized(whole + shift * ones, dtype)
    rows = rows / _squared_lengths(rows).sqrt()
    values, rows = _sorted((product(rows, whole) * rows.conj()).real.sum(-1), rows, False)
    vectors = rows.mH.masked_fill(sizes.isnan(), torch.nan) if has_vectors else rows.new_zeros(0)
    return (values * sizes[..., 0]).to(dtype.to_real()), vectors.to(dtype)


def _of_tall(whole: Tensor, is_full: bool, has_vectors: bool) -> Tensors:
    dtype, (height, width) = whole.dtype, whole.shape[-2:]
    if not whole.numel():
        values = whole.new_zeros((*whole.shape[:-2], width), dtype=dtype.to_real())
        left = identity(whole, height, height if is_full else width)
        return left.clone(), values, identity(whole, width, width).clone()
    whole, sizes = _prepared(whole)
    # The triangle is square, and needs fewer sweeps than the matrix would.
    basis, rows = torch.linalg.qr(whole, "complete" if is_full and has_vectors else "reduced")
    rows = rows[..., :width, :]
    if has_vectors:  # These columns collect the rotations.
        rows = torch.cat([rows, identity(rows, width, width)], -1)
    rows = _orthogonalized(rows, dtype)
    scales = matrices.size_of(rows[..., :width], (-1,))
    lengths = _squared_lengths(rows[..., :width] / scales).sqrt() * scales
    values, rows = _sorted(lengths[..., 0], rows, True)
    values = (values * sizes[..., 0]).to(dtype.to_real())
    if not has_vectors:
        return basis, values, rows
    left = torch.cat([product(basis[..., :width], rows[..., width:].mH), basis[..., width:]], -1)
    # This gives the rows a length of 1, and directions to those that are zero.
    right, triangle = torch.linalg.qr(rows[..., :width].mH)
    right = torch.where(matrices.diagonal(triangle).real[..., None, :] < 0, -right, right)
    return left.to(dtype), values, right.mH.to(dtype)


@as_node
def _decompose(whole: Tensor, is_full: bool, has_vectors: bool) -> Tensors:
    is_wide = whole.shape[-2] < whole.shape[-1]
    left, values, right = _of_tall(whole.mH if is_wide else whole, is_full, has_vectors)
    if not has_vectors:
        return whole.new_zeros(0), values, whole.new_zeros(0)
    return (right.mH, values, left.mH) if is_wide else (left, values, right)


@dispatch.asserts("_linalg_svd")
def _has_no_nan(whole: Tensor, *args: Any, **options: Any) -> Iterator[Range]:
    if whole.dtype in matrices.DTYPES:
        message = "linalg.svd: the algorithm failed to converge, as the matrix contains {value}"
        yield Range(whole.abs(), 0, torch.inf, message, on=whole)


@implement("_linalg_svd")
def _svd(
    name: str, whole: Tensor, is_full: bool = False, has_vectors: bool = True, **driver: Any
) -> Tensors:
    matrices.require_dtype(name, whole)
    return _decompose(whole, is_full, has_vectors)
