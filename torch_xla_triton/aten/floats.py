"""Operators on the signs, exponents and neighbours of floats, and other plain pairs of numbers."""

import math

import torch

from torch_xla_triton.aten import special_values
from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.nodes import as_node, loops
from torch_xla_triton.xla import instructions

Tensor = torch.Tensor

_CAUSE = "torch_xla would run it on the CPU."
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

declare("frexp", layout="like_input")


def _bits(x: Tensor) -> Tensor:
    """XLA may take a subnormal number for zero, but not its bits."""
    return instructions.reinterpret(x, _INTEGERS[x.itemsize])


def _without_sign(bits: Tensor) -> Tensor:
    return bits & torch.iinfo(bits.dtype).max


@override("signbit", Stage.IMPLEMENT, cause=_CAUSE)
@as_node
def _signbit(x: Tensor) -> Tensor:
    return (_bits(x) if x.is_floating_point() else x.long()) < 0


@override("copysign.Tensor", Stage.IMPLEMENT, cause=_CAUSE, promote="float")
@as_node
def _copysign(size: Tensor, sign: Tensor) -> Tensor:
    bits = _bits(sign)
    bits = _without_sign(_bits(size)) | (bits & torch.iinfo(bits.dtype).min)
    return instructions.reinterpret(bits, size.dtype)


@override("nextafter", Stage.IMPLEMENT, cause=_CAUSE, promote="common")
@as_node
def _nextafter(start: Tensor, end: Tensor) -> Tensor:
    special_values.require_floats("nextafter", start)
    own, theirs = _bits(start), _bits(end)
    size, their_size = _without_sign(own), _without_sign(theirs)
    shrinks = (size > their_size) | ((own ^ theirs) < 0)
    bits = torch.where(size == 0, theirs - their_size + 1, torch.where(shrinks, own - 1, own + 1))
    bits = torch.where((own == theirs) | ((size | their_size) == 0) | end.isnan(), theirs, bits)
    return instructions.reinterpret(torch.where(start.isnan(), own, bits), start.dtype)


@override("frexp.Tensor", Stage.IMPLEMENT, cause=_CAUSE)
@as_node
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    special_values.require_floats("frexp", x)
    limits, size = torch.finfo(x.dtype), _without_sign(_bits(x)).long()
    places = round(-math.log2(limits.eps))
    # The number is `digits` times a power of two. As a float64, `digits` is never subnormal.
    field = (size >> places).clamp(min=1) - 1
    digits = _bits((size - (field << places)).double())
    shift = (digits >> 52) - 1022
    fraction = instructions.reinterpret(digits - (shift << 52), torch.float64).to(x.dtype)
    exponent = field + shift + (round(math.log2(limits.tiny)) - places)
    is_plain = (size != 0) & x.isfinite()
    return torch.where(is_plain, _copysign(fraction, x), x), torch.where(
        is_plain, exponent, 0
    ).int()


@override("hypot", Stage.IMPLEMENT, cause=_CAUSE, promote="common")
@as_node
def _hypot(first: Tensor, second: Tensor) -> Tensor:
    special_values.require_floats("hypot", first)
    x, y = first.double(), second.double()
    # So that the squares of float64 stay in range. A power of two changes no digit.
    larger = x.abs().maximum(y.abs())
    scale = torch.ones_like(larger).masked_fill(larger > 2.0**500, 2.0**-600)
    scale = scale.masked_fill(larger < 2.0**-400, 2.0**600)
    result = ((x * scale).square() + (y * scale).square()).sqrt() / scale
    return result.masked_fill(x.isinf() | y.isinf(), math.inf).to(first.dtype)


@override("fmax fmin", Stage.IMPLEMENT, cause=_CAUSE, with_name=True, promote="common")
@as_node
def _extreme_number(name: str, first: Tensor, second: Tensor) -> Tensor:
    is_first = first >= second if name == "fmax" else first <= second
    return torch.where(is_first | second.isnan(), first, second)


@override("gcd", Stage.IMPLEMENT, cause=_CAUSE, promote="common")
@as_node
def _gcd(first: Tensor, second: Tensor) -> Tensor:
    if first.is_floating_point() or first.dtype is torch.bool:
        raise NotImplementedError(f"gcd and lcm are not implemented for {first.dtype}.")

    def euclid(a: Tensor, b: Tensor) -> list[Tensor]:
        return [torch.where(b == 0, a, b), torch.where(b == 0, b, torch.fmod(a, b))]

    # Fibonacci numbers take the most steps: under 1.5 for each bit.
    pair = [each.abs() for each in torch.broadcast_tensors(first, second)]
    return loops.repeat(12 * first.itemsize + 1, euclid, pair)[0]


@override("lcm", Stage.IMPLEMENT, cause=_CAUSE, promote="common")
@as_node
def _lcm(first: Tensor, second: Tensor) -> Tensor:
    divisor = _gcd(first, second)
    # As in C, narrower integers are multiplied as int32.
    wide = torch.promote_types(first.dtype, torch.int32)
    quotient = torch.div(
        first.to(wide), divisor.masked_fill(divisor == 0, 1), rounding_mode="trunc"
    )
    return (quotient * second).abs().to(first.dtype)
