"""The exponential, the rank and least squares."""

import functools
import math
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.aten.linalg import matrices
from torch_xla_triton.aten.linalg.matrices import product
from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.nodes.while_loops import repeat_while

Tensor = torch.Tensor

# Taylor's series to the power 19 is exact in each dtype, for a matrix with a norm up to this.
_RADII = {torch.float32: 2, torch.float64: 1}
_TERMS, _GROUP = 20, 4

# Its kernel only calls other operators.
declare("linalg_pinv", complex="always", layout="always_unknown")


@override("linalg_matrix_exp", Stage.IMPLEMENT, check=True, widen=True, complex="always")
@as_node
def _exponential(whole: Tensor) -> Tensor:
    """torch_xla would run it on the CPU."""
    if whole.shape[-1] == 1:
        return whole.exp()
    # Each matrix is halved until it is small, and its series is then squared as many times.
    norms = whole.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    excess = (norms / _RADII[norms.dtype]).clamp(min=0.5)
    divisors = (2 * matrices.size_of(excess, (-1,))).clamp(max=torch.finfo(norms.dtype).max)
    divisors = divisors.masked_fill(~norms.isfinite(), torch.nan)
    powers = [matrices.identity(whole, *whole.shape[-2:]), whole / divisors]
    while len(powers) <= _GROUP:
        powers.append(product(powers[-1], powers[1]))
    *groups, series = (
        functools.reduce(
            torch.add,
            (powers[i] * (1 / math.factorial(start + i)) for i in reversed(range(_GROUP))),
        )
        for start in range(0, _TERMS, _GROUP)
    )
    for group in reversed(groups):
        series = product(series, powers[_GROUP]) + group

    def square(result: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(left > 1, product(result, result), result), left / 2

    return repeat_while(lambda _, left: (left > 1).any(), square, [series, divisors])[0]


@override(
    """linalg_matrix_rank.out linalg_matrix_rank.out_tol_tensor
    linalg_matrix_rank.atol_rtol_float_out linalg_matrix_rank.atol_rtol_tensor_out""",
    Stage.REWRITE,
    with_name=True,
)
def _rank_into(name: str, *args: Any, out: Tensor, **options: Any) -> Tensor:
    """For a functionalized tensor, PyTorch's own kernel leaves `out` as it was."""
    plain = name.replace(".out_", ".").removesuffix("_out").removesuffix(".out")
    ranks = dispatch.find(plain)(*args, **options)
    return out.resize_(ranks.shape).copy_(ranks)


@override("linalg_lstsq", Stage.IMPLEMENT, complex="always", layout="always_unknown")
def _least_squares(
    whole: Tensor, sides: Tensor, cutoff: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    """torch_xla would run it on the CPU. As there, the default driver takes any rank."""
    matrices.require_dtype("linalg.lstsq", whole, sides)
    driver = (driver or "gelsy").lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError("torch.linalg.lstsq: `driver` must be gels, gelsy, gelsd or gelss.")
    if whole.dim() < 2:
        raise RuntimeError("torch.linalg.lstsq: input must have at least 2 dimensions.")
    are_vectors = sides.dim() == 1 or sides.shape == whole.shape[:-1]
    fits = sides.dim() > 0 and whole.dim() - sides.dim() in (0, are_vectors)
    sides = sides[..., None] if are_vectors else sides
    if not fits or sides.shape[-2] != whole.shape[-2]:
        shapes = f"{[*whole.shape]} and {[*sides.shape]}"
        raise RuntimeError(f"torch.linalg.lstsq: the shapes {shapes} do not fit.")
    height, width = whole.shape[-2:]
    whole, sides = matrices.broadcast(whole, sides)
    values = residuals = whole.new_zeros(0, dtype=whole.dtype.to_real())
    if driver == "gels":
        solution, rank = _of_full_rank(whole, sides), whole.new_zeros(0, dtype=torch.int64)
    else:
        precision = torch.finfo(whole.dtype).eps
        cutoff = precision * max(height, width) if cutoff is None else cutoff
        left, found, right = torch.linalg.svd(whole, full_matrices=False)
        are_kept = found > (cutoff if cutoff >= 0 else precision) * found[..., :1]
        scaled = torch.where(are_kept[..., None], product(left.mH, sides) / found[..., None], 0)
        solution, rank = product(right.mH, scaled), are_kept.sum(-1)
        values = values if driver == "gelsy" else found
    # With the two drivers that give singular values, the residuals' shape depends on the ranks.
    if height > width and driver != "gelsy" and (driver == "gels" or (rank == width).all()):
        residuals = (product(whole, solution) - sides).abs().square().sum(-2)
    return solution[..., 0] if are_vectors else solution, residuals.clone(), rank, values.clone()


def _of_full_rank(whole: Tensor, sides: Tensor) -> Tensor:
    is_wide = whole.shape[-2] < whole.shape[-1]
    basis, triangle = torch.linalg.qr(whole.mH if is_wide else whole)
    matrices.raise_for_status(
        matrices.first_zero(matrices.diagonal(triangle)), "torch.linalg.lstsq"
    )
    if is_wide:
        return product(basis, torch.linalg.solve_triangular(triangle.mH, sides, upper=False))
    return torch.linalg.solve_triangular(triangle, product(basis.mH, sides), upper=True)
