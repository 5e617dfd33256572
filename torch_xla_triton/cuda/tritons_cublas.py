"""Triton's binding of cuBLAS would follow an XLA tensor's made-up address, and fault the GPU.

Its tutorials and tests use it for their reference results.
"""

from collections.abc import Callable
from typing import Any

import torch
from triton._C.libtriton import nvidia

from torch_xla_triton.tensors import storage

Function = Callable[..., Any]

HANDLE = nvidia.cublas.CublasLt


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


# By the method's name.
METHODS: dict[str, Function] = {"matmul": _matmul, "gemm": _gemm}


def multiply_on_xla(method: Function, on_xla: Function) -> Function:
    def wrapper(self: Any, left: Any, *args: Any) -> None:
        if isinstance(left, torch.Tensor) and storage.is_on_xla(left):
            return on_xla(left, *args)
        return method(self, left, *args)

    return wrapper
