"""Operators that treat each element by itself, and those that make new tensors."""

import math
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from torch_xla_triton.compile import partitioning, programs
from torch_xla_triton.compile.buckets.padded import Padded, broadcast_dims
from torch_xla_triton.compile.buckets.sizes import (
    Extent,
    NoRule,
    Size,
    capacity,
    computed,
    iota,
    number,
    scope,
)
from torch_xla_triton.compile.buckets.steps import POINTWISE, named, result_shape, rule
from torch_xla_triton.dispatch.widening import NARROW

# The arguments that are a number in one overload of an operator, and a tensor in another.
_OPERANDS = ("self", "other", "exponent", "min", "max", "value", "weight", "x", "n")


def elementwise(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` on the tensors, once their real elements are in the same places."""
    dims = broadcast_dims([x for x in (*args, *kwargs.values()) if isinstance(x, Padded)])

    def bare(value: Any) -> Any:
        return value.broadcast_to(dims).tensor if isinstance(value, Padded) else value

    result = function(*map(bare, args), **{name: bare(value) for name, value in kwargs.items()})
    if isinstance(result, torch.Tensor):
        return Padded(result, dims)
    return [each if each is None else Padded(each, dims) for each in result]


# The others lack PyTorch's tag.
@rule(
    f"""{POINTWISE} _prelu_kernel _prelu_kernel_backward complex copy elu elu_backward floor_divide
    gelu gelu_backward hardshrink hardshrink_backward hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward
    masked_fill.Scalar masked_fill.Tensor mish mish_backward polar rsub.Scalar rsub.Tensor softplus
    log_sigmoid_backward softplus_backward softshrink softshrink_backward
    prims::convert_element_type"""
)
def _pointwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    operands = (*args, *kwargs.values())
    if not any(isinstance(each, Size) for each in operands):
        return elementwise(op, *args, **kwargs)

    if any(
        isinstance(x, Size) and name not in _OPERANDS for name, x in named(op, args, kwargs).items()
    ):
        raise NoRule("a setting that changes")
    # PyTorch does not round a Python number to 16 bits before it computes, but it would a tensor.
    dtype = scope().example.dtype
    is_double = any(x.dtype == torch.float64 for x in operands if isinstance(x, Padded))
    real = torch.float64 if is_double or dtype == torch.float64 else torch.float32

    def widened(value: Any) -> Any:
        if isinstance(value, Size):
            is_whole = value.expr.is_integer and not dtype.is_floating_point
            return number(value, torch.int64 if is_whole else real)
        if isinstance(value, Padded) and dtype in NARROW and value.dtype in NARROW:
            return value.like(value.tensor.float())
        return value

    args, kwargs = tree_map(widened, (args, kwargs))
    function = op.overloadpacket
    if function is torch.ops.aten.clamp:
        function = _clamp
    result = elementwise(function, *args, **kwargs)
    return result.like(result.tensor.to(dtype))


def _clamp(tensor: torch.Tensor, min: Any = None, max: Any = None) -> torch.Tensor:
    """PyTorch takes two numbers or two tensors, but not one of each."""
    tensor = tensor if min is None else tensor.clamp(min=min)
    return tensor if max is None else tensor.clamp(max=max)


@rule("log_sigmoid_forward")
def _log_sigmoid(op: Any, x: Padded) -> list[Any]:
    """Its second result is for the CPU's backward pass, and is empty on other devices."""
    result, buffer = op(x.tensor)
    return [x.like(result), x.like(buffer) if scope().example[1].dim() == x.rank else buffer]


@rule("_to_copy alias alias_copy clone detach detach_copy lift_fresh_copy")
@rule(partitioning.behind_barrier)
def _copy(op: Any, x: Padded, *args: Any, **kwargs: Any) -> Padded:
    return x.like(op(x.tensor, *args, **kwargs), x.is_zeroed)


@rule(programs.copy_like)
def _copy_like(op: Any, value: Padded, target: Padded) -> Padded:
    return elementwise(op, value, target)


@rule("empty_like ones_like zero zeros_like")
def _like(op: Any, x: Padded, **options: Any) -> Padded:
    return x.like(op(x.tensor, **options), is_zeroed=op is torch.ops.aten.zeros_like.default)


def _repeated(value: Any, shape: list[int]) -> torch.Tensor:
    dtype = scope().example.dtype
    if isinstance(value, Size):
        value = number(value, torch.int64 if value.expr.is_integer else torch.float64)
    elif isinstance(value, Padded):
        value = value.tensor
    if isinstance(value, torch.Tensor):
        return value.to(scope().device, dtype).expand(shape).clone()
    return torch.full(shape, value, dtype=dtype, device=scope().device)


@rule("full_like fill.Scalar fill.Tensor")
def _fill(op: Any, x: Padded, value: Any, **options: Any) -> Padded:
    return x.like(_repeated(value, list(x.tensor.shape)))


@rule(
    """empty.memory_format empty_permuted empty_strided full new_empty new_empty_strided new_full
    new_ones new_zeros ones scalar_tensor zeros"""
)
def _new(op: Any, *args: Any, **kwargs: Any) -> Padded:
    given, shape = named(op, args, kwargs), result_shape()
    value = given.get("fill_value", given.get("s", int("ones" in op.name())))
    tensor = _repeated(value, list(map(capacity, shape)))
    return Padded(tensor, [(size,) for size in shape], is_zeroed=_is_plus_zero(value))


def _is_plus_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0 and math.copysign(1, value) > 0


@rule("arange arange.start arange.start_step")
def _arange(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    given, [count], dtype = named(op, args, kwargs), result_shape(), scope().example.dtype
    start, step = given.get("start", 0), given.get("step", 1)
    are_whole = all(
        each.expr.is_integer if isinstance(each, Size) else isinstance(each, int)
        for each in (start, step)
    )
    wide = torch.int64 if are_whole else torch.promote_types(dtype, torch.float32)
    values = iota(capacity(count)).to(wide)
    if step != 1:
        values = values * (number(step, wide) if isinstance(step, Size) else step)
    if start != 0:
        values = values + (number(start, wide) if isinstance(start, Size) else start)
    return values.to(dtype)


def _spacing(start: float, end: float, count: int) -> float:
    return (end - start) / max(count - 1, 1)


@rule("linspace")
def _linspace(op: Any, start: Any, end: Any, count: Extent, **options: Any) -> torch.Tensor:
    """As in PyTorch, the second half is counted from the end."""
    dtype = scope().example.dtype
    if not dtype.is_floating_point:
        raise NoRule("integers")
    wide = torch.promote_types(dtype, torch.float32)
    positions, step = iota(capacity(count)), computed(_spacing, start, end, count, dtype=wide)
    from_start = number(start, wide) + step * positions
    from_end = number(end, wide) - step * (number(count - 1) - positions)
    is_early = (positions < number(count // 2)) | (positions == 0)
    return torch.where(is_early, from_start, from_end).to(dtype)


@rule("eye eye.m")
def _eye(op: Any, *sizes: Extent, **options: Any) -> torch.Tensor:
    rows, columns = map(capacity, result_shape())
    return (iota(rows)[:, None] == iota(columns)).to(scope().example.dtype)


@rule("bucketize.Tensor isin.Tensor_Scalar isin.Tensor_Tensor searchsorted.Tensor")
def _look_up(op: Any, *args: Any, **kwargs: Any) -> Padded:
    """Each element is looked up in a table of a fixed size."""
    given = named(op, args, kwargs)
    sought = "self" if "self" in given else "elements"
    tables = [x for name, x in given.items() if isinstance(x, Padded) and name != sought]
    if any(table.rank > 1 or table.padded_axes() for table in tables):
        raise NoRule("a table whose size changes")
    return given[sought].like(op(**tree_map_only(Padded, lambda x: x.tensor, given)))


@rule("linalg_cross")
def _cross(op: Any, first: Padded, second: Padded, dim: int = -1) -> Padded:
    if first.padded_axes([dim]) or second.padded_axes([dim]):
        raise NoRule("vectors whose size may change")
    return elementwise(op, first, second, dim=dim)
