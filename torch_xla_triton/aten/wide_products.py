"""Matrix products whose result is wider than their operands. PyTorch has them only for CUDA."""

import functools
from collections.abc import Callable

import torch

from torch_xla_triton.xla import instructions
from torch_xla_triton.xla.arrays import Array


def _product(
    left: torch.Tensor, right: torch.Tensor, out_dtype: torch.dtype, is_exact: bool = False
) -> torch.Tensor:
    fits = left.shape[:-2] == right.shape[:-2] and left.shape[-1:] == right.shape[-2:-1]
    if left.dim() < 2 or not fits or left.dtype != right.dtype:
        raise RuntimeError(
            f"{left.dtype}{list(left.shape)} and {right.dtype}{list(right.shape)} cannot be"
            " multiplied"
        )
    if out_dtype not in (left.dtype, torch.float32 if left.is_floating_point() else torch.int32):
        raise RuntimeError(f"a product of {left.dtype} matrices cannot have the dtype {out_dtype}")
    # torch_xla's own product always has the type of its operands.
    result = Array((*left.shape[:-1], right.shape[-1]), out_dtype)
    return instructions.apply("dot", [left, right], result, is_exact)


def _added_product(
    bias: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    out_dtype: torch.dtype,
    beta: float = 1,
    alpha: float = 1,
) -> torch.Tensor:
    product = _product(left, right, torch.float32) * alpha
    return (product + bias.float() * beta if beta else product).to(out_dtype)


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
    shapes = left_scale.shape, right_scale.shape
    is_by_row = shapes == ((left.shape[0], 1), (1, right.shape[1]))
    if not (is_by_row or left_scale.numel() == right_scale.numel() == 1):
        raise NotImplementedError("On XLA, _scaled_mm takes a scale for each tensor or each row.")
    # bfloat16 holds every float8 value. As on CUDA, `scale_result` has no effect.
    product = _product(left.bfloat16(), right.bfloat16(), torch.float32, not use_fast_accum)
    product = product * left_scale * right_scale
    return (product if bias is None else product + bias).to(out_dtype or left.dtype)


# By the operator's name.
KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "mm.dtype": _product,
    "bmm.dtype": _product,
    "addmm.dtype": _added_product,
    "baddbmm.dtype": _added_product,
    "_int_mm": functools.partial(_product, out_dtype=torch.int32),
    "_scaled_mm": _scaled_product,
}
