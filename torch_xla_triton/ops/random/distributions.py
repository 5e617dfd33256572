"""Samples of each distribution, as nodes of a key. See Note [Random numbers].

They are computed in their parameters' dtype, which is float32 or wider, and are rounded to `dtype`
once. Parameters come in tensors, so that a new value compiles nothing.
"""

import math
from collections.abc import Sequence

import torch

from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops.library import wide
from torch_xla_triton.ops.random import random_bits
from torch_xla_triton.ops.random.random_bits import fraction, top, words
from torch_xla_triton.xla import xlac

Shape = Sequence[int]
Tensor = torch.Tensor

# Probabilities become integers with this many bits, which leaves room for a sum of them.
_PROBABILITY_BITS = 62
_SMALLEST_HALF = 2.0**-24


def _standard_exponential(key: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A float cannot tell fractions near 1 apart. So one bit chooses the end to measure from."""
    [bits] = words(key, shape)
    distance = fraction(bits, dtype) * 0.5
    return -torch.where(bits & 1 == 0, distance.log(), (-distance).log1p())


def standard_normal(key: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """By Box and Muller's method. In float32, 40 bits for the radius reach 7.5 deviations."""
    if dtype == torch.float64:
        size, turn = (fraction(bits, dtype) for bits in words(key, shape, 2))
    else:
        [bits] = words(key, shape)
        size, turn = fraction(bits, dtype, 40), fraction(bits << 40, dtype, 24)
    return (size.log() * -2).sqrt() * (turn * math.pi).cos()


@as_node
def seeds(key: Tensor) -> Tensor:
    """Two uniform int32 values, which each dropout draws, in a fifth of `integers`' instructions.

    Without the barrier, XLA would build each layer's own offset of the key into the kernels that
    use the seeds, and compile those again for every layer.
    """
    return xlac.behind_barrier([random_bits.halves(key)])[0]


@as_node
def uniform(
    key: Tensor, shape: Shape, dtype: torch.dtype, low: Tensor, span: Tensor, last: Tensor
) -> Tensor:
    """`last` is the greatest value of `dtype` in the range. Rounding would go past it."""
    [bits] = words(key, shape)
    return torch.minimum(fraction(bits, low.dtype) * span + low, last).to(dtype)


@as_node
def normal(key: Tensor, shape: Shape, dtype: torch.dtype, mean: Tensor, spread: Tensor) -> Tensor:
    mean, spread = wide(mean), wide(spread)
    return (standard_normal(key, shape, mean.dtype) * spread + mean).to(dtype)


@as_node
def log_normal(
    key: Tensor, shape: Shape, dtype: torch.dtype, mean: Tensor, spread: Tensor
) -> Tensor:
    return (standard_normal(key, shape, mean.dtype) * spread + mean).exp().to(dtype)


@as_node
def exponential(key: Tensor, shape: Shape, dtype: torch.dtype, rate: Tensor) -> Tensor:
    values = _standard_exponential(key, shape, rate.dtype)
    if dtype == torch.float16:
        values = values.clamp(min=_SMALLEST_HALF)  # As on CUDA, its logarithm is finite.
    return (values / rate).to(dtype)


@as_node
def geometric(key: Tensor, shape: Shape, dtype: torch.dtype, rate: Tensor) -> Tensor:
    """`rate` is -log(1 - p)."""
    return ((_standard_exponential(key, shape, rate.dtype) / rate).floor() + 1).to(dtype)


@as_node
def cauchy(key: Tensor, shape: Shape, dtype: torch.dtype, median: Tensor, scale: Tensor) -> Tensor:
    [bits] = words(key, shape)
    size = scale / (fraction(bits, scale.dtype) * (math.pi / 2)).tan()
    return (torch.where(bits & 1 == 0, size, -size) + median).to(dtype)


@as_node
def bernoulli(key: Tensor, shape: Shape, dtype: torch.dtype, probability: Tensor) -> Tensor:
    [bits] = words(key, shape)
    threshold = (wide(probability) * 2.0**_PROBABILITY_BITS).long()
    return (top(bits, _PROBABILITY_BITS) < threshold).to(dtype)


@as_node
def integers(
    key: Tensor, shape: Shape, dtype: torch.dtype, low: Tensor, count: Tensor, is_wide: bool
) -> Tensor:
    """`count` is unsigned, and 0 stands for 2^64. It is wide if it is over 2^32."""
    if not is_wide:
        return (random_bits.high_product(words(key, shape)[0], count) + low).to(dtype)
    coarse, fine = words(key, shape, 2)
    return (torch.where(count == 0, coarse, random_bits.below(count, coarse, fine)) + low).to(dtype)


@as_node
def permutation(key: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return words(key, [count])[0].argsort().to(dtype)


@as_node
def distinct_choices(key: Tensor, weights: Tensor, count: int) -> Tensor:
    """Each class waits an exponential time at the rate of its weight, and the first ones win."""
    logs = wide(weights).log()
    scores = logs - _standard_exponential(key, weights.shape, logs.dtype).log()
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices


@as_node
def choices(key: Tensor, weights: Tensor, count: int) -> Tensor:
    """A binary search in running sums. They are integers, so no rounding loses a rare class."""
    classes, weights = weights.shape[-1], weights.double()
    shares = weights / weights.amax(-1, keepdim=True)
    ends = (shares / shares.sum(-1, keepdim=True) * 2.0**_PROBABILITY_BITS).long().cumsum(-1)
    [bits] = words(key, [*weights.shape[:-1], count])
    targets = random_bits.high_product(bits, ends[..., -1:])
    passed = torch.zeros_like(targets)
    for bit in reversed(range((classes - 1).bit_length())):
        further = (passed + (1 << bit)).clamp(max=classes)
        passed = torch.where(ends.gather(-1, further - 1) <= targets, further, passed)
    return passed.clamp(max=classes - 1)
