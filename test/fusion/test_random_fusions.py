"""Random chains of views, shifts, reductions and arithmetic give the CPU's values and gradients."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import counter, xla

SIDES = (2, 3, 16, 17, 24, 32, 40)


def some_dimensions(x, choose):
    first = choose.randrange(x.dim())
    return choose.choice([[-1], [0], [*range(first + 1)], [*range(first, x.dim())], [first]])


def reduced(x, choose):
    reduce = choose.choice([torch.mean, torch.mean, torch.amax, torch.amin])
    return reduce(x, some_dimensions(x, choose), keepdim=True)


def centered(x, other, choose):
    return x - reduced(other, choose)


def normalized(x, other, choose):
    return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt()


def elementwise(x, other, choose):
    functions = torch.tanh, torch.sigmoid, F.gelu, F.silu, torch.neg, lambda x: (x * x + 1).log()
    return choose.choice(functions)(x) + other


def multiplied(x, other, choose):
    return x * other.tanh() + 0.3


def weighted(x, other, choose):
    index = [slice(None) if choose.random() < 0.5 else slice(1) for _ in x.shape]
    return x * other[tuple(index)].cos()


def masked(x, other, choose):
    dimension = choose.randrange(x.dim())
    places = torch.arange(x.shape[dimension], device=x.device)
    return torch.where(places.view(-1, *[1] * (x.dim() - 1 - dimension)) > 0, x, other)


def rotated(x, other, choose):
    dimension = choose.randrange(x.dim())
    parts = [*x.chunk(choose.choice([2, 3]), dimension)]
    return torch.cat([-parts[-1], *parts[:-1]], dimension) + other


def padded(x, other, choose):
    kept = x[..., :: choose.choice([2, 4])] if choose.random() < 0.5 else x.chunk(2, -1)[1]
    rest = x.shape[-1] - kept.shape[-1]
    before = choose.choice([0, rest, rest // 2])
    return F.pad(kept, (before, rest - before), value=0.5) + other


def in_another_order(x, other, choose):
    order = choose.sample(range(x.dim()), x.dim())
    result = choose.choice(SHAPELESS)(x.permute(order), other.permute(order), choose)
    return result.permute([order.index(each) for each in range(x.dim())])


def in_another_shape(x, other, choose):
    side = choose.choice([each for each in range(2, 100) if x.numel() % each == 0])
    shape = choose.choice([(-1, side), (side, -1), (side, 1, -1), (-1, x.shape[-1])])
    return choose.choice(SHAPELESS)(x.reshape(shape), other.reshape(shape), choose).view(x.shape)


def through_a_product(x, other, choose):
    rows = other.reshape(-1, x.shape[-1])
    return (x @ (rows.T @ rows / len(rows))).tanh() + rows[0]


SHAPELESS = centered, centered, normalized, elementwise, multiplied, weighted, masked, rotated
STEPS = *SHAPELESS, padded, in_another_order, in_another_shape, through_a_product


def program(seed, inputs):
    choose, values = random.Random(seed), [each.requires_grad_() for each in inputs]
    for _ in range(choose.randint(2, 7)):
        values.append(choose.choice(STEPS)(values[-1], choose.choice(values[:-1]), choose))
    results = [values[-1], reduced(choose.choice(values[2:]), choose)]
    loss = sum(each.sin().sum() for each in results)
    return *results, *torch.autograd.grad(loss, inputs, materialize_grads=True)


def kernels_in_checked_program(seed):
    choose, shape = random.Random(seed), []
    while not 2000 < math.prod(shape) < 12000:
        shape = [*choose.choices(SIDES, k=choose.randint(2, 3)), choose.choice([8, 16, 24, 64])]
    inputs, before = torch.randn(2, *shape), counter("TritonFusedKernels")
    found = program(seed, [*map(xla, inputs)])
    torch.xla.synchronize()
    for own, exact in zip(found, program(seed, [*inputs.double()]), strict=True):
        # Rounding can change which of two near elements is the greatest, and so a few gradients.
        errors = (own.cpu() - exact).abs() / (exact.abs() + exact.abs().mean() + 1e-2)
        assert (errors < 1e-3).float().mean() > 0.998, seed
    return counter("TritonFusedKernels") - before


@pytest.mark.parametrize(
    "first", [0, 10, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(20, 600, 10))]
)
def test_ten_programs(first):
    assert sum(map(kernels_in_checked_program, range(first, first + 10))) > 0
