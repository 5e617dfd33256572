"""Samples that are proposed and then accepted or rejected, as nodes of a key.

Every element takes the same number of tries, and keeps the last one that it accepts. There are
enough that fewer than one element in 10^15 accepts none. All of it is in float64.
"""

import math
from collections.abc import Callable

import torch

from torch_xla_triton.nodes import as_node, loops
from torch_xla_triton.ops.random.distributions import standard_normal
from torch_xla_triton.ops.random.random_bits import fraction, words

Tensor = torch.Tensor

_GAMMA_TRIES = 12
# Also the largest count that a small mean gives. Its chance is below 10^-17.
_COUNT_TRIES = 48
_SMALL_MEAN = 10


def _uniform(key: Tensor, like: Tensor) -> Tensor:
    return fraction(words(key, like.shape)[0], torch.float64, 52)


def _own_key(key: Tensor) -> Tensor:
    """One from which tries can count on. After `key` itself come the keys of the next seeds."""
    return words(key, ())[0]


def _log_gamma(key: Tensor, shape: Tensor) -> Tensor:
    """By Marsaglia and Tsang's method. A small shape gives samples that no float can hold."""

    def attempt(cube: Tensor, key: Tensor, mode: Tensor) -> list[Tensor]:
        x = standard_normal(key, mode.shape, torch.float64)
        new = (1 + x * (9 * mode).rsqrt()) ** 3
        is_taken = _uniform(key + 1, mode).log() < x * x / 2 + mode * (1 - new + new.log())
        return [torch.where(is_taken, new, cube), key + 2, mode]

    key, shape = _own_key(key), shape.double()
    mode = shape + (shape < 1) - 1 / 3
    cube = loops.repeat(_GAMMA_TRIES, attempt, [torch.ones_like(mode), key + 1, mode])[0]
    return (mode * cube).log() + torch.where(shape < 1, _uniform(key, shape).log() / shape, 0)


@as_node
def gamma(key: Tensor, shape: Tensor) -> Tensor:
    """As on CUDA, its logarithm is finite."""
    return _log_gamma(key, shape).exp().clamp(min=torch.finfo(shape.dtype).tiny).to(shape.dtype)


@as_node
def dirichlet(key: Tensor, shapes: Tensor) -> Tensor:
    """As on CUDA, no share is 0 or 1."""
    limits = torch.finfo(shapes.dtype)
    logs = _log_gamma(key, shapes).clamp(min=torch.finfo(torch.float64).min)
    return logs.softmax(-1).clamp(limits.tiny, 1 - limits.eps / 2).to(shapes.dtype)


def _counts(
    key: Tensor,
    mean: Tensor,
    log_chance_of_none: Tensor,
    ratio: Callable[..., Tensor],
    log_chance: Callable[..., Tensor],
    hat: list[Tensor],
    parameters: list[Tensor],
) -> Tensor:
    """A small mean inverts the distribution. Others take Hörmann's transformed rejection.

    `ratio` is the chance of k + 1 over that of k. It and `log_chance` take k and `parameters`.
    """

    def attempt(*state: Tensor) -> list[Tensor]:
        small, rest, chance, large, k, key, *fixed = state
        a, b, center, log_height, *parameters = fixed
        u = _uniform(key, a) - 0.5
        edge = 0.5 - u.abs()
        new = ((2 * a / edge + b) * u + center).floor()
        level = (_uniform(key + 1, a) / (a / (edge * edge) + b)).log() + log_height
        large = torch.where((new >= 0) & (level <= log_chance(new, *parameters)), new, large)
        rest, chance = rest - chance, chance * ratio(k, *parameters)
        return [small + ((rest > 0) & (chance > 0)), rest, chance, large, k + 1, key + 2, *fixed]

    key = _own_key(key)
    inverting = torch.zeros_like(mean), _uniform(key, mean), log_chance_of_none.exp()
    state = [*inverting, mean.floor(), mean.new_zeros(()), key + 1, *hat, *parameters]
    small, _, _, large, *_ = loops.repeat(_COUNT_TRIES, attempt, state)
    return torch.where(mean < _SMALL_MEAN, small, large)


@as_node
def poisson(key: Tensor, rate: Tensor) -> Tensor:
    def log_chance(k: Tensor, mean: Tensor) -> Tensor:
        return k * mean.log() - mean - (k + 1).lgamma()

    mean = rate.double()
    b = 0.931 + 2.53 * mean.sqrt()
    hat = [0.02483 * b - 0.059, b, mean + 0.43, (1.1239 + 1.1328 / (b - 3.4)).log()]
    counts = _counts(key, mean, -mean, lambda k, mean: mean / (k + 1), log_chance, hat, [mean])
    return counts.to(rate.dtype)


@as_node
def binomial(key: Tensor, trials: Tensor, probability: Tensor) -> Tensor:
    def ratio(k: Tensor, n: Tensor, odds: Tensor) -> Tensor:
        return (n - k).clamp(min=0) / (k + 1) * odds

    def log_chance(k: Tensor, n: Tensor, odds: Tensor) -> Tensor:
        """Without its constant term, which the hat lacks too."""
        unscaled = k * odds.log() - (k + 1).lgamma() - (n - k + 1).lgamma()
        return unscaled.masked_fill(k > n, -math.inf)

    n, given = torch.broadcast_tensors(trials.double().clamp(min=0), probability.double())
    # It counts the rarer outcome.
    p = given.minimum(1 - given).clamp(min=0)
    spread, odds = (n * p * (1 - p)).sqrt(), p / (1 - p)
    b = 1.15 + 2.53 * spread
    log_height = ((2.83 + 5.1 / b) * spread).log() + log_chance(((n + 1) * p).floor(), n, odds)
    hat = [0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, log_height]
    counts = _counts(key, n * p, n * (-p).log1p(), ratio, log_chance, hat, [n, odds])
    return torch.where(given > 0.5, n - counts, counts).to(trials.dtype)
