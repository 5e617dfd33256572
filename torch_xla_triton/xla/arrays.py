"""The arrays that a custom call takes and returns."""

import math
import os
from typing import Any, NamedTuple

import torch


class ElementType(NamedTuple):
    """A value of XLA's PrimitiveType."""

    name: str
    number: int


ELEMENT_TYPES = {
    torch.bool: ElementType("pred", 1),
    torch.int8: ElementType("s8", 2),
    torch.int16: ElementType("s16", 3),
    torch.int32: ElementType("s32", 4),
    torch.int64: ElementType("s64", 5),
    torch.uint8: ElementType("u8", 6),
    torch.uint16: ElementType("u16", 7),
    torch.uint32: ElementType("u32", 8),
    torch.uint64: ElementType("u64", 9),
    torch.float16: ElementType("f16", 10),
    torch.float32: ElementType("f32", 11),
    torch.float64: ElementType("f64", 12),
    torch.complex64: ElementType("c64", 15),
    torch.bfloat16: ElementType("bf16", 16),
    torch.complex128: ElementType("c128", 18),
    torch.float8_e5m2: ElementType("f8e5m2", 19),
    torch.float8_e4m3fn: ElementType("f8e4m3fn", 20),
    torch.float8_e5m2fnuz: ElementType("f8e5m2fnuz", 24),
    torch.float8_e4m3fnuz: ElementType("f8e4m3fnuz", 25),
}
DTYPES = {element.number: dtype for dtype, element in ELEMENT_TYPES.items()}
_UNSET = ("", "0", "false")
# Variables that make torch_xla hold a tensor in another type than its dtype says.
_RETYPING_VARIABLES = {
    "XLA_USE_BF16": (torch.bfloat16, torch.float32, torch.float64),
    "XLA_DOWNCAST_BF16": (torch.bfloat16, torch.float32, torch.float64),
    "XLA_USE_32BIT_LONG": (torch.int64, torch.uint64),
}


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Dimensions from the slowest in memory to the fastest. None is row-major.
    order: tuple[int, ...] | None = None

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def from_proto(shape: Any) -> "Array":
        order = tuple(shape.layout.minor_to_major)[::-1]
        return Array(tuple(shape.dimensions), DTYPES[shape.element_type], order)

    def to_proto(self) -> dict[str, Any]:
        order = range(len(self.shape)) if self.order is None else self.order
        return {
            "element_type": ELEMENT_TYPES[self.dtype].number,
            "dimensions": self.shape,
            "is_dynamic_dimension": [False] * len(self.shape),
            "layout": {"minor_to_major": order[::-1], "tail_padding_alignment": 1},
        }


def dtype_problem(dtype: torch.dtype) -> str | None:
    """Why a custom call cannot take a tensor of `dtype`, if it cannot."""
    if dtype not in ELEMENT_TYPES:
        return f"is {dtype}, which XLA does not carry"
    for variable, retyped in _RETYPING_VARIABLES.items():
        if dtype in retyped and os.environ.get(variable, "").strip().lower() not in _UNSET:
            return f"is {dtype}, but {variable} makes XLA hold it in another type: unset {variable}"
    return None
