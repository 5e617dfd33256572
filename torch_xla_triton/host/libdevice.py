"""NumPy equivalents of the functions in NVIDIA's libdevice, by symbol."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial, reduce
from statistics import NormalDist

import numpy as np

from torch_xla_triton.host.formats import float_to_integer, round_to, unsigned

Function = Callable[..., np.ndarray]


def fused_multiply_add(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """`x * y + z`, rounded once."""
    if z.itemsize == 8:
        return np.vectorize(_exact_multiply_add, otypes=[np.float64])(x, y, z)
    product, addend = x.astype(np.float64) * y.astype(np.float64), z.astype(np.float64)
    total = product + addend
    addend_part = total - product
    error = (product - (total - addend_part)) + (addend - addend_part)
    # An inexact sum is moved to its odd neighbour, so that narrowing it meets no false tie.
    moves = (np.abs(error) > 0) & (unsigned(total) % 2 == 0)
    return round_to(np.where(moves, np.nextafter(total, error * np.inf), total), z.dtype)


def _exact_multiply_add(x: float, y: float, z: float) -> float:
    try:
        return float(Fraction(x) * Fraction(y) + Fraction(z))
    except (OverflowError, ValueError):
        return x * y + z


def multiply_high(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The upper half of the double-width product."""
    wide = object if x.itemsize == 8 else f"{x.dtype.kind}8"
    return ((x.astype(wide) * y.astype(wide)) >> 8 * x.itemsize).astype(x.dtype)


def _each(function: Callable[..., float], on_error: Callable[..., float] | None = None) -> Function:
    """Vectorizes a function from `math`, which raises where C returns NaN or infinity."""

    def total(*arguments: float) -> float:
        try:
            return function(*arguments)
        except (OverflowError, ValueError):
            return on_error(*arguments) if on_error else math.nan

    return np.vectorize(total, otypes=[np.float64])


def _inverse_erf(y: float) -> float:
    if abs(y) == 1:
        return y * math.inf
    x = -NormalDist().inv_cdf((1 - abs(y)) / 2) / math.sqrt(2)
    if abs(y) < 0.5:  # `1 - y` lost the low digits: one Newton step restores them.
        x -= (math.erf(x) - abs(y)) * math.sqrt(math.pi) / 2 * math.exp(x * x)
    return math.copysign(x, y)


def _round_half_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _sin_pi(x: np.ndarray) -> np.ndarray:
    whole = np.rint(x)
    return np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2))


def _norm(*sides: np.ndarray) -> np.ndarray:
    return reduce(np.hypot, sides)


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    return 8 * x.itemsize - np.vectorize(lambda n: int(n).bit_length())(unsigned(x))


def _reverse_bits(x: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(np.ascontiguousarray(x.byteswap()).view(np.uint8))
    return np.packbits(bits, bitorder="little").view(x.dtype).reshape(x.shape)


def _first_set_bit(x: np.ndarray) -> np.ndarray:
    return np.where(x == 0, 0, np.bitwise_count(unsigned(x ^ (x - 1))))


_erfc = _each(math.erfc)

# Computed in float64. The symbol for float32 ends in "f", and may start with "fast_".
_REAL: dict[str, Function] = {
    **{
        name: getattr(np, name)
        for name in (
            *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2"),
            *("asinh", "acosh", "atanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
            *("sqrt", "cbrt", "hypot", "pow", "floor", "ceil", "trunc", "rint", "fabs", "fmod"),
            *("copysign", "ldexp"),
        )
    },
    "cospi": lambda x: _sin_pi(0.5 - np.abs(x) % 2),
    "cyl_bessel_i0": np.i0,
    "erf": _each(math.erf),
    "erfc": _erfc,
    "erfinv": _each(_inverse_erf),
    "exp10": lambda x: 10.0**x,
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "fdivide": np.divide,
    "lgamma": _each(math.lgamma, lambda x: math.inf),
    "llrint": lambda x: float_to_integer(np.rint(x), np.dtype(np.int64)),
    "llround": lambda x: float_to_integer(_round_half_away(x), np.dtype(np.int64)),
    "nearbyint": np.rint,
    "norm3d": _norm,
    "norm4d": _norm,
    "normcdf": lambda x: _erfc(-x / math.sqrt(2)) / 2,
    "powi": np.pow,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "remainder": _each(math.remainder),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "round": _round_half_away,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "sinpi": _sin_pi,
    "tgamma": _each(math.gamma, lambda x: math.copysign(math.inf, x) if x > -1 else math.nan),
}

# Computed in the arguments' own type.
_EXACT: dict[str, Function] = {
    symbol: function
    for symbols, function in (
        ("abs llabs", np.abs),
        ("brev brevll", _reverse_bits),
        ("clz clzll", _leading_zeros),
        ("ffs ffsll", _first_set_bit),
        ("popc popcll", lambda x: np.bitwise_count(unsigned(x))),
        ("mulhi mul64hi", multiply_high),
        ("umulhi umul64hi", lambda x, y: multiply_high(unsigned(x), unsigned(y))),
        ("finitef isfinited", np.isfinite),
        ("isinff isinfd", np.isinf),
        ("isnanf isnand", np.isnan),
        ("signbitf signbitd", np.signbit),
        ("nextafter nextafterf", np.nextafter),
        ("fma fmaf fma_rn fmaf_rn", fused_multiply_add),
        ("fadd_rn dadd_rn", np.add),
        ("fsub_rn dsub_rn", np.subtract),
        ("fmul_rn dmul_rn", np.multiply),
        ("fdiv_rn ddiv_rn", np.divide),
        ("frcp_rn drcp_rn", np.reciprocal),
        ("fsqrt_rn dsqrt_rn", np.sqrt),
        ("frsqrt_rn", lambda x: 1 / np.sqrt(x.astype(np.float64))),
        ("float_as_int float_as_uint double_as_longlong", unsigned),
        ("int_as_float uint_as_float", lambda x: x.view(np.float32)),
        ("longlong_as_double", lambda x: x.view(np.float64)),
        ("double2float_rn int2float_rn int2double_rn ll2float_rn ll2double_rn", np.asarray),
        ("uint2float_rn uint2double_rn ull2float_rn ull2double_rn", unsigned),
        ("double2float_rz", lambda x: round_to(x, np.dtype(np.float32), toward_zero=True)),
    )
    for symbol in symbols.split()
}

_TO_INTEGER = re.compile(r"(?:float|double)2(int|uint|ll|ull)_(r[nzdu])")
_INTEGERS = {"int": "i4", "uint": "u4", "ll": "i8", "ull": "u8"}
_ROUNDINGS: dict[str, Function] = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


def _in_float64(function: Function, *arguments: np.ndarray) -> np.ndarray:
    return function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in arguments))


@cache
def equivalent(symbol: str) -> Function | None:
    """The function for `symbol`, whose result is still to be cast to its type, if there is one."""
    if not symbol.startswith("__nv_"):
        return None
    name = symbol.removeprefix("__nv_")
    if name in _EXACT:
        return _EXACT[name]
    if match := _TO_INTEGER.fullmatch(name):
        integer, rounding = np.dtype(_INTEGERS[match[1]]), _ROUNDINGS[match[2]]
        return lambda x: float_to_integer(rounding(x), integer)
    name = name.removeprefix("fast_")
    function = _REAL.get(name) or _REAL.get(name.removesuffix("f"))
    return partial(_in_float64, function) if function else None
