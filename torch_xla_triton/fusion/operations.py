"""The elementwise instructions and reductions that a kernel can take, as Triton expressions."""

import math
import struct
from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

if TYPE_CHECKING:
    from torch_xla_triton.fusion.graph import Value

# Triton's name for each type in a signature, and in a kernel.
TYPES = {
    torch.bool: ("u1", "tl.int1"),
    torch.int8: ("i8", "tl.int8"),
    torch.uint8: ("u8", "tl.uint8"),
    torch.int32: ("i32", "tl.int32"),
    torch.int64: ("i64", "tl.int64"),
    torch.float8_e4m3fn: ("fp8e4nv", "tl.float8e4nv"),
    torch.float8_e5m2: ("fp8e5", "tl.float8e5"),
    torch.float16: ("fp16", "tl.float16"),
    torch.bfloat16: ("bf16", "tl.bfloat16"),
    torch.float32: ("fp32", "tl.float32"),
    torch.float64: ("fp64", "tl.float64"),
}
NARROW = (torch.float16, torch.bfloat16)
FLOATS = (*NARROW, torch.float32)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_ON_BOOLEANS = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}
_ON_NUMBERS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "maximum": "operations.maximum({0}, {1})",
    "minimum": "operations.minimum({0}, {1})",
    "clamp": "operations.minimum(operations.maximum({0}, {1}), {2})",
}
_SHIFTS = {"shift-left": "{0} << {1}", "shift-right-arithmetic": "{0} >> {1}"}
_ON_INTEGERS = _ON_BOOLEANS | _ON_NUMBERS | _SHIFTS
_ON_FLOATS = _ON_NUMBERS | {
    # Triton's `-x` is `0 - x`, which is never a negative zero.
    "negate": "{0} * -1.0",
    "abs": "tl.abs({0})",
    "divide": "{0} / {1}",
    "exponential": "libdevice.exp({0})",
    "logistic": "1 / (1 + libdevice.exp(-{0}))",
    "tanh": "libdevice.tanh({0})",
    "sine": "libdevice.sin({0})",
    "cosine": "libdevice.cos({0})",
    "log-plus-one": "libdevice.log1p({0})",
    "exponential-minus-one": "libdevice.expm1({0})",
    "erf": "libdevice.erf({0})",
    "log": "operations.log({0})",
    "sqrt": "operations.sqrt({0})",
    "rsqrt": "operations.rsqrt({0})",
}
# Each comparison finds the numbers that round to more than the type holds.
_TO_FLOAT8 = {
    torch.float8_e4m3fn: "operations.overflowed({0}.to(tl.float8e4nv), tl.abs({0}) > 464)",
    torch.float8_e5m2: "operations.overflowed({0}.to(tl.float8e5), tl.abs({0}) >= 61440)",
}
_POWERS: dict[float | None, str] = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}"}
OPCODES = frozenset((*_ON_INTEGERS, *_ON_FLOATS, "compare", "convert", "power", "select"))
# What each reduction starts from, and how it joins two elements.
REDUCTIONS = {
    "add": (0.0, "operations.add"),
    "maximum": (-math.inf, "operations.maximum"),
    "minimum": (math.inf, "operations.minimum"),
}

_LEAST_NORMAL = tl.constexpr(2.0**-126)
_SCALE, _ROOT_OF_SCALE = tl.constexpr(2.0**24), tl.constexpr(2.0**12)
_LOG_OF_SCALE = tl.constexpr(24 * math.log(2))


@triton.jit
def add(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left + right


@triton.jit
def maximum(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.minimum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def overflowed(x: tl.tensor, is_too_large: tl.tensor) -> tl.tensor:
    """Triton's cast stops at the largest float8. PyTorch's gives the next code: inf or NaN."""
    return (x.to(tl.uint8, bitcast=True) + is_too_large.to(tl.uint8)).to(x.dtype, bitcast=True)


@triton.jit
def _made_normal(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Triton's `log`, `sqrt` and `rsqrt` take a subnormal number for zero. CUDA's do not."""
    is_small = tl.abs(x) < _LEAST_NORMAL
    return tl.where(is_small, x * _SCALE, x), is_small


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    normal, is_small = _made_normal(x)
    return libdevice.log(normal) - tl.where(is_small, _LOG_OF_SCALE, 0.0)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    normal, is_small = _made_normal(x)
    return tl.sqrt_rn(normal) * tl.where(is_small, 1 / _ROOT_OF_SCALE, 1.0)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    normal, is_small = _made_normal(x)
    return libdevice.rsqrt(normal) * tl.where(is_small, _ROOT_OF_SCALE, 1.0)


def number_in(literal: Any, dtype: Any, sizes: tuple[int, ...]) -> float | None:
    """The number in a literal of one element."""
    if math.prod(sizes) != 1 or dtype in FLOAT8:
        return None
    if dtype is torch.bfloat16:
        return struct.unpack("<f", b"\0\0" + literal.bf16s)[0]
    for data, code in (literal.f16s, "<e"), (literal.f32s, "<f"), (literal.f64s, "<d"):
        if data:
            return struct.unpack(code, data)[0]
    return next(iter([*literal.flags, *literal.s32s, *literal.numbers]), None)


def constant(number: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"tl.full([1, 1], {int(number)}, {TYPES[dtype][1]})"
    # As bits, since Triton has no text for a negative zero or a NaN.
    code, whole, size = ("d", "q", 64) if dtype is torch.float64 else ("f", "i", 32)
    [bits] = struct.unpack(whole, struct.pack(code, number))
    text = f"tl.full([1, 1], {bits}, tl.int{size}).to(tl.float{size}, bitcast=True)"
    return narrowed(text, dtype)


def widened(text: str, dtype: torch.dtype) -> str:
    return f"{text}.to(tl.float32)" if dtype in NARROW else text


def narrowed(text: str, dtype: torch.dtype) -> str:
    return f"({text}).to({TYPES[dtype][1]})" if dtype in NARROW else text


def template(value: "Value") -> str | None:
    """Of an elementwise instruction, with a field for each operand. None if a kernel lacks it.

    Floats of 16 bits go in and come out as float32.
    """
    opcode, dtype, operands = value.opcode, value.dtype, value.operands
    if opcode not in OPCODES or dtype not in TYPES:
        return None
    if any(each.dtype not in TYPES or each.sizes != value.sizes for each in operands):
        return None
    given = operands[0].dtype
    # XLA has to see what follows from a float8 matrix, to give its product to cuBLAS.
    if given in FLOAT8:
        return None
    if opcode == "select" and dtype not in FLOAT8:
        return "tl.where({0}, {1}, {2})"
    if opcode == "compare":
        return f"{{0}} {_COMPARISONS[value.step.kind]} {{1}}"
    if opcode == "convert":
        return _conversion(given, dtype)
    if dtype in FLOATS:
        is_power = opcode == "power"
        return _POWERS.get(operands[1].number) if is_power else _ON_FLOATS.get(opcode)
    if dtype is torch.bool:
        return _ON_BOOLEANS.get(opcode)
    if dtype not in (torch.int32, torch.int64):
        return None
    # XLA defines a shift by too much, and Triton does not.
    if opcode in _SHIFTS and operands[1].number not in range(8 * dtype.itemsize):
        return None
    return _ON_INTEGERS.get(opcode)


def _conversion(given: torch.dtype, wanted: torch.dtype) -> str | None:
    if given.is_floating_point and not (wanted.is_floating_point or wanted is torch.bool):
        return None  # XLA saturates, and Triton does not.
    if wanted in FLOAT8:
        return _TO_FLOAT8[wanted] if given in FLOATS else None
    if wanted in NARROW:
        rounds_twice = given not in FLOATS and given.itemsize > 1
        return None if rounds_twice else "{0}.to(tl.float32)"
    return f"{{0}}.to({TYPES[wanted][1]})"
