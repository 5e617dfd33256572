"""Random chains of operators in a bucket, so that each rule meets the layouts that others leave."""

import random

import pytest
import torch
from compile.buckets.padded_calls import count
from compile.buckets.test_buckets import check_once
from torch.nn import functional


def _places(x, dim):
    """Indices into `dim` with repeats, as many as it has."""
    return torch.arange(x.shape[dim], device=x.device) * 2 % x.shape[dim]


def _as_matrix(x):
    return x.reshape(-1, x.shape[-1])


# Each takes a tensor with at least two dimensions, and two of those.
STEPS = {
    "merge": lambda x, a, b: x.flatten(0, 1) if x.dim() > 2 else x.reshape(1, -1),
    "merge last": lambda x, a, b: x.flatten(-2) if x.dim() > 2 else x.reshape(-1, 1),
    "swap sizes": lambda x, a, b: x.reshape(x.transpose(a, b).shape),
    "split": lambda x, a, b: torch.cat([x, x * 2], a).unflatten(a, (2, -1)).sum(a),
    "transpose": lambda x, a, b: x.transpose(a, b),
    "stack": lambda x, a, b: torch.stack([x, x.cos()], a),
    "cat": lambda x, a, b: torch.cat([x, x.sum(a, keepdim=True), -x], a),
    "repeat": lambda x, a, b: x.repeat([1 + (dim == a) for dim in range(x.dim())]),
    "pad": lambda x, a, b: functional.pad(x, (1, 2, 0, 1), value=0.5),
    "crop": lambda x, a, b: functional.pad(x, (2, -1)),
    "slice": lambda x, a, b: torch.cat([x, x], a).movedim(a, 0)[1::2],
    "end": lambda x, a, b: x * x.movedim(a, 0)[-1:].movedim(0, a),
    "write": lambda x, a, b: x.select_scatter(x.select(a, 0) * 3, a, -1),
    "flip": lambda x, a, b: x + x.flip(a).roll(1, b),
    "triangle": lambda x, a, b: x + x.tril(1),
    "softmax": lambda x, a, b: x.softmax(a) + x.log_softmax(b),
    "mean": lambda x, a, b: x - x.mean((a, b), keepdim=True) / x.shape[a],
    "extreme": lambda x, a, b: x + x.amax(a, keepdim=True) + x.norm(dim=b, keepdim=True),
    "cumsum": lambda x, a, b: x.cumsum(a).tanh(),
    "norm": lambda x, a, b: (x - x.mean(a, keepdim=True)) / (x.var(a, False, True) + 1),
    "product": lambda x, a, b: (_as_matrix(x) @ (_as_matrix(x).t() @ _as_matrix(x)).sin()).tanh(),
    "batched": lambda x, a, b: (x @ x.mT).sin(),
    "select": lambda x, a, b: x.index_select(a, _places(x, a)),
    "add": lambda x, a, b: x.index_add(a, _places(x, a), x.sin()),
    "index": lambda x, a, b: x[_places(x, 0) - x.shape[0]],
    "zeros": lambda x, a, b: torch.zeros_like(x).cumsum(a) + x.sum(b, keepdim=True),
}


def chain(seed):
    chance = random.Random(seed)
    shape = [chance.choice([2, 3, 4, 5]) for _ in range(3)]
    changing = chance.sample(range(3), chance.choice([1, 1, 2, 3]))
    x = example = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    steps = []
    while len(steps) < 5:
        name = chance.choice(["merge", "merge last"] if len(steps) == 1 else list(STEPS))
        dims = chance.sample(range(example.dim()), 2)
        result = STEPS[name](example, *dims)
        if result.numel() < 4000 and result.dim() < 5:
            example = result
            steps.append((name, *dims))

    def function(x):
        for name, *dims in steps:
            x = STEPS[name](x, *dims)
        return x

    return function, x.double().requires_grad_(), changing, steps


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 200))]
)
def test_a_random_chain(seed):
    function, x, changing, steps = chain(seed)
    print(list(x.shape), changing, steps)
    check_once(function, x, dims=lambda _: changing)
    # Dynamo may have fixed every size, and then neither counts.
    assert not count("TritonExactCalls")
