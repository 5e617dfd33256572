"""Arithmetic that torch_xla 2.9 does in the wrong type, or by the wrong formula.

- It divides integers in float32, which is exact only up to 2**24.
- It first gives a Python divisor the tensor's dtype, so that `samples / 32768` of int16 is negated.
- It floors a rounded quotient, so that `1 // 0.1` is 10.
- The remainder of a division by infinity is NaN.
- `>>` divides, which rounds a negative number the wrong way.
- `cumsum`, `cumprod` and `trace` keep a narrow integer type, and overflow.
- An integer power looks at six bits of its exponent.
- `baddbmm` rounds its factors to 16 bits, and reads a bias that a `beta` of 0 says to ignore.
- `lerp` with a weight of 1 does not reach its end.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import instructions
from torch_xla_triton.xla.arrays import Array

Function = Callable[..., Any]
Operand = torch.Tensor | int | float

# The exponents of integers that XLA gets right are below this.
_MAX_EXPONENT = 64


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _is_number(operand: Operand) -> bool:
    return not isinstance(operand, torch.Tensor) or (operand.is_cpu and not operand.dim())


def _both_as(dtype: torch.dtype, left: Operand, right: Operand) -> list[torch.Tensor]:
    device = next(each.device for each in (left, right) if getattr(each, "is_xla", False))  # type: ignore[union-attr]

    def convert(operand: Any) -> torch.Tensor:
        if not _is_number(operand):
            return operand.to(dtype)
        exact = torch.float64 if isinstance(operand, float) else None
        return torch.as_tensor(operand, dtype=exact, device="cpu").to(dtype).to(device)

    return [convert(left), convert(right)]


def _have_other_signs(rest: torch.Tensor, divisor: Operand) -> torch.Tensor:
    """Where rounding a quotient down differs from rounding it towards zero."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _whole_quotient(left: Operand, right: Operand, rounds_down: bool) -> torch.Tensor:
    dtype = torch.result_type(left, right)
    wide = dtype if _is_integer(dtype) else torch.promote_types(dtype, torch.float32)
    dividend, divisor = torch.broadcast_tensors(*_both_as(wide, left, right))
    rest = torch.fmod(dividend, divisor)
    if _is_integer(dtype):
        result = Array(tuple(dividend.shape), dtype)
        quotient = instructions.apply("divide", [dividend, divisor], result).to(dtype)
    else:
        quotient = ((dividend - rest) / divisor).round()
        quotient = torch.where(divisor == 0, dividend / divisor, quotient)
    if rounds_down:
        quotient = torch.where(_have_other_signs(rest, divisor), quotient - 1, quotient)
    if not _is_integer(dtype):  # A zero has the sign of the exact quotient.
        quotient = torch.where(quotient == 0, dividend / divisor * 0, quotient)
    return quotient.to(dtype)


def floor_divide(left: Operand, right: Operand) -> torch.Tensor:
    return _whole_quotient(left, right, rounds_down=True)


def remainder(left: torch.Tensor, right: Operand) -> torch.Tensor:
    rest = torch.fmod(left, right)
    return torch.where(_have_other_signs(rest, right), rest + right, rest)


def divide(kernel: Function, left: Any, right: Any, rounding_mode: str | None = None) -> Any:
    dtype = torch.result_type(left, right)
    if rounding_mode == "floor" or (rounding_mode == "trunc" and _is_integer(dtype)):
        return storage.on_wrappers(_whole_quotient, left, right, rounding_mode == "floor")
    if _is_integer(dtype):
        dtype = torch.get_default_dtype()
    if rounding_mode is None and dtype.is_floating_point and _is_number(right):
        return torch.ops.aten.div.Scalar(left.to(dtype), float(right))
    options = {} if rounding_mode is None else {"rounding_mode": rounding_mode}
    return kernel(*_both_as(dtype, left, right), **options)


def _integer_power(base: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    """By squaring. It overflows as CUDA's does, which hash functions rely on."""
    result, square = torch.ones_like(base), base
    for bit in range(torch.iinfo(exponent.dtype).max.bit_length()):
        result = torch.where(exponent & (1 << bit) != 0, result * square, result)
        square = square * square
    return result.masked_fill((exponent < 0) & (base.abs() != 1), 0)


def power(kernel: Function, base: Any, exponent: Any) -> torch.Tensor:
    dtype = torch.result_type(base, exponent)
    is_number = not isinstance(exponent, torch.Tensor)
    if is_number and exponent in (0.5, -0.5):
        return base.sqrt() if exponent > 0 else base.rsqrt()
    if not _is_integer(dtype) or dtype == torch.bool or (is_number and exponent < _MAX_EXPONENT):
        return kernel(base, exponent)
    return storage.on_wrappers(_integer_power, *_both_as(dtype, base, exponent))


def interpolate(
    kernel: Function, start: torch.Tensor, end: torch.Tensor, weight: Operand
) -> torch.Tensor:
    """`lerp`, from the nearer of its two ends."""
    if not isinstance(weight, torch.Tensor):
        return kernel(start, end, weight) if abs(weight) < 0.5 else kernel(end, start, 1 - weight)
    return torch.where(
        weight.abs() < 0.5, kernel(start, end, weight), kernel(end, start, 1 - weight)
    )


def accumulate(
    kernel: Function, tensor: torch.Tensor, dim: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """For `cumsum` and `cumprod`."""
    dtype = dtype or (torch.int64 if _is_integer(tensor.dtype) else tensor.dtype)
    if tensor.dim() and not tensor.size(dim):  # XLA refuses an empty window.
        return tensor.to(dtype, copy=True)
    return kernel(tensor.to(dtype), dim, dtype=dtype)


def scaled_products(
    kernel: Function,
    bias: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    beta: float = 1,
    alpha: float = 1,
) -> torch.Tensor:
    """`baddbmm`."""
    if beta == alpha == 1:
        return kernel(bias, left, right)
    product = torch.bmm(left, right)
    product = product if alpha == 1 else product * alpha
    return torch.add(product, bias, alpha=beta) if beta else product


def trace(matrix: torch.Tensor) -> torch.Tensor:
    if matrix.dim() != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {matrix.dim()}")
    return matrix.diagonal().sum()
