"""Operators that change a tensor's dimensions, and leave its elements in their order."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.compile.buckets.padded import Dim, Padded, capacity_of, merged, size_of
from torch_xla_triton.compile.buckets.sizes import (
    Extent,
    NoRule,
    Size,
    capacity,
    number,
    require,
    scope,
)
from torch_xla_triton.compile.buckets.steps import result_shape, rule


def _symbols(size: Extent) -> set[Any]:
    return size.expr.free_symbols if isinstance(size, Size) else set()


def _seem_equal(first: Extent, second: Extent) -> bool:
    """Dynamo's guards may have made them so, as `n` is `4 * (n // 4)` if it splits into fours."""
    return first == second or (
        _symbols(first) == _symbols(second) and scope().are_equal_now(first, second)
    )


def _regrouped(x: Padded, shape: Sequence[Extent]) -> list[Dim] | None:
    """The dimensions of `shape` that need no element moved, if there are such."""
    waiting = list(merged(factor for dim in x.dims for factor in dim))
    dims, assumed = [], []
    for size in shape:
        factors: list[Extent] = []
        room = capacity(size)
        while room > 1 and waiting:
            factor = waiting.pop(0)
            if room % capacity(factor):
                # Its inner part goes to the next dimension.
                rest, remainder = divmod(capacity(factor), room)
                if remainder or capacity(factor // rest) != room:
                    return None
                factor, whole = factor // rest, factor
                if factor * rest != whole:
                    if factors or factor != size:
                        return None
                    assumed.append((factor * rest, whole))
                waiting.insert(0, rest)
            factors.append(factor)
            room //= capacity(factor)
        dims.append(dim := merged(factors))
        if capacity_of(dim) != capacity(size):
            return None
        assumed.append((size_of(dim), size))
    if waiting not in ([], [1]) or not all(_seem_equal(*pair) for pair in assumed):
        return None
    for first, second in assumed:
        if first != second:
            require(operator.eq, first, second)
    return dims


def reshaped(x: Padded, shape: Sequence[Extent]) -> Padded:
    if not x.tensor.numel():
        return Padded.of(x.tensor.reshape(list(map(capacity, shape))), shape)
    dims = _regrouped(x, shape)
    if dims is None:
        return x.unflattened([(size,) for size in shape])
    return Padded(x.tensor.reshape(list(map(capacity_of, dims))), dims, x.is_zeroed)


@rule(
    """_reshape_alias _unsafe_view squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim
    squeeze_copy.dims view view_copy"""
)
def _view(op: Any, x: Padded, *args: Any) -> Padded:
    shape = result_shape()
    if "squeeze" not in op.name():
        return reshaped(x, shape)
    # This keeps the factors of the other dimensions apart.
    kept = [dim for dim in x.dims if dim != (1,)]
    if len(kept) != sum(size != 1 for size in shape):
        return reshaped(x, shape)
    dims = [(1,) if size == 1 else kept.pop(0) for size in shape]
    return Padded(x.tensor.reshape(list(map(capacity_of, dims))), dims, x.is_zeroed)


def unsqueezed(x: Padded, axis: int) -> Padded:
    dims = list(x.dims)
    dims.insert(axis % (x.rank + 1), (1,))
    return Padded(x.tensor.unsqueeze(axis), dims, x.is_zeroed)


@rule("unsqueeze unsqueeze_copy")
def _unsqueeze(op: Any, x: Padded, dim: int) -> Padded:
    return unsqueezed(x, dim)


def permuted(x: Padded, order: Sequence[int]) -> Padded:
    return Padded(x.tensor.permute(list(order)), [x.dims[axis] for axis in order], x.is_zeroed)


@rule("permute permute_copy")
def _permute(op: Any, x: Padded, dims: Sequence[int]) -> Padded:
    return permuted(x, dims)


@rule("t t_copy transpose.int transpose_copy.int")
def _transpose(op: Any, x: Padded, first: int = 0, second: int = -1) -> Padded:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return permuted(x, order)


@rule("expand expand_copy")
def _expand(op: Any, x: Padded, *args: Any, **options: Any) -> Padded:
    shape = result_shape()
    own = [(1,)] * (len(shape) - x.rank) + list(x.dims)
    dims = [(size,) if dim == (1,) else dim for dim, size in zip(own, shape, strict=True)]
    adds_padding = any(
        isinstance(n, Size) for n, dim in zip(shape, own, strict=True) if dim == (1,)
    )
    tensor = x.tensor.expand(list(map(capacity_of, dims)))
    return Padded(tensor, dims, x.is_zeroed and not adds_padding)


@rule("repeat")
def _repeat(op: Any, x: Padded, repeats: Sequence[Extent]) -> Padded:
    own = [(1,)] * (len(repeats) - x.rank) + list(x.dims)
    dims = [merged((count, *dim)) for count, dim in zip(repeats, own, strict=True)]
    return Padded(op(x.tensor, list(map(capacity, repeats))), dims)


@rule("view.dtype view_as_complex view_as_real _conj")
def _retype(op: Any, x: Padded, *args: Any) -> Padded:
    tensor = op(x.tensor, *args)
    if tensor.shape == x.tensor.shape:
        return x.like(tensor)
    kept = x.dims if tensor.dim() > x.rank else x.dims[:-1]
    if x.padded_axes(range(len(kept), x.rank)):
        raise NoRule("elements of another width, along a size that changes")
    return Padded(tensor, [*kept, *((size,) for size in tensor.shape[len(kept) :])])


@rule("glu")
def _glu(op: Any, x: Padded, dim: int = -1) -> Padded:
    if x.padded_axes([dim]):
        raise NoRule("halves of a size that changes")
    tensor = op(x.tensor, dim)
    return Padded(tensor, x.dims_with(dim, (tensor.shape[dim],)))


@rule("glu_backward")
def _glu_backward(op: Any, grad: Padded, x: Padded, dim: int) -> Padded:
    if x.padded_axes([dim]):
        raise NoRule("halves of a size that changes")
    grad = grad.broadcast_to(x.dims_with(dim, grad.dims[dim]))
    return x.like(op(grad.tensor, x.tensor, dim))


@rule("tril triu")
def _triangle(op: Any, x: Padded, diagonal: Extent = 0) -> Padded:
    distance = x.true_positions(-1) - x.true_positions(-2)
    limit = number(diagonal) if isinstance(diagonal, Size) else diagonal
    is_kept = distance <= limit if op is torch.ops.aten.tril.default else distance >= limit
    return x.like(torch.where(is_kept, x.tensor, x.tensor.new_zeros(())), x.is_zeroed)
