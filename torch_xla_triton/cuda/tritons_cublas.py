"""Triton's binding of cuBLAS would follow an XLA tensor's made-up address, and fault the GPU.

Its tutorials and tests use it for their reference results.
"""

from functools import partial
from typing import Any

import torch
from triton._C.libtriton import nvidia

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage


def _matmul(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    _gemm(left, right, out, out, 1.0, 0.0)


def _gemm(
    left: torch.Tensor,
    right: torch.Tensor,
    bias: torch.Tensor,
    out: torch.Tensor,
    alpha: float,
    beta: float,
) -> None:
    if left.itemsize == 1:
        left, right = left.bfloat16(), right.bfloat16()
    product = torch.mm(left, right.t(), out_dtype=torch.float32) * alpha
    out.copy_(product + beta * bias.float() if beta else product)


def _for_xla(on_xla: Function, method: Function) -> Function:
    def wrapper(self: Any, left: Any, *args: Any) -> None:
        if isinstance(left, torch.Tensor) and storage.is_on_xla(left):
            return on_xla(left, *args)
        return method(self, left, *args)

    return wrapper


patch(nvidia.cublas.CublasLt, "matmul", cause=__doc__)(partial(_for_xla, _matmul))
patch(nvidia.cublas.CublasLt, "gemm", cause=__doc__)(partial(_for_xla, _gemm))
