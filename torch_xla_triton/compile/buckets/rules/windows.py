"""Convolutions and pooling. Beyond the true edge goes what the operator itself pads with."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_xla_triton.compile.buckets.padded import Padded, capacity_of, merged, resized
from torch_xla_triton.compile.buckets.rules.reductions import lowest
from torch_xla_triton.compile.buckets.sizes import NoRule, Size, capacity, iota, number
from torch_xla_triton.compile.buckets.steps import named, result_shape, rule, varies
from torch_xla_triton.ops.library import wide

_aten = torch.ops.aten


def image(x: Padded, sides: int, value: Any) -> Padded:
    """With `value` beyond the true ends of its last dimensions."""
    return x.plain(range(-sides, 0)).filled(value, range(-sides, 0))


def pooled(tensor: torch.Tensor, x: Padded, sides: int, position: int | None = None) -> Padded:
    """The current step's result, which has the dimensions of `x` before its sides."""
    shape = result_shape(position)
    leading = tensor.shape[:-sides]
    own = Padded.of(tensor, [*leading, *shape[-sides:]])
    return Padded(own.tensor, [*x.dims[:-sides], *own.dims[-sides:]])


def _shape_of(op: Any, x: torch.Tensor, *args: Any) -> torch.Size:
    result = op(torch.empty(x.shape, device="meta"), *args)
    return (result if isinstance(result, torch.Tensor) else result[0]).shape


def gradient(grad: Padded, x: Padded, sides: int, shape: Sequence[int]) -> torch.Tensor:
    """For the result of `shape` that the padded `x` gives, with zeros beyond the true sides."""
    for axis in range(x.rank - sides):
        grad = grad.arranged(axis, x.dims[axis])
    return resized(image(grad, sides, 0).tensor, shape)


def _check(x: Padded, weight: Padded) -> None:
    if weight.padded_axes() or x.padded_axes([1]):
        raise NoRule("a weight whose size changes")


@rule("convolution", zeroed=[0])
def _convolution(op: Any, x: Padded, weight: Padded, bias: Padded | None, *args: Any) -> Padded:
    _check(x, weight)
    x = image(x, x.rank - 2, 0)
    result = op(x.tensor, weight.tensor, None if bias is None else bias.tensor, *args)
    own = Padded.of(result, [len(result), *result_shape()[1:]])
    return Padded(own.tensor, own.dims_with(0, x.dims[0]))


@rule("convolution_backward", zeroed=[0, 1])
def _convolution_backward(
    op: Any, grad: Padded, x: Padded, weight: Padded, bias_shape: Any, *args: Any
) -> list[Any]:
    _check(x, weight)
    *geometry, wanted = args
    x = x.plain(range(2, x.rank)).filled(0)
    grad = grad.arranged(0, x.dims[0]).plain(range(2, x.rank)).filled(0)
    kernel = torch.empty(weight.tensor.shape, device="meta")
    grads = resized(grad.tensor, _shape_of(_aten.convolution, x.tensor, kernel, None, *geometry))
    own, *others = op(grads, x.tensor, weight.tensor, bias_shape, *args)
    results = x.like(own) if wanted[0] else None, *others
    return [
        result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)
    ]


def _sides(op: Any) -> int:
    return 3 if "3d" in op.name() else 2


def _real_shares(op: Any, x: Padded, sides: int, given: dict[str, Any]) -> torch.Tensor | None:
    """How much of what each window divides by is real, if that may be less than all."""
    if not x.padded_axes(range(-sides, 0)):
        return None
    if given["divisor_override"] is not None or (given["ceil_mode"] and given["count_include_pad"]):
        raise NoRule("its divisor")
    if given["count_include_pad"] or not (given["ceil_mode"] or any(given["padding"])):
        return None
    dims = [(1,), (1,), *x.dims[-sides:]]
    ones = Padded(wide(x.tensor.new_ones(list(map(capacity_of, dims)))), dims)
    shares = op(ones.filled(0).tensor, **given)[0, 0]
    return torch.where(shares > 0, shares, 1)


@rule("avg_pool2d avg_pool3d")
def _average_pool(op: Any, *args: Any, **kwargs: Any) -> Padded:
    given, sides = named(op, args, kwargs), _sides(op)
    x = image(given.pop("self"), sides, 0)
    result = op(x.tensor, **given)
    if (shares := _real_shares(op, x, sides, given)) is not None:
        result = (result / shares).to(x.dtype)
    return pooled(result, x, sides)


@rule("avg_pool2d_backward avg_pool3d_backward")
def _average_pool_backward(op: Any, *args: Any, **kwargs: Any) -> Padded:
    given, sides = named(op, args, kwargs), _sides(op)
    forward = _aten.avg_pool3d if sides == 3 else _aten.avg_pool2d
    grad, x = given.pop("grad_output"), given.pop("self").plain(range(-sides, 0))
    shape = forward(torch.empty(x.tensor.shape, device="meta"), **given).shape
    grads = gradient(grad, x, sides, shape)
    if (shares := _real_shares(forward, x, sides, given)) is not None:
        grads = (grads / shares).to(grad.dtype)
    return x.like(op(grads, x.tensor, **given))


def _renumbered(places: torch.Tensor, old: Sequence[Any], new: Sequence[Any]) -> torch.Tensor:
    """Row-major positions in an image, from those in one with other sides."""
    result, stride = torch.zeros_like(places), number(1)
    for before, after in zip(reversed(old[1:]), reversed(new[1:]), strict=True):
        outer = torch.div(places, number(before), rounding_mode="trunc")
        result = result + (places - outer * number(before)) * stride
        places, stride = outer, number(after) * stride
    return result + places * stride


@rule("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(op: Any, x: Padded, *args: Any) -> list[Padded]:
    """Of equal elements the first is chosen, which is never padding."""
    sides = _sides(op)
    x = image(x, sides, lowest(x.dtype))
    values, places = op(x.tensor, *args)
    places = _renumbered(places, x.tensor.shape[-sides:], x.shape[-sides:])
    return [pooled(values, x, sides, 0), pooled(places, x, sides, 1)]


@rule("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _max_pool_backward(op: Any, grad: Padded, x: Padded, *args: Any) -> Padded:
    *geometry, places = args
    sides = _sides(op)
    x = x.plain(range(-sides, 0))
    forward = _aten.max_pool3d_with_indices if sides == 3 else _aten.max_pool2d_with_indices
    shape = _shape_of(forward, x.tensor, *geometry)
    places = places.like(_renumbered(places.tensor, x.shape[-sides:], x.tensor.shape[-sides:]))
    grads, indices = (gradient(each, x, sides, shape) for each in (grad, places.filled(0)))
    return x.like(op(grads, x.tensor, *geometry, indices))


def _bins(size: Any, count: Any, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Whether each bin of adaptive pooling has each position, and how many it has."""
    bins, length, parts = iota(capacity(count))[:, None], number(size), number(count)
    first = torch.div(bins * length, parts, rounding_mode="trunc")
    end = torch.div((bins + 1) * length + parts - 1, parts, rounding_mode="trunc")
    positions = iota(capacity(size))
    return (positions >= first) & (positions < end) & (bins < parts), (end - first).to(dtype)


def _rebinned(x: Padded, shape: Sequence[Any], is_backward: bool) -> Padded:
    """Along one side after another."""
    dtype, x = x.dtype, x.like(wide(x.tensor))
    for axis in range(-len(shape), 0):
        x, new = x.plain([axis]), shape[axis]
        size, count = (new, x.shape[axis]) if is_backward else (x.shape[axis], new)
        is_inside, counts = _bins(size, count, x.dtype)
        values = x.tensor.movedim(axis, -1)
        values = values[..., None] if is_backward else values[..., None, :]
        sums = torch.where(is_inside, values / counts, 0).sum(-2 if is_backward else -1)
        x = Padded(sums.movedim(-1, axis), x.dims_with(axis, (new,)))
    return x.like(x.tensor.to(dtype))


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(op: Any, x: Padded, shape: Sequence[Any]) -> Padded:
    if varies([*shape, *x.shape[-len(shape) :]]):
        return _rebinned(x, shape, is_backward=False)
    return pooled(op(x.tensor, shape), x, len(shape))


@rule("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_average_backward(op: Any, grad: Padded, x: Padded) -> Padded:
    sides = _sides(op)
    if varies([*grad.shape[-sides:], *x.shape[-sides:]]):
        return _rebinned(grad, x.shape[-sides:], is_backward=True)
    grad = grad.broadcast_to([*x.dims[:-sides], *grad.dims[-sides:]])
    return x.like(op(grad.tensor, x.tensor))


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(op: Any, x: Padded, shape: Sequence[Any]) -> list[Padded]:
    sides = len(shape)
    if not varies([*shape, *x.shape[-sides:]]):
        return [pooled(each, x, sides, i) for i, each in enumerate(op(x.tensor, shape))]
    if any(size != 1 for size in shape):
        raise NoRule("bins whose sizes change")
    x = image(x, sides, lowest(x.dtype))
    values, places = op(x.tensor, shape)
    places = _renumbered(places, x.tensor.shape[-sides:], x.shape[-sides:])
    return [pooled(values, x, sides, 0), pooled(places, x, sides, 1)]


@rule("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def _adaptive_max_backward(op: Any, grad: Padded, x: Padded, places: Padded) -> Padded:
    sides = _sides(op)
    x = x.plain(range(-sides, 0))
    places = places.like(_renumbered(places.tensor, x.shape[-sides:], x.tensor.shape[-sides:]))
    shape = [*x.tensor.shape[:-sides], *map(capacity, grad.shape[-sides:])]
    grads, indices = (gradient(each, x, sides, shape) for each in (grad, places.filled(0)))
    return x.like(op(grads, x.tensor, indices))


def _windows_of(sides: Sequence[Any], *geometry: Sequence[int]) -> list[Any]:
    """How many there are along each side."""
    return [
        (side + 2 * padding - dilation * (width - 1) - 1) // stride + 1
        for side, width, dilation, padding, stride in zip(sides, *geometry, strict=True)
    ]


@rule("im2col")
def _to_columns(op: Any, x: Padded, *geometry: Sequence[int]) -> Padded:
    x = image(x, 2, 0)
    channels = merged((*x.dims[-3], math.prod(geometry[0])))
    places = merged(_windows_of(x.shape[-2:], *geometry))
    return Padded(op(x.tensor, *geometry), [*x.dims[:-3], channels, places])


@rule("col2im")
def _from_columns(op: Any, x: Padded, sides: Sequence[Any], *geometry: Sequence[int]) -> Any:
    x = x.plain(range(x.rank - 1)).arranged(-1, merged(_windows_of(sides, *geometry)))
    return op(x.filled(0, [-1]).tensor, list(map(capacity, sides)), *geometry)


@rule(
    """_upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward channel_shuffle"""
)
def _each_image(op: Any, x: Padded, *args: Any) -> Padded:
    """Only the number of images may change."""
    if x.padded_axes(range(1, x.rank)) or varies(result_shape()[1:]):
        raise NoRule("images whose sizes change")
    result = op(x.tensor, *tree_map_only(Size, capacity, args))
    return Padded(result, [x.dims[0], *((size,) for size in result.shape[1:])])
