"""Products of float8 matrices with their scales."""

import torch

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops.row_major import in_rows
from torch_xla_triton.runtime import backend
from torch_xla_triton.xla import instructions
from torch_xla_triton.xla.arrays import Array

# The number of bfloat16 values from 1 to 2.
_SIGNIFICANDS = 128
# XLA may compute a product with a shorter side without cuBLAS.
_LEAST_SIDE = 128
_PAIRS_OF_CUBLAS = (
    {torch.float8_e4m3fn},
    {torch.float8_e4m3fn, torch.float8_e5m2},
)


@override("_scaled_mm", Stage.IMPLEMENT, layout="row_major")
def _scaled_product(
    left: torch.Tensor,
    right: torch.Tensor,
    left_scale: torch.Tensor,
    right_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """torch_xla has no product of float8 matrices."""
    if not left.dim() == right.dim() == 2 or left.shape[1] != right.shape[0]:
        raise RuntimeError(f"_scaled_mm cannot multiply {list(left.shape)} by {list(right.shape)}")
    shapes = left_scale.shape, right_scale.shape
    is_by_row = shapes == ((left.shape[0], 1), (1, right.shape[1]))
    is_by_tensor = left_scale.numel() == right_scale.numel() == 1
    if not (is_by_row or is_by_tensor):
        raise NotImplementedError("On XLA, _scaled_mm takes a scale for each tensor or each row.")
    # As on CUDA, `scale_result` has no effect.
    if (
        is_by_tensor
        and out_dtype is torch.bfloat16
        and bias is None
        and _is_for_cublas(left, right)
    ):
        return in_one_call(left, right, left_scale, right_scale, use_fast_accum)
    # bfloat16 holds every float8 value.
    product = _product(left.bfloat16(), right.bfloat16(), torch.float32, use_fast_accum)
    product = product * left_scale * right_scale
    return (product if bias is None else product + bias).to(out_dtype or left.dtype)


def _product(
    left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype, use_fast_accum: bool
) -> torch.Tensor:
    result = Array((left.shape[0], right.shape[1]), dtype)
    return instructions.apply("dot", [left, right], result, is_exact=not use_fast_accum)


def _is_for_cublas(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether XLA gives the product to cuBLAS in float8."""
    return (
        min((gpu.capability for gpu in backend.current().gpus), default=0) >= 89
        and {left.dtype, right.dtype} in _PAIRS_OF_CUBLAS
        and min(*left.shape, *right.shape) >= _LEAST_SIDE
    )


@as_node
def in_one_call(
    left: torch.Tensor,
    right: torch.Tensor,
    left_scale: torch.Tensor,
    right_scale: torch.Tensor,
    use_fast_accum: bool,
) -> torch.Tensor:
    """The form that XLA turns into one call of cuBLAS, which scales and writes bfloat16.

    The call applies the scales to its float32 sums, so the operands are not rounded. But XLA finds
    the scales only if they have the result's type.
    """
    first, second = as_two_factors((left_scale.float() * right_scale.float()).view(()))
    # cuBLAS needs these layouts. Naming them lets the kernel that casts a matrix also transpose it.
    left, right = in_rows(left), in_rows(right.t()).t()
    return _product(_times(left, first), _times(right, second), torch.bfloat16, use_fast_accum)


def _times(matrix: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """`mul` would go through float32, which hides the factor from XLA."""
    operands = [matrix.bfloat16(), factor.expand(matrix.shape)]
    return instructions.apply("multiply", operands, Array(tuple(matrix.shape), torch.bfloat16))


def as_two_factors(scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The two bfloat16 numbers whose product is nearest to a float32: within 3 parts in 10,000."""
    steps = torch.arange(_SIGNIFICANDS, dtype=torch.int32, device=scale.device)
    firsts = 1 + steps / _SIGNIFICANDS
    errors = ((scale / firsts).bfloat16().float() * firsts - scale).abs()
    # Each error's last bits become its position. That takes one kernel, and `argmin` takes two.
    best = (errors.view(torch.int32) & -_SIGNIFICANDS | steps).amin() & (_SIGNIFICANDS - 1)
    first = 1 + best / _SIGNIFICANDS
    return first.bfloat16(), (scale / first).bfloat16()
