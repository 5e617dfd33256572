"""What the factorizations share. Each function takes batches of matrices, real or complex."""

import functools
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import instructions, numerics, xlac
from torch_xla_triton.xla.arrays import Array

Tensor = torch.Tensor

# A loop takes this many columns one by one. Larger matrices are halved, and joined by products.
BLOCK = 128
DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_EXPONENT_BITS = {
    torch.float32: (torch.int32, 0xFF << 23),
    torch.float64: (torch.int64, 0x7FF << 52),
}

declare("linalg_ldl_factor_ex linalg_ldl_solve", layout="always_meta")
declare("linalg_eig", layout="always_unknown")
declare("inverse linalg_svd qr svd", autocast="nothing")

# Declares a kernel, which gets its operator's name and then arguments that PyTorch has checked.
implement = functools.partial(
    override,
    stage=Stage.IMPLEMENT,
    cause="torch_xla has no kernel, or one that differs from LAPACK's.",
    with_name=True,
    check=True,
    complex="always",
    layout="always_meta",
)


@override("linalg_ldl_solve", Stage.REWRITE)
def _broadcast_factors(factors: Tensor, pivots: Tensor, right: Tensor, **options: Any) -> Any:
    """The CPU's kernel does not broadcast a smaller batch of factors. It reads past their end."""
    if min(factors.dim(), right.dim()) < 2 or pivots.shape != factors.shape[:-1]:
        return NotImplemented
    batch = torch.broadcast_shapes(factors.shape[:-2], right.shape[:-2])
    if batch == factors.shape[:-2]:
        return NotImplemented
    factors, pivots = factors.expand(*batch, -1, -1), pivots.expand(*batch, -1)
    return torch.linalg.ldl_solve(factors, pivots, right, **options)


def require_dtype(name: str, first: Tensor, *others: Any) -> None:
    """PyTorch's meta kernels leave these checks to the device's. Pivots are int32."""
    if first.dtype not in DTYPES:
        raise NotImplementedError(f"{name} is not implemented for {first.dtype}.")
    for other in filter(torch.is_tensor, others):
        if other.dtype != first.dtype and not (other.dtype is torch.int32 and "lu_" in name):
            raise RuntimeError(f"{name} needs one dtype, not {first.dtype} and {other.dtype}.")


def as_kernel(function: Function) -> Function:
    """`as_node`, for `implement`. Where there is `check_errors`, the last result is a status."""
    node = as_node(function)

    def kernel(name: str, *args: Any, check_errors: bool = False, **options: Any) -> Any:
        require_dtype(name, *args)
        results = node(*args, **options)
        if check_errors:
            raise_for_status(results[-1], name)
        return results

    return kernel


def raise_for_status(status: Tensor, name: str) -> None:
    torch.ops.aten._linalg_check_errors(status, name, is_matrix=not status.dim())


@override("_linalg_check_errors", Stage.REWRITE)
def _assert_status(status: Tensor, name: str, *, is_matrix: bool) -> Any:
    """A compiler would drop this operator, and a recording or a loop cannot read the status."""
    if xlac.may_execute() and not storage.is_traced(status):
        return NotImplemented
    fault = "not positive-definite" if "cholesky" in name else "singular, or the algorithm failed"
    return torch._assert_async((status == 0).all(), f"{name}: the input matrix is {fault}.")


@override("_linalg_check_errors", Stage.IMPLEMENT, bare=True)
def _check_status(status: Tensor, name: str, *, is_matrix: bool) -> None:
    """PyTorch's kernel takes views of bare values. As on CUDA, this waits for the status."""
    raise_for_status(status.cpu(), name)


@override("inverse logdet qr qr.Q svd svd.U", Stage.REWRITE, with_name=True)
def _by_newer_operators(name: str, *args: Any, **options: Any) -> Any:
    """torch_xla's kernels for these older operators hide their gradients and their checks."""
    return dispatch.find(name).decompose(*args, **options)


def broadcast(*matrices: Tensor) -> list[Tensor]:
    batch = torch.broadcast_shapes(*(each.shape[:-2] for each in matrices))
    return [each.expand(*batch, *each.shape[-2:]) for each in matrices]


def product(left: Tensor, right: Tensor) -> Tensor:
    """Never in TF32, whatever the settings."""
    left, right = broadcast(left, right)
    result = Array((*left.shape[:-1], right.shape[-1]), left.dtype)
    return instructions.apply("dot", [left, right], result, is_exact=True)


def solve_triangle(
    matrices: Tensor, sides: Tensor, is_lower: bool, is_unit: bool = False, is_left: bool = True
) -> Tensor:
    """The other triangle is not read."""
    matrices, sides = broadcast(matrices, sides)
    if not sides.numel():
        return sides.clone()
    flags = {"is_lower": is_lower, "is_unit": is_unit, "is_left": is_left}
    return numerics.triangular_solve(matrices, sides, **flags)


_solve_as_node = as_node(solve_triangle)


def grid(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of the rows, as a column, and those of the columns."""
    rows, columns = (torch.arange(size, device=matrices.device) for size in matrices.shape[-2:])
    return rows[:, None], columns


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    ones = torch.eq(*grid(like.new_empty(rows, columns)))
    return ones.to(like.dtype).expand(*like.shape[:-2], rows, columns)


def diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)


def in_double(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def first_zero(vectors: Tensor) -> Tensor:
    """LAPACK's status: the position counted from 1, or 0 if there is none."""
    positions = torch.arange(1, vectors.shape[-1] + 2, device=vectors.device, dtype=torch.int32)
    are_zero = torch.nn.functional.pad((vectors == 0).int(), (0, 1), value=1) == 1
    return torch.where(are_zero, positions, len(positions)).amin(-1) % len(positions)


def size_of(matrices: Tensor, dims: tuple[int, ...]) -> Tensor:
    """A power of two near the largest element. To divide by it is exact."""
    largest = matrices.abs().amax(dims, keepdim=True)
    integer, mask = _EXPONENT_BITS[largest.dtype]
    size = instructions.reinterpret(
        instructions.reinterpret(largest, integer) & mask, largest.dtype
    )
    return size.masked_fill((size == 0) | (size == torch.inf), 1)


@implement("linalg_solve_triangular")
def _solve_triangular(name: str, matrices: Tensor, sides: Tensor, **options: bool) -> Tensor:
    """Alone among the solvers, this one casts its right-hand sides."""
    require_dtype(name, matrices)
    flags = not options["upper"], options.get("unitriangular", False), options.get("left", True)
    return _solve_as_node(matrices, sides.to(matrices.dtype), *flags)


@implement("triangular_solve", autocast="nothing")
@as_kernel
def _triangular_solve(
    sides: Tensor, matrices: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> tuple[Tensor, Tensor]:
    matrices, sides = broadcast(matrices, sides)
    solved = matrices.mT if transpose else matrices
    return solve_triangle(solved, sides, upper == transpose, unit), matrices.clone()
