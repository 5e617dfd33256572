"""Sums, products, quotients and powers of elements, and operations on bits."""

from typing import Any

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import Stage, declare, install_with, override
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import instructions
from torch_xla_triton.xla.arrays import Array

Operand = torch.Tensor | int | float

# The exponents of integers that XLA gets right are below this.
_MAX_EXPONENT = 64

# With floats, CUDA keeps a number in float32 until it rounds the result.
declare("add.Tensor sub.Tensor rsub.Scalar rsub.Tensor", promote="of_integers")
declare("add.Scalar add.Tensor sub.Scalar sub.Tensor rsub.Scalar", known="arithmetic")
declare("mul.Scalar mul.Tensor neg abs bitwise_not", known="arithmetic")
declare("add sub rsub mul neg", complex="single_precision")
declare("rsub", layout="pointwise", layout_from=("other", "self"))
declare("addcdiv addcmul", promote="common", widen=True, autocast="widest")
declare("bitwise_and.Tensor bitwise_or.Tensor", promote="common", known="arithmetic")
declare("bitwise_xor.Tensor bitwise_left_shift.Tensor bitwise_right_shift.Tensor", promote="common")
declare("fmod.Scalar fmod.Tensor lerp.Tensor", promote="common")
declare("pow.Scalar pow.Tensor_Tensor", promote="common", autocast="float32")
declare("pow.Scalar", layout="row_major")


@install_with("add.Scalar add.Tensor sub.Scalar sub.Tensor rsub.Scalar rsub.Tensor", Stage.NUMBERS)
def _add_numbers_in_float32(name: str) -> None:
    """torch_xla rounds a Python number to the tensor's 16 bits, so that 1.003 - 1 is zero."""
    _tensors.add_numbers_in_float32(name)


@override(
    "__lshift__.Scalar __lshift__.Tensor __rshift__.Scalar __rshift__.Tensor",
    Stage.IMPLEMENT,
    with_name=True,
)
def _shift(name: str, tensor: torch.Tensor, count: Operand) -> torch.Tensor:
    """torch_xla shifts by multiplying or dividing, which rounds a negative number the wrong way."""
    shift = torch.bitwise_left_shift if "lshift" in name else torch.bitwise_right_shift
    return shift(tensor, count)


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


@override("floor_divide", Stage.IMPLEMENT, layout="pointwise")
def _floor_divide(left: Operand, right: Operand) -> torch.Tensor:
    """torch_xla floors a rounded quotient, so that `1 // 0.1` is 10."""
    return _whole_quotient(left, right, rounds_down=True)


@override("remainder.Scalar remainder.Tensor", Stage.IMPLEMENT, promote="common")
def _remainder(left: torch.Tensor, right: Operand) -> torch.Tensor:
    """torch_xla's remainder of a division by infinity is NaN."""
    rest = torch.fmod(left, right)
    return torch.where(_have_other_signs(rest, right), rest + right, rest)


@override("remainder.Scalar_Tensor", Stage.IMPLEMENT)
def _remainder_of_number(left: Operand, right: torch.Tensor) -> torch.Tensor:
    """torch_xla would run it on the CPU."""
    return torch.remainder(*_both_as(torch.result_type(left, right), left, right))


@override("div.Tensor div.Tensor_mode", Stage.REPAIR)
def _divide(kernel: Function, left: Any, right: Any, **options: Any) -> Any:
    """torch_xla divides integers in float32, which is exact only up to 2**24. It also gives a
    Python divisor the tensor's dtype, so that `samples / 32768` of int16 is negated.
    """
    dtype, rounding_mode = torch.result_type(left, right), options.get("rounding_mode")
    if rounding_mode == "floor" or (rounding_mode == "trunc" and _is_integer(dtype)):
        return storage.on_wrappers(_whole_quotient, left, right, rounding_mode == "floor")
    if _is_integer(dtype):
        dtype = torch.get_default_dtype()
    if rounding_mode is None and dtype.is_floating_point and _is_number(right):
        return torch.ops.aten.div.Scalar(left.to(dtype), float(right))
    return kernel(*_both_as(dtype, left, right), **options)


def _integer_power(base: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    """Computes by repeated squaring. It overflows as CUDA's does, which hash functions rely on."""
    result, square = torch.ones_like(base), base
    for bit in range(torch.iinfo(exponent.dtype).max.bit_length()):
        result = torch.where(exponent & (1 << bit) != 0, result * square, result)
        square = square * square
    return result.masked_fill((exponent < 0) & (base.abs() != 1), 0)


@override("pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor", Stage.REPAIR)
def _power(kernel: Function, base: Any, exponent: Any) -> torch.Tensor:
    """XLA's integer power looks at six bits of its exponent, and its root of -inf is not NaN."""
    dtype = torch.result_type(base, exponent)
    is_number = not isinstance(exponent, torch.Tensor)
    if is_number and exponent in (0.5, -0.5):
        return base.sqrt() if exponent > 0 else base.rsqrt()
    if not _is_integer(dtype) or dtype == torch.bool or (is_number and exponent < _MAX_EXPONENT):
        return kernel(base, exponent)
    return storage.on_wrappers(_integer_power, *_both_as(dtype, base, exponent))


@override("lerp.Scalar lerp.Tensor", Stage.REPAIR, widen=True)
def _interpolate(
    kernel: Function, start: torch.Tensor, end: torch.Tensor, weight: Operand
) -> torch.Tensor:
    """torch_xla's `lerp` misses its end at a weight of 1. This starts from the nearer end."""
    if not isinstance(weight, torch.Tensor):
        return kernel(start, end, weight) if abs(weight) < 0.5 else kernel(end, start, 1 - weight)
    return torch.where(
        weight.abs() < 0.5, kernel(start, end, weight), kernel(end, start, 1 - weight)
    )


@override("_amp_update_scale", Stage.IMPLEMENT)
def _update_loss_scale(
    scale: torch.Tensor,
    good_steps: torch.Tensor,
    overflows: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """torch_xla leaves the factors of a `GradScaler` out of the graph's hash."""
    overflowed, is_due = overflows.reshape(()) != 0, good_steps + 1 == interval
    grown = torch.where(is_due & (scale * growth).isfinite(), scale * growth, scale)
    next_steps = (good_steps + 1).masked_fill(overflowed | is_due, 0)
    return torch.where(overflowed, scale * backoff, grown), next_steps
