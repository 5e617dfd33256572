"""PyTorch's gradient of a power compares its number with zero, which fails for a changing size.

So that number becomes a tensor. These kernels are in the dispatcher that only compilers use.
"""

import functools
from typing import Any

import torch

from torch_xla_triton.ops.library import wide
from torch_xla_triton.patching import at_init

_aten, _Key = torch.ops.aten, torch._C.DispatchKey


@at_init()
def _install() -> None:
    """The gradient of `x ** x.shape[0]` would fail to compile once that size has changed."""
    for op in (_aten.pow.Tensor_Scalar, _aten.pow.Scalar, _aten.pow_.Scalar):
        op.py_impl(_Key.AutogradXLA)(functools.partial(_power, op))


def _power(op: Any, *operands: Any) -> torch.Tensor:
    [x] = filter(torch.is_tensor, operands)
    if not (x.requires_grad and any(isinstance(each, torch.SymInt) for each in operands)):
        return op._op_dk(_Key.Autograd, *operands)
    # A copy, since the gradient needs the value from before a write.
    values = wide(x.clone())
    result = torch.pow(*(values if each is x else values.new_full((), each) for each in operands))
    return x.copy_(result) if op is _aten.pow_.Scalar else result.to(x.dtype)
