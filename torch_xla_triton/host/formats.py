"""How Triton's element types are held in NumPy, and how a GPU converts between them.

As in Triton's IR, integers have no sign of their own: they are held as signed, and the
operations that are unsigned say so.
"""

from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl

_NUMPY_TYPES: dict[str, np.dtype] = {
    name: np.dtype(numpy_type)
    for name, numpy_type in {
        "int1": np.bool_,
        "int8": np.int8,
        "int16": np.int16,
        "int32": np.int32,
        "int64": np.int64,
        "fp8e4nv": ml_dtypes.float8_e4m3fn,
        "fp8e5": ml_dtypes.float8_e5m2,
        "fp8e4b15": np.int8,  # Only ever copied: its conversions are inline assembly.
        "bf16": ml_dtypes.bfloat16,
        "fp16": np.float16,
        "fp32": np.float32,
        "fp64": np.float64,
    }.items()
}
_NARROW_FLOATS = frozenset(_NUMPY_TYPES[name] for name in ("fp8e4nv", "fp8e5", "bf16", "fp16"))
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def numpy_type(triton_type: Any) -> np.dtype:
    """The NumPy type that holds the elements of a scalar, pointer or block type."""
    scalar = triton_type.scalar
    if isinstance(scalar, tl.pointer_type):
        return _UNSIGNED[8]
    return _NUMPY_TYPES[scalar.name.removeprefix("u")]


def unsigned(data: np.ndarray) -> np.ndarray:
    """The same bits, as unsigned integers."""
    return data.view(_UNSIGNED[data.itemsize])


def is_narrow_float(data: np.ndarray) -> bool:
    return data.dtype in _NARROW_FLOATS


def widen(data: np.ndarray) -> np.ndarray:
    """Floats of under 32 bits as float32, and anything else unchanged."""
    return data.astype(np.float32) if data.dtype in _NARROW_FLOATS else data


def round_to(data: np.ndarray, target: np.dtype, toward_zero: bool = False) -> np.ndarray:
    """Converts between floats: to nearest even by default, and saturating for 8 bits."""
    data = widen(data)
    if target.itemsize == 1:
        largest = float(ml_dtypes.finfo(target).max)
        data = np.clip(data, -largest, largest)
    if data.itemsize == 8 and target.itemsize < 4:
        # ml_dtypes goes through float32. An odd last bit keeps that from rounding twice.
        truncated = round_to(data, np.dtype(np.float32), toward_zero=True)
        data = (unsigned(truncated) | (truncated != data)).view(np.float32)
    rounded = data.astype(target)
    if toward_zero:
        rounded = (unsigned(rounded) - (np.abs(widen(rounded)) > np.abs(data))).view(target)
    return rounded


def float_to_integer(data: np.ndarray, target: np.dtype) -> np.ndarray:
    """Truncates and saturates, with NaN giving zero."""
    limits = np.iinfo(target)
    wide = widen(data).astype(np.float64)
    too_large = wide >= float(limits.max)
    in_range = np.where(too_large | np.isnan(wide), 0, np.maximum(wide, float(limits.min)))
    return np.where(too_large, target.type(limits.max), in_range.astype(target))


def truncate_to_tf32(data: np.ndarray) -> np.ndarray:
    """What tensor cores read of a float32: all but its last 13 bits."""
    return (unsigned(data) & np.uint32(0xFFFFE000)).view(np.float32)
