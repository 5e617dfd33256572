"""Norms and pooling of outliers, large means and infinities, against float64 on the CPU."""

import pytest
import torch
from support import assert_close
from torch.nn import functional as F

DTYPES = [
    torch.float16,
    *(pytest.param(dtype, marks=pytest.mark.sweep) for dtype in (torch.float32, torch.bfloat16)),
]


@pytest.mark.parametrize("shape", [(1, 2, 512, 512), (16, 2, 128, 256), (1 << 19, 2)], ids=str)
def test_an_outlier_does_not_spoil_batch_norms_variance(shape):
    x = torch.randn(shape)
    centre = [size // 2 for size in shape]
    x[(slice(16), 0, *centre[2:])] = x[(centre[0], 1, *centre[2:])] = 1000
    x, (mean, variance) = x.half(), (torch.zeros(2).to("xla") for _ in range(2))
    F.batch_norm(x.to("xla"), mean, variance, training=True, momentum=1)
    assert_close(variance, x.double().var([0, *range(2, x.dim())]), rtol=5e-4, atol=0)


def statistics(x):
    return [x.new_ones(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32)) for _ in "mv"]


NORMS = {
    "batch": lambda x: F.batch_norm(x, *statistics(x), training=True),
    "instance": F.instance_norm,
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "group": lambda x: F.group_norm(x, 2),
    "rms": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
}


def value_and_gradient(function, x, upstream):
    output = function(x := x.detach().requires_grad_())
    upstream = upstream.flatten()[: output.numel()].view(output.shape).to(output)
    return output, *torch.autograd.grad(output, x, upstream)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_norms(name, dtype):
    noise, upstream = torch.randn(2, 3, 4, 700)
    outlier = noise.clone()
    outlier[..., 350] = 60000
    tolerance = 2e-2 if dtype == torch.bfloat16 else 3e-3
    for x in noise + 1000, noise * 10000, noise * 1e-4, outlier, noise * 0 + 300:
        x, upstream = x.to(dtype), upstream.to(dtype)
        actual = value_and_gradient(NORMS[name], x.to("xla"), upstream)
        expected = value_and_gradient(NORMS[name], x.double(), upstream)
        for result, wanted in zip(actual, expected, strict=True):
            largest = max(wanted.abs().max().item(), 1e-4)
            assert_close(result, wanted, rtol=0, atol=tolerance * largest)


@pytest.mark.parametrize(
    ("shape", "groups", "has"),
    [((3, 6, 4, 5), 2, "wb"), ((3, 6), 1, "w"), ((1, 4, 2, 3, 2), 4, "wb"), ((2, 6, 7), 3, "")],
    ids=str,
)
def test_group_norm_and_two_orders_of_its_gradients(shape, groups, has):
    x, upstream = torch.randn(2, *shape)
    given = {"input": x.movedim(1, -1).contiguous().movedim(-1, 1)}
    given |= {name: torch.randn(shape[1]) for name in ("weight", "bias") if name[0] in has}

    def results(device):
        leaves = {name: each.detach().to(device).requires_grad_() for name, each in given.items()}
        output = F.group_norm(num_groups=groups, **leaves)
        loss, inputs = (output.square() * upstream.to(device)).sum(), list(leaves.values())
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        [slope] = torch.autograd.grad(loss, inputs[0], create_graph=True)
        return output, *first, *torch.autograd.grad(slope.square().sum(), inputs)

    for actual, expected in zip(results("xla"), results("cpu"), strict=True):
        assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max, wide": lambda x: F.max_pool2d(x, 4, 2, 1),
    "max, ceil": lambda x: F.max_pool2d(x, 2, ceil_mode=True),
    "max, 1-D": lambda x: F.max_pool1d(x[0], 3, 2, 1),
    "max, 3-D": lambda x: F.max_pool3d(x, 2),
    "max, with indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, 3),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "average, ceil": lambda x: F.avg_pool2d(x, 2, ceil_mode=True),
    "average, divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=5),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, 4),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_of_infinities_and_of_the_largest_halves(name):
    x, upstream = torch.randn(2, 1, 6, 9, 9).half()
    x[0, 0], x[0, 1], x[0, 2, 3, 3], x[0, 4, 4, 5] = -torch.inf, 60000, torch.inf, torch.nan
    actual = value_and_gradient(POOLS[name], x.to("xla"), upstream)
    expected = value_and_gradient(POOLS[name], x.double(), upstream)
    for result, wanted in zip(actual, expected, strict=True):
        assert_close(result, wanted, rtol=2e-3, atol=2e-3, equal_nan=True)
