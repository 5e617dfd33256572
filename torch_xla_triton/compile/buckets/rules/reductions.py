"""Operators that combine or order the elements along some dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.compile.buckets.padded import Dim, Padded, broadcast_dims
from torch_xla_triton.compile.buckets.rules.pointwise import elementwise
from torch_xla_triton.compile.buckets.rules.slices import sliced
from torch_xla_triton.compile.buckets.sizes import Extent, NoRule, computed, number, scope
from torch_xla_triton.compile.buckets.steps import named, rule, varies
from torch_xla_triton.ops.library import wide

_aten = torch.ops.aten


def _axes(x: Padded, dim: int | Sequence[int] | None) -> list[int]:
    """As PyTorch reads a reduction's `dim`."""
    return x.axes([dim] if isinstance(dim, int) else dim or None)


def _reduced_dims(x: Padded, axes: Sequence[int], keepdim: bool) -> list[Dim]:
    dims = enumerate(x.dims)
    return [(1,) if axis in axes else dim for axis, dim in dims if keepdim or axis not in axes]


def _each(results: Any, dims: Sequence[Dim]) -> Any:
    if isinstance(results, torch.Tensor):
        return Padded(results, dims)
    return [Padded(result, dims) for result in results]


def lowest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return False
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return True
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def _reduce(op: Any, given: dict[str, Any], neutral: Any) -> Any:
    x = given.pop("self")
    axes = _axes(x, given.get("dim"))
    results = op(x.filled(neutral, axes).tensor, **given)
    return _each(results, _reduced_dims(x, axes, given.get("keepdim", False)))


@rule("sum sum.dim_IntList nansum count_nonzero count_nonzero.dim_IntList")
def _sum(op: Any, *args: Any, **kwargs: Any) -> Any:
    return _reduce(op, named(op, args, kwargs), 0)


@rule("prod prod.dim_int")
def _product(op: Any, *args: Any, **kwargs: Any) -> Any:
    return _reduce(op, named(op, args, kwargs), 1)


@rule("all all.dim all.dims any any.dim any.dims")
def _all_or_any(op: Any, *args: Any, **kwargs: Any) -> Any:
    given = named(op, args, kwargs)
    if given.get("dim") == []:  # Unlike the others, these then reduce nothing.
        return given["self"].like(op(given["self"].tensor, []))
    return _reduce(op, given, op.overloadpacket is _aten.all)


@rule("amax amin max min")
def _extreme(op: Any, x: Padded, *args: Any, **kwargs: Any) -> Any:
    neutral = lowest if "max" in op.name() else highest
    return _reduce(op, named(op, (x, *args), kwargs), neutral(x.dtype))


@rule("argmax argmin max.dim min.dim")
def _place_of_extreme(op: Any, x: Padded, dim: int | None = None, keepdim: bool = False) -> Any:
    """Of equal elements the first is chosen, which is never padding."""
    if dim is not None:
        return _extreme(op, x.plain([dim]), dim, keepdim)
    place = _extreme(op, x.flat().plain(), 0, False).tensor
    return place.reshape([1] * x.rank * keepdim)


@rule("aminmax")
def _both_extremes(op: Any, x: Padded, *, dim: int | None = None, keepdim: bool = False) -> Any:
    return [_extreme(f.default, x, _axes(x, dim), keepdim) for f in (_aten.amin, _aten.amax)]


@rule("logsumexp")
def _logsumexp(op: Any, x: Padded, *args: Any, **kwargs: Any) -> Any:
    x = x.like(x.tensor.to(scope().example.dtype))
    return _reduce(op, named(op, (x, *args), kwargs), -math.inf)


@rule(
    """linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype
    norm.ScalarOpt_dtype"""
)
def _norm(op: Any, *args: Any, **kwargs: Any) -> Any:
    given = named(op, args, kwargs)
    order = given.get("ord", given.get("p")) or 0
    return _reduce(op, given, 0 if order >= 0 else math.inf)


@rule("dist")
def _distance(op: Any, first: Padded, second: Padded, order: float = 2) -> Any:
    return _norm(_aten.linalg_vector_norm.default, elementwise(torch.sub, first, second), order)


def total(x: Padded, tensor: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """The sum of the real elements of a tensor like `x`. It keeps the dimensions."""
    return x.like(tensor).filled(0, axes).tensor.sum(list(axes), keepdim=True)


def average(x: Padded, tensor: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    return total(x, tensor, axes) / number(x.count(axes), tensor.dtype.to_real())


def _shaped(x: Padded, kept: torch.Tensor, axes: Sequence[int], keepdim: bool) -> Padded:
    return Padded(kept if keepdim else kept.squeeze(list(axes)), _reduced_dims(x, axes, keepdim))


@rule("mean mean.dim")
def _mean(op: Any, *args: Any, **kwargs: Any) -> Any:
    given = named(op, args, kwargs)
    x, dtype = given["self"], scope().example.dtype
    axes = _axes(x, given.get("dim"))
    if not x.padded_axes(axes):
        return _reduce(op, given, 0)
    mean = average(x, wide(x.tensor.to(dtype)), axes).to(dtype)
    return _shaped(x, mean, axes, given.get("keepdim", False))


def _degrees_of_freedom(count: int, correction: float) -> float:
    return max(count - correction, 0)


@rule("std.correction std_mean.correction var.correction var_mean.correction")
def _variance(op: Any, *args: Any, **kwargs: Any) -> Any:
    given = named(op, args, kwargs)
    x, correction = given["self"], given["correction"]
    axes = _axes(x, given["dim"])
    if not x.padded_axes(axes):
        return _reduce(op, given, 0)
    if x.dtype.is_complex:
        raise NoRule("complex numbers")
    values = wide(x.tensor)
    mean = average(x, values, axes)
    numbers = x.count(axes), 1 if correction is None else correction
    divisor = computed(_degrees_of_freedom, *numbers, dtype=values.dtype)
    spread = total(x, (values - mean).square(), axes) / divisor
    results = [spread.sqrt() if "std" in op.name() else spread, mean]
    both = [_shaped(x, each.to(x.dtype), axes, given["keepdim"]) for each in results]
    return both if "mean" in op.name() else both[0]


@rule("cummax cummin cumprod cumsum logcumsumexp")
def _scan(op: Any, x: Padded, dim: int, **options: Any) -> Any:
    """No real element comes after the padding."""
    x = x.plain([dim])
    return _each(op(x.tensor, dim, **options), x.dims)


@rule("_log_softmax _safe_softmax _softmax")
def _softmax(op: Any, x: Padded, dim: int, *args: Any, **kwargs: Any) -> Padded:
    return x.like(op(x.filled(-math.inf, [dim]).tensor, dim, *args, **kwargs))


@rule("_log_softmax_backward_data _softmax_backward_data")
def _softmax_backward(op: Any, grad: Padded, result: Padded, dim: int, dtype: Any) -> Padded:
    dims = broadcast_dims([result, grad])
    grad, result = (each.broadcast_to(dims).filled(0, [dim]) for each in (grad, result))
    return grad.like(op(grad.tensor, result.tensor, dim, dtype))


def _sorted(x: Padded, axis: int, descending: bool) -> list[Padded]:
    """The padding stays last, since it equals the last that any element can be."""
    last = math.nan if x.dtype.is_floating_point else highest(x.dtype)
    x = x.plain([axis]).filled(lowest(x.dtype) if descending else last, [axis])
    return _each(torch.sort(x.tensor, dim=axis, descending=descending, stable=True), x.dims)


@rule("sort sort.stable")
def _sort(op: Any, *args: Any, **kwargs: Any) -> Any:
    given = named(op, args, kwargs)
    return _sorted(given["self"], given["dim"], given["descending"])


@rule("topk")
def _topk(op: Any, x: Padded, k: Extent, dim: int = -1, largest: bool = True, *args: Any) -> Any:
    if varies([k, x.shape[dim]]):
        return [sliced(each, dim, 0, k) for each in _sorted(x, dim, largest)]
    return _each(op(x.tensor, k, dim, largest, *args), x.dims_with(dim, (k,)))


def _chosen(ordered: Sequence[Padded], axis: int, position: Extent, keepdim: bool) -> list[Padded]:
    rows = [sliced(each, axis, position, 1) for each in ordered]
    return [_shaped(row, row.tensor, row.axes([axis]), keepdim) for row in rows]


@rule("kthvalue")
def _kth(op: Any, x: Padded, k: Extent, dim: int = -1, keepdim: bool = False) -> list[Padded]:
    return _chosen(_sorted(x, dim, False), dim, k - 1, keepdim)


@rule("median median.dim")
def _median(op: Any, x: Padded, dim: int | None = None, keepdim: bool = False) -> Any:
    """It is NaN if any element is, and those sort last."""
    x, axis = (x.flat(), 0) if dim is None else (x, dim)
    ordered, last = _sorted(x, axis, False), x.shape[axis] - 1
    middle, end = (_chosen(ordered, axis, place, keepdim) for place in (last // 2, last))
    has_nan = end[0].tensor.isnan()
    pairs = zip(middle, end, strict=True)
    results = [own.like(torch.where(has_nan, other.tensor, own.tensor)) for own, other in pairs]
    return results[0] if dim is None else results
