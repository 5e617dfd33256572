"""Writes a launch's values as the records that csrc/ffi/parameters.h reads."""

import ctypes
import operator
import struct
from typing import Any, NamedTuple

from torch_xla_triton.kernel.signature import HAS_TF32_DESCRIPTORS, POINTER_BYTES, Leaf

_SCALAR, _POINTER, _TENSOR_MAP = range(3)
# From Triton's numbers for TMA element types to CUtensorMapDataType, where the two differ.
_DRIVER_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}
_TF32_ELEMENT_TYPE = 11


class Address(NamedTuple):
    buffer: int
    byte_offset: int


class DescriptorFields(NamedTuple):
    """A host tensor descriptor without its tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nan_padding: bool
    round_to_tf32: bool

    @staticmethod
    def of(descriptor: Any) -> "DescriptorFields":
        return DescriptorFields(
            tuple(map(operator.index, descriptor.shape)),
            tuple(map(operator.index, descriptor.strides)),
            descriptor.padding == "nan",
            getattr(descriptor, "round_f32_to_tf32", False),
        )


def scalar_bits(type: str, value: Any) -> int:
    """What Triton's own launcher would pass, as a signed 64-bit word."""
    if type[0] in "iu":
        number = operator.index(value)
        width = max(8, int(type[1:]))
        if type[0] == "i" and not -(1 << width - 1) <= number < 1 << width - 1:
            raise OverflowError(f"{number} does not fit")
        return ctypes.c_int64(number).value
    if type == "fp64":
        data = struct.pack("<d", value)
    elif type == "fp16":
        data = struct.pack("<e", value)
    else:
        # Triton cuts a bf16 off an fp32, without rounding.
        data = bytes(ctypes.c_float(value))[2 if type == "bf16" else 0 :]
    return int.from_bytes(data, "little", signed=True)


def scalar_record(size: int, bits: int) -> list[int]:
    return [_SCALAR, size, bits]


def pointer_record(address: Address | None) -> list[int]:
    return scalar_record(POINTER_BYTES, 0) if address is None else [_POINTER, *address]


def read_record(words: list[int]) -> Address | int:
    """Where a pointer's record points, or the bits in a scalar's."""
    kind, first, second = words
    assert kind in (_SCALAR, _POINTER)
    return Address(first, second) if kind == _POINTER else second


def descriptor_records(leaf: Leaf, address: Address, fields: DescriptorFields) -> list[int]:
    shape = list(fields.shape)
    scalars = [*shape, *fields.strides]
    if leaf.tma is None:
        flags = [fields.nan_padding, fields.round_to_tf32][: 1 + HAS_TF32_DESCRIPTORS]
        words = pointer_record(address)
        scalars = [*scalars, *map(int, flags), *scalars]
    else:
        shape[-1] *= 2 if leaf.tma["fp4_padded"] else 1
        element_type = _TF32_ELEMENT_TYPE if fields.round_to_tf32 else leaf.tma["elem_type"]
        element_type = _DRIVER_ELEMENT_TYPES.get(element_type, element_type)
        words = [_TENSOR_MAP, *address, element_type, leaf.tma["swizzle"]]
        words += [int(fields.nan_padding), len(shape)]
        for axis in reversed(range(len(shape))):
            byte_stride = fields.strides[axis] * leaf.tma["elem_size"]
            words += [shape[axis], byte_stride, leaf.tma["block_size"][axis]]
    for size, value in zip(leaf.sizes[1:], scalars, strict=True):
        words += scalar_record(size, value)
    return words
