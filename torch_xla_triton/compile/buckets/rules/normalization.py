"""Layer and batch normalization, whose statistics are those of the real elements."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.compile.buckets.padded import Padded, along
from torch_xla_triton.compile.buckets.rules.reductions import average, total
from torch_xla_triton.compile.buckets.sizes import Extent, NoRule, computed, number, scope
from torch_xla_triton.compile.buckets.steps import named, rule
from torch_xla_triton.ops.library import wide

Optional = Padded | None


def _statistics(x: Padded, axes: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the variance."""
    mean = average(x, wide(x.tensor), axes)
    return mean, average(x, (wide(x.tensor) - mean).square(), axes)


def _affine(values: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    values = values if weight is None else values * weight
    return values if bias is None else values + bias


def _input_gradient(
    x: Padded, scaled: torch.Tensor, normal: torch.Tensor, scale: torch.Tensor, axes: Sequence[int]
) -> Padded:
    """`scaled` is the gradient of `normal`, which is `x` after normalization."""
    centred = scaled - average(x, scaled, axes) - normal * average(x, scaled * normal, axes)
    return x.like((centred * scale).to(x.dtype))


def _as_expected(results: Sequence[Any], wanted: Sequence[bool] | None = None) -> list[Any]:
    """In the dtypes that Dynamo worked out."""
    wanted = wanted or [True] * len(results)
    return [
        result.like(result.tensor.to(example.dtype)) if is_wanted else None
        for result, example, is_wanted in zip(results, scope().example, wanted, strict=True)
    ]


def _like_rows(x: Padded, value: Optional) -> torch.Tensor | None:
    return None if value is None else value.broadcast_to(x.dims).tensor


@rule("native_layer_norm")
def _layer_norm(
    op: Any, x: Padded, shape: Sequence[Extent], weight: Optional, bias: Optional, epsilon: float
) -> list[Any]:
    axes = list(range(x.rank - len(shape), x.rank))
    rows = [*x.dims[: axes[0]], *[(1,)] * len(axes)]
    parameters = _like_rows(x, weight), _like_rows(x, bias)
    if not x.padded_axes(axes):
        result, mean, scale = op(x.tensor, x.tensor.shape[axes[0] :], *parameters, epsilon)
        return [x.like(result), Padded(mean, rows), Padded(scale, rows)]
    mean, variance = _statistics(x, axes)
    scale = (variance + epsilon).rsqrt()
    result = _affine((wide(x.tensor) - mean) * scale, *parameters)
    return _as_expected([x.like(result), Padded(mean, rows), Padded(scale, rows)])


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    op: Any,
    grad: Padded,
    x: Padded,
    shape: Sequence[Extent],
    mean: Padded,
    scale: Padded,
    weight: Optional,
    bias: Optional,
    wanted: Sequence[bool],
) -> list[Any]:
    rows, axes = list(range(x.rank - len(shape))), list(range(x.rank - len(shape), x.rank))
    grad, mean, scale = (each.broadcast_to(x.dims) for each in (grad, mean, scale))
    if not x.padded_axes(axes):
        # Only the parameters' gradients sum over the rows.
        summed = rows if any(wanted[1:]) else []
        grads, values, *statistics = (
            each.filled(0, summed).tensor for each in (grad, x, mean, scale)
        )
        parameters = _like_rows(x, weight), _like_rows(x, bias)
        own, *others = op(grads, values, values.shape[axes[0] :], *statistics, *parameters, wanted)
        return [x.like(own) if wanted[0] else None, *others]
    grads, normal = wide(grad.tensor), (wide(x.tensor) - mean.tensor) * scale.tensor
    scaled = _affine(grads, _like_rows(x, weight), None)
    sums = (
        total(x, each, rows).squeeze(rows) if rows else each for each in (grads * normal, grads)
    )
    own = _input_gradient(x, scaled, normal, scale.tensor, axes)
    return _as_expected([own, *(Padded(each, x.dims[axes[0] :]) for each in sums)], wanted)


def _per_channel(x: Padded, value: Optional) -> Any:
    return None if value is None else along(wide(value.arranged(0, x.dims[1]).tensor), 1, x.rank)


def _unbiasing(count: int) -> float:
    return count / (count - 1) if count > 1 else torch.nan


@rule(
    """_native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm"""
)
def _batch_norm(op: Any, *args: Any, **kwargs: Any) -> list[Any]:
    given = named(op, args, kwargs)
    x, momentum, is_training = given["input"], given["momentum"], given.get("training", False)
    axes, examples = [0, *range(2, x.rank)], scope().example
    running = [_per_channel(x, given.get(name)) for name in ("running_mean", "running_var")]
    if is_training and running[0] is not None and len(examples) == 3:
        raise NoRule("statistics that it writes without saying so")
    mean, variance = _statistics(x, axes) if is_training else running
    scale = (variance + given["eps"]).rsqrt()
    parameters = (_per_channel(x, given[name]) for name in ("weight", "bias"))
    result = _affine((wide(x.tensor) - mean) * scale, *parameters)
    if is_training and running[0] is not None:
        news = mean, variance * computed(_unbiasing, x.count(axes), dtype=variance.dtype)
        running = [
            momentum * new + (1 - momentum) * old for new, old in zip(news, running, strict=True)
        ]
    vectors = [
        Padded.of(each.new_empty(0)) if _is_empty(example) else Padded(each.flatten(), x.dims[1:2])
        for each, example in zip((mean, scale, *running), examples[1:], strict=False)
    ]
    return _as_expected([x.like(result), *vectors])


def _is_empty(example: torch.Tensor) -> bool:
    return isinstance(example.shape[0], int) and not example.shape[0]


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    op: Any,
    grad: Padded,
    x: Padded,
    weight: Optional,
    running_mean: Optional,
    running_variance: Optional,
    saved_mean: Optional,
    saved_scale: Optional,
    is_training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> list[Any]:
    axes, grads = [0, *range(2, x.rank)], wide(grad.broadcast_to(x.dims).tensor)
    if is_training:
        mean, scale = _per_channel(x, saved_mean), _per_channel(x, saved_scale)
    else:
        mean = _per_channel(x, running_mean)
        scale = (_per_channel(x, running_variance) + epsilon).rsqrt()
    normal = (wide(x.tensor) - mean) * scale
    sums = [total(x, each, axes) for each in (grads * normal, grads)]
    if is_training:
        grads = grads - (normal * sums[0] + sums[1]) / number(x.count(axes), normal.dtype)
    own = x.like(grads * _affine(scale, _per_channel(x, weight), None))
    return _as_expected([own, *(Padded(each.flatten(), x.dims[1:2]) for each in sums)], wanted)
