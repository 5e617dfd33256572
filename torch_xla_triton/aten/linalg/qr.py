"""QR factorization by Householder's reflections, and products with them."""

import torch

from torch_xla_triton.aten.linalg import matrices
from torch_xla_triton.aten.linalg.matrices import as_kernel, identity, implement, product
from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.xla import numerics

Tensor = torch.Tensor


@override("geqrf", Stage.IMPLEMENT, complex="always", layout="always_unknown")
@as_node
def _reflections(whole: Tensor) -> tuple[Tensor, Tensor]:
    """torch_xla would run it on the CPU."""
    matrices.require_dtype("geqrf", whole)
    if whole.dim() < 2:
        raise RuntimeError("torch.geqrf: input must have at least 2 dimensions.")
    if not whole.numel():
        return whole.clone(), whole.new_zeros(*whole.shape[:-2], min(whole.shape[-2:]))
    # XLA squares the elements, so each column is scaled to about 1. The reflections stay the same.
    sizes = matrices.size_of(whole, (-2,))
    factors, weights = numerics.reflections(whole / sizes)
    return torch.where(torch.le(*matrices.grid(whole)), factors * sizes, factors), weights


def _reflected(factors: Tensor, weights: Tensor, other: Tensor, is_adjoint: bool = False) -> Tensor:
    """Q times `other`, with no loop: Q is I - V T V*, and a triangular system gives the T."""
    count = weights.shape[-1]
    vectors = factors[..., :count].tril(-1) + identity(factors, factors.shape[-2], count)
    weights = (weights.conj() if is_adjoint else weights)[..., None]
    overlaps, sides = (weights * product(vectors.mH, each) for each in (vectors, other))
    amounts = matrices.solve_triangle(overlaps, sides, is_lower=is_adjoint, is_unit=True)
    return other - product(vectors, amounts)


@implement("linalg_householder_product")
@as_kernel
def _first_columns(factors: Tensor, weights: Tensor) -> Tensor:
    return _reflected(factors, weights, identity(factors, *factors.shape[-2:]))


@implement("ormqr")
@as_kernel
def _product_with(
    factors: Tensor, weights: Tensor, other: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if left:
        return _reflected(factors, weights, other, transpose)
    return _reflected(factors, weights, other.mH, not transpose).mH


@implement("linalg_qr")
@as_kernel
def _factorize(whole: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    height = whole.shape[-2]
    count = height if mode == "complete" else min(whole.shape[-2:])
    factors, weights = _reflections(whole)
    triangle = factors[..., :count, :].triu()
    if mode == "r":
        return whole.new_zeros(0), triangle
    return _reflected(factors, weights, identity(whole, height, count)), triangle
