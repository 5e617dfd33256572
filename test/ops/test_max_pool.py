"""Max pooling's own gradient, against the CPU's."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close


def value_and_gradient(pool, image, device):
    image = image.to(device).requires_grad_()
    pooled = pool(image)
    torch.manual_seed(1)
    return pooled, *torch.autograd.grad(pooled, image, torch.randn(pooled.shape).to(device))


@pytest.mark.parametrize("shape", [(2, 3, 12, 12), (2, 9, 7)])
@pytest.mark.parametrize(
    "settings", [(3, 2, 1), (2,), (3, 1, 1), (2, 3), ((3, 2), (1, 2), (0, 1)), (3, 2), (1, 2)]
)
def test_ties_infinities_and_nans_go_where_they_do_on_the_cpu(shape, settings):
    image = torch.randint(0, 4, shape).float()
    image[..., :3, :3], image[..., 5, 4] = -torch.inf, torch.nan
    results = (
        value_and_gradient(lambda x: F.max_pool2d(x, *settings), image.clone(), device)
        for device in ("xla", "cpu")
    )
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, equal_nan=True)


def test_compiled_for_several_sizes(fresh_compiler):
    pool = torch.nn.MaxPool2d(3, 2, 1)
    compiled = torch.compile(pool, fullgraph=True)
    for side in (8, 11, 14):
        image = torch.randn(2, 3, side, side)
        actual = value_and_gradient(compiled, image, "xla")
        for result, expected in zip(actual, value_and_gradient(pool, image, "cpu"), strict=True):
            assert_close(result, expected)


def test_second_derivative():
    image, results = torch.randn(1, 2, 7, 7), []
    for device in ("xla", "cpu"):
        x = image.to(device).requires_grad_()
        [slope] = torch.autograd.grad(F.max_pool2d(x, 3, 2, 1).pow(3).sum(), x, create_graph=True)
        results += torch.autograd.grad(slope.square().sum(), x)
    assert_close(*results)
