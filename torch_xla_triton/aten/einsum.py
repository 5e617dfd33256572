"""torch_xla 2.9's `einsum` is one operator, where CUDA's ends in a permutation of a product.

Its result would be row-major, which CUDA's often is not. It also ignores the precision that is set
for matrix products, and its gradient lacks the conjugations of complex numbers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla_triton.tensors import layouts, storage
from torch_xla_triton.xla import modes

Geometry = tuple[torch.Size, tuple[int, ...]]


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


def laid_out(
    kernel: Callable[..., Any], equation: str, operands: Sequence[torch.Tensor], *, path: Any = None
) -> torch.Tensor:
    # With one operand, it may be a view.
    is_complex = any(operand.is_complex() for operand in operands)
    if len(operands) == 1 or is_complex or not _has_default_precision(operands[0].dtype):
        return torch.ops.aten.einsum.default.decompose(equation, operands, path=path)
    if not any(map(storage.is_lazy, operands)):
        return kernel(equation, operands, path=path)
    # This also checks the equation, which would otherwise end the process if it did not fit.
    geometries = tuple((operand.shape, operand.stride()) for operand in operands)
    strides = _strides(equation, geometries, path and tuple(path))
    return layouts.like(kernel(equation, operands, path=path), strides)
