"""Inside the kernels: what the functions of printing.py call."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


class Array(NamedTuple):
    """A row-major tensor with at least one dimension.

    Its numbers are negated. Triton makes a constant of a 1, and loses it in so deep a tuple.
    """

    start: torch.Tensor
    minus_shape: tuple[int, ...]
    minus_strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "Array":
        shape = tuple(tensor.shape) or (1,)
        strides = (-math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return Array(tensor.contiguous().view(-1), tuple(-size for size in shape), tuple(strides))


@triton.jit
def _locate(
    array: tl.tuple, indices: tl.tuple, MAY_BE_NEGATIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers, and which are within the array. A tile can reach past the sequence's end."""
    pointers, is_inside = array.start, tl.full([], True, tl.int1)
    for dim in tl.static_range(len(indices)):
        index, size = indices[dim], -array.minus_shape[dim]
        if MAY_BE_NEGATIVE >> dim & 1:
            index = tl.where(index < 0, index + size, index)
            is_inside &= index >= 0
        is_inside &= index < size
        if dim == len(indices) - 1:
            pointers += index
        else:
            pointers += index.to(tl.int64) * -array.minus_strides[dim]
    return pointers, is_inside


@triton.jit
def load(array: tl.tuple, indices: tl.tuple, MAY_BE_NEGATIVE: tl.constexpr) -> tl.tensor:
    """`MAY_BE_NEGATIVE` has a bit for each index."""
    pointers, is_inside = _locate(array, indices, MAY_BE_NEGATIVE)
    return tl.load(pointers, is_inside, 0)


@triton.jit
def add(
    array: tl.tuple,
    indices: tl.tuple,
    MAY_BE_NEGATIVE: tl.constexpr,
    values: tl.tensor,
    is_shown: tl.tensor,
) -> None:
    """The gradient of `load`. Values that share an element along a whole axis are summed first."""
    pointers, is_inside = _locate(array, indices, MAY_BE_NEGATIVE)
    pointers += tl.zeros([1, 1], tl.int32)
    values = tl.where(is_shown, values, 0.0)
    for axis in tl.static_range(2):
        if pointers.shape[axis] == 1:
            values = tl.sum(values, axis, keep_dims=True)
    tl.atomic_add(pointers, values, is_inside & (values != 0), sem="relaxed")


@triton.jit
def _has_wrong_sign(remainder: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return (remainder != 0) & ((remainder < 0) != (divisor < 0))


@triton.jit
def like_divisor(remainder: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Python's remainder, from C's."""
    return tl.where(_has_wrong_sign(remainder, divisor), remainder + divisor, remainder)


@triton.jit
def floor_divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    quotient = dividend // divisor
    return quotient - _has_wrong_sign(dividend % divisor, divisor).to(quotient.dtype)


@triton.jit
def floor_divide_floats(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The rounded quotient could be a whole number that the true one does not reach."""
    remainder = libdevice.fmod(dividend, divisor)
    quotient = libdevice.rint(libdevice.div_rn(dividend - remainder, divisor))
    return quotient - _has_wrong_sign(remainder, divisor).to(quotient.dtype)
