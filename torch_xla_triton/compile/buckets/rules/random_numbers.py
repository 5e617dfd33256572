"""Random operators and dropout on padded tensors.

An element's draw depends only on the key and on its row-major position. That has to be its position
in the unpadded tensor, so that a seeded run repeats in any bucket.
"""

from typing import Any

import torch

from torch_xla_triton.compile.buckets import true_memory
from torch_xla_triton.compile.buckets.padded import Padded, along, is_real
from torch_xla_triton.compile.buckets.sizes import (
    NoRule,
    Size,
    capacity,
    iota,
    number,
    require,
    scope,
)
from torch_xla_triton.compile.buckets.steps import result_shape, rule
from torch_xla_triton.ops import dropout
from torch_xla_triton.ops.random import distributions, random_bits
from torch_xla_triton.xla import random_state


def _check_options(options: dict[str, Any], *numbers: Any) -> None:
    if options.get("generator") is not None:
        raise NoRule("a generator, which draws on the CPU")
    if any(isinstance(each, Size) for each in numbers):
        raise NoRule("a distribution that depends on a size")


@rule("torch_xla_triton::hash_positions")
def _hash_positions(op: Any, seeds: Padded, shape: list[Any]) -> torch.Tensor:
    positions, stride = number(0), 1
    for axis in reversed(range(len(shape))):
        index = along(iota(capacity(shape[axis])), axis, len(shape))
        positions, stride = positions + index * number(stride), stride * shape[axis]
    return dropout.hashed(seeds.tensor, positions)


@rule("native_dropout_backward")
def _dropout_backward(op: Any, grad: Padded, kept: Padded, scale: float) -> Padded:
    return grad.like(op(grad.tensor, kept.broadcast_to(grad.dims).tensor, scale))


@rule("rand randn")
def _of_shape(op: Any, shape: list[Any], **options: Any) -> Padded:
    return true_memory.spread(op(true_memory.compact_shape(shape), **options), shape)


@rule("randint randint.low")
def _integers(op: Any, *arguments: Any, **options: Any) -> Padded:
    *bounds, shape = arguments
    memory = true_memory.compact_shape(shape)
    if not any(isinstance(bound, Size) for bound in bounds):
        return true_memory.spread(op(*bounds, memory, **options), shape)

    low, end = [0, *bounds][-2:]
    dtype = scope().example.dtype
    if dtype not in (torch.int32, torch.int64):
        raise NoRule(f"changing bounds for {dtype}")
    require(_is_small_range, low, end)
    low, count = (number(each, torch.int64) for each in (low, end - low))
    key = random_state.next_key(scope().device)
    return true_memory.spread(distributions.integers(key, memory, dtype, low, count, False), shape)


def _is_small_range(low: int, end: int) -> bool:
    return -(1 << 30) < low < end < 1 << 30


@rule(
    """rand_like randn_like randint_like randint_like.low_dtype uniform normal_functional
    normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor bernoulli bernoulli.p
    bernoulli.Tensor exponential cauchy geometric log_normal random random.from random.to"""
)
def _elementwise(op: Any, *arguments: Any, **options: Any) -> Padded:
    _check_options(options, *arguments, *options.values())
    options.pop("memory_format", None)
    shape = result_shape()

    def in_true_order(value: Any) -> Any:
        if not isinstance(value, Padded):
            return value
        if not value.rank:
            return value.tensor
        whole = value.plain().tensor.expand(list(map(capacity, shape)))
        return true_memory.compact(Padded.of(whole, shape))

    return true_memory.spread(op(*map(in_true_order, arguments), **options), shape)


@rule("randperm")
def _permutation(op: Any, count: Size, **options: Any) -> torch.Tensor:
    dtype = scope().example.dtype
    if dtype not in (torch.int32, torch.int64):
        raise NoRule(f"a permutation of {dtype}")
    [bits] = random_bits.words(random_state.next_key(scope().device), [capacity(count)])
    return torch.where(is_real((count,)), bits, torch.iinfo(torch.int64).max).argsort().to(dtype)


@rule("multinomial", checked=True)
def _multinomial(op: Any, weights: Padded, count: int, *rest: Any, **options: Any) -> torch.Tensor:
    _check_options(options, count)
    if weights.rank == 2 and weights.padded_axes([1]):
        raise NoRule("rows of weights whose length changes")
    if weights.padded_axes([-1]) and not any(rest):
        require(_is_enough, weights.shape[-1], count)
    rows = range(weights.rank - 1)
    return op(weights.plain().filled(0, [-1]).filled(1, rows).tensor, count, *rest, **options)


def _is_enough(classes: int, count: int) -> bool:
    return count <= classes
