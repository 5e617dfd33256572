"""A tensor with padding, which knows where its real elements are. See Note [Buckets].

Each dimension is a tuple of *factors*, the outermost first. A *plain* one has a single factor, and
its real positions come first. But `[4, n] -> [4 * n]` moves nothing, so that dimension has the
factors `(4, n)`, and padding after each of its four runs.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_xla_triton.compile.buckets.sizes import (
    Extent,
    NoRule,
    Size,
    capacity,
    check_int32,
    iota,
    number,
    require,
    scope,
)
from torch_xla_triton.xla import checks

Dim = tuple[Extent, ...]


def merged(factors: Iterable[Extent]) -> Dim:
    """One dimension of these factors. A fixed factor adds no gaps to the one before it."""
    dim: list[Extent] = []
    for factor in factors:
        if dim and not isinstance(factor, Size):
            dim[-1] *= factor
        elif dim == [1]:
            dim[-1] = factor
        else:
            dim.append(factor)
    return tuple(dim) or (1,)


def size_of(dim: Dim) -> Extent:
    return functools.reduce(operator.mul, dim)


def capacity_of(dim: Dim) -> int:
    return math.prod(map(capacity, dim))


def has_padding(dim: Dim) -> bool:
    return isinstance(dim[-1], Size)


def _coordinates(dim: Dim) -> list[torch.Tensor]:
    """Each position's index in each factor."""
    shape = [capacity(factor) for factor in dim]
    return [
        along(iota(count), axis, len(dim)).expand(shape).reshape(-1)
        for axis, count in enumerate(shape)
    ]


def is_real(dim: Dim) -> torch.Tensor:
    """A vector of booleans."""

    def make() -> torch.Tensor:
        pairs = zip(_coordinates(dim), dim, strict=True)
        return functools.reduce(operator.and_, (index < number(size) for index, size in pairs))

    return scope().once(("is_real", dim), make)


def true_positions(dim: Dim) -> torch.Tensor:
    """A vector of the index that each real position has in the unpadded tensor."""
    check_int32(capacity_of(dim))
    positions, *rest = _coordinates(dim)
    for index, factor in zip(rest, dim[1:], strict=True):
        positions = positions * number(factor) + index
    return positions


def padded_positions(dim: Dim, true: torch.Tensor) -> torch.Tensor:
    """The inverse of `true_positions`. Any other index gives some position within the capacity."""
    check_int32(capacity_of(dim))
    positions, stride = torch.zeros_like(true), 1
    true = true.clamp(min=0)
    for factor in reversed(dim[1:]):
        size = number(factor).clamp(min=1)
        outer = torch.div(true, size, rounding_mode="trunc")
        positions, true = positions + (true - outer * size) * stride, outer
        stride *= capacity(factor)
    return positions + true.clamp(max=capacity(dim[0]) - 1) * stride


def along(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    """`vector`, shaped to broadcast along one axis of a tensor."""
    return vector.view([-1 if each == axis % rank else 1 for each in range(rank)])


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """With each dimension cut short, or extended by zeros."""
    if not (tensor.numel() and all(shape)):
        return tensor.new_zeros(shape)
    for axis, size in enumerate(shape):
        if tensor.shape[axis] > size:
            tensor = tensor.narrow(axis, 0, size)
    widths = [size - own for size, own in zip(shape, tensor.shape, strict=True)]
    if not any(widths):
        return tensor
    return torch.constant_pad_nd(tensor, [n for width in reversed(widths) for n in (0, width)])


class Padded:
    """`tensor` has the capacities of `dims`. With `is_zeroed`, all of its padding is zero.

    Every XLA tensor that a rule is given is one of these, even if it has no padding. `axes` are
    numbers of dimensions, which may be negative. None stands for all.
    """

    def __init__(self, tensor: torch.Tensor, dims: Iterable[Dim], is_zeroed: bool = False) -> None:
        self.tensor, self.dims, self.is_zeroed = tensor, tuple(dims), is_zeroed
        assert tensor.shape == tuple(map(capacity_of, self.dims)), (tensor.shape, self.dims)

    @staticmethod
    def of(tensor: torch.Tensor, shape: Iterable[Extent] | None = None) -> "Padded":
        """A tensor with plain dimensions, whose real elements fill the true `shape`."""
        sizes = list(tensor.shape if shape is None else shape)
        for own, size in zip(tensor.shape, sizes, strict=True):
            if isinstance(size, Size) and own < size.capacity:
                require(operator.le, size, own)
            elif own < capacity(size):
                raise NoRule("a result that is too short")
        return Padded(resized(tensor, list(map(capacity, sizes))), [(size,) for size in sizes])

    @property
    def shape(self) -> tuple[Extent, ...]:
        """The true sizes."""
        return tuple(map(size_of, self.dims))

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def axes(self, axes: Iterable[int] | None = None) -> list[int]:
        """With none negative. A tensor with no dimensions has none."""
        if axes is None or not self.rank:
            return list(range(self.rank))
        return sorted({axis % self.rank for axis in axes})

    def padded_axes(self, axes: Iterable[int] | None = None) -> list[int]:
        return [axis for axis in self.axes(axes) if has_padding(self.dims[axis])]

    def count(self, axes: Iterable[int] | None = None) -> Extent:
        """The product of the true sizes."""
        return size_of((1, *(size_of(self.dims[axis]) for axis in self.axes(axes))))

    def like(self, tensor: torch.Tensor, is_zeroed: bool = False) -> "Padded":
        """Another tensor whose real elements are in the same places."""
        return Padded(tensor, self.dims, is_zeroed)

    def is_real(self, axes: Iterable[int] | None = None) -> torch.Tensor:
        """Booleans that broadcast to the tensor. One of `axes` must have padding."""
        dims = tuple((axis, self.dims[axis]) for axis in self.padded_axes(axes))

        def make() -> torch.Tensor:
            masks = (along(is_real(dim), axis, self.rank) for axis, dim in dims)
            return functools.reduce(operator.and_, masks)

        return scope().once(("mask", dims, self.rank), make)

    def true_positions(self, axis: int) -> torch.Tensor:
        """int32 indices that broadcast to the tensor."""
        return along(true_positions(self.dims[axis]), axis, self.rank)

    def filled(self, value: Any, axes: Iterable[int] | None = None) -> "Padded":
        """With `value` wherever a position along one of `axes` is padding."""
        padded = self.padded_axes(axes)
        if not padded or (self.is_zeroed and value == 0):
            return self
        filler = torch.full((), value, dtype=self.dtype, device=self.tensor.device)
        tensor = torch.where(self.is_real(padded), self.tensor, filler)
        return self.like(tensor, is_zeroed=value == 0 and padded == self.padded_axes())

    def arranged(self, axis: int, dim: Dim) -> "Padded":
        """With the real positions of one axis where `dim`, of the same true size, has them."""
        own = self.dims[axis]
        if own == dim:
            return self
        if size_of(own) != size_of(dim):
            require(operator.eq, size_of(own), size_of(dim))
        dims = self.dims_with(axis, dim)
        if len(own) == len(dim) == 1:
            tensor = resized(self.tensor, list(map(capacity_of, dims)))
            return Padded(tensor, dims, self.is_zeroed or not self.padded_axes())
        return self.taken(axis, true_positions(dim), dim)

    def taken(self, axis: int, positions: torch.Tensor, dim: Dim) -> "Padded":
        """With the elements at these true `positions` along an axis, which becomes `dim`."""
        sources = padded_positions(self.dims[axis], positions)
        with checks.off():
            return Padded(self.tensor.index_select(axis, sources), self.dims_with(axis, dim))

    def dims_with(self, axis: int, dim: Dim) -> list[Dim]:
        dims = list(self.dims)
        dims[axis] = dim
        return dims

    def broadcast_to(self, dims: Sequence[Dim]) -> "Padded":
        """Arranged like the last of `dims`, except where its size is 1."""
        for axis in range(-self.rank, 0):
            if self.dims[axis] != (1,):
                self = self.arranged(axis, dims[axis])
        return self

    def plain(self, axes: Iterable[int] | None = None) -> "Padded":
        """With the real positions first, along each of `axes`."""
        for axis in self.axes(axes):
            self = self.arranged(axis, (size_of(self.dims[axis]),))
        return self

    def flat(self) -> "Padded":
        """With one dimension. It moves nothing, so `flat().plain()` is the true memory."""
        dim = merged(factor for dim in self.dims for factor in dim)
        if capacity_of(dim) != self.tensor.numel():
            raise NoRule("sizes whose capacities do not multiply")
        return Padded(self.tensor.reshape(-1), [dim], self.is_zeroed)

    def unflattened(self, dims: Sequence[Dim]) -> "Padded":
        """The real elements, in row-major order, as a tensor of other dimensions."""
        # Last dimensions that stay as they are move as whole rows.
        kept = 0
        while kept < min(self.rank, len(dims)) and self.dims[-1 - kept] == dims[-1 - kept]:
            kept += 1
        old, new = (
            merged(factor for dim in each[: len(each) - kept] for factor in dim)
            for each in (self.dims, dims)
        )
        row = self.dims[self.rank - kept :]
        tensor = self.tensor.reshape(list(map(capacity_of, (old, *row))))
        moved = Padded(tensor, (old, *row), self.is_zeroed).arranged(0, new)
        return Padded(moved.tensor.reshape(list(map(capacity_of, dims))), dims, moved.is_zeroed)


def common_dim(dims: Sequence[Dim]) -> Dim:
    """One of several with the same true size, chosen so that the others move least."""
    return max(dims, key=lambda dim: (not has_padding(dim), len(dim)))


def broadcast_dims(tensors: Sequence[Padded]) -> list[Dim]:
    rank = max((tensor.rank for tensor in tensors), default=0)
    return [
        common_dim(
            [t.dims[axis] for t in tensors if t.rank >= -axis and t.dims[axis] != (1,)] or [(1,)]
        )
        for axis in range(-rank, 0)
    ]
