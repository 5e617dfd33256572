"""Matrix products."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.aten import precision
from torch_xla_triton.dispatch import (
    Stage,
    declare,
    decompose,
    install_with,
    override,
    take_standard_gradient,
)
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import layouts, storage
from torch_xla_triton.xla import instructions, modes
from torch_xla_triton.xla.arrays import Array

Geometry = tuple[torch.Size, tuple[int, ...]]

declare(
    """addbmm addmm _addmm_activation addmv baddbmm bmm dot _int_mm linalg_cross mm mv _trilinear
    vdot""",
    layout="row_major",
)
declare("addr", layout="pointwise")
declare("bmm mm", complex="single_precision")
declare(
    """addmv addr mv linalg_vecdot chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell""",
    autocast="lower_precision",
)
declare("bilinear cross dot vdot tensordot", autocast="widest")
decompose("addmv", cause="torch_xla would run it on the CPU.")
take_standard_gradient("cross")


@override("addmm baddbmm", Stage.REPAIR)
def _scale_and_add(
    kernel: Function, bias: torch.Tensor, *factors: torch.Tensor, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    """With other factors than 1, torch_xla turns to the CPU or rounds them to 16 bits, and it reads
    a bias that a `beta` of 0 says to ignore.
    """
    if beta == alpha == 1:
        return kernel(bias, *factors)
    product = (torch.mm if factors[0].dim() == 2 else torch.bmm)(*factors)
    product = product if alpha == 1 else product * alpha
    return torch.add(product, bias, alpha=beta) if beta else product


@override("addbmm", Stage.IMPLEMENT, check=True)
def _add_products(
    bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **scales: Any
) -> torch.Tensor:
    """torch_xla would run it on the CPU."""
    bias = bias.expand(left.shape[1], right.shape[2])
    return torch.addmm(bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **scales)


@install_with("mm bmm addmm baddbmm", Stage.PRECISION)
def _follow_settings(name: str) -> None:
    """torch_xla ignores PyTorch's settings of the precision."""
    node = precision.product_node(name)
    # Other factors than 1 stay outside the node, which would be traced again for each pair.
    _tensors.divert_product(name, partial(_scale_and_add, node) if "add" in name else node)


@override("mm.dtype bmm.dtype", Stage.IMPLEMENT)
def _wide_product(left: torch.Tensor, right: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
    """PyTorch has products with a wider result than their operands only for CUDA."""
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
    return instructions.apply("dot", [left, right], result)


@override("_int_mm", Stage.IMPLEMENT)
def _integer_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """torch_xla has no product of int8 matrices with an int32 result."""
    return _wide_product(left, right, torch.int32)


@override("addmm.dtype baddbmm.dtype", Stage.IMPLEMENT)
def _added_wide_product(
    bias: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    out_dtype: torch.dtype,
    beta: float = 1,
    alpha: float = 1,
) -> torch.Tensor:
    """PyTorch has products with a wider result than their operands only for CUDA."""
    product = _wide_product(left, right, torch.float32) * alpha
    return (product + bias.float() * beta if beta else product).to(out_dtype)


@functools.lru_cache(maxsize=1024)
def _strides(equation: str, operands: tuple[Geometry, ...], path: Any) -> tuple[int, ...]:
    examples = [torch.empty_strided(*operand, device="meta") for operand in operands]
    return torch.empty_like(torch.ops.aten.einsum(equation, examples, path=path)).stride()


def _has_default_precision(dtype: torch.dtype) -> bool:
    settings = torch.backends.cuda.matmul
    if dtype is torch.float16:
        return settings.allow_fp16_reduced_precision_reduction
    if dtype is torch.bfloat16:
        return settings.allow_bf16_reduced_precision_reduction
    return not modes.products_may_use_tf32()


@override("einsum", Stage.GRADIENT)
def _einsum(
    kernel: Callable[..., Any], equation: str, operands: Sequence[torch.Tensor], *, path: Any = None
) -> torch.Tensor:
    """torch_xla's result is row-major, which CUDA's often is not, and has the first operand's
    dtype. It also ignores the precision that is set for products, and its gradient lacks the
    conjugations of complex numbers.
    """
    dtype, *other_dtypes = {operand.dtype for operand in operands}
    # PyTorch's own definition serves these. With one operand, its result may be a view.
    if len(operands) == 1 or other_dtypes or dtype.is_complex or not _has_default_precision(dtype):
        return torch.ops.aten.einsum.default.decompose(equation, operands, path=path)
    if not any(map(storage.is_lazy, operands)):
        return kernel(equation, operands, path=path)
    # This also checks the equation, which would otherwise end the process if it did not fit.
    geometries = tuple((operand.shape, operand.stride()) for operand in operands)
    strides = _strides(equation, geometries, path and tuple(path))
    return layouts.like(kernel(equation, operands, path=path), strides)
