"""`cross_entropy` on XLA, against the CPU's in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, xla


def loss_and_gradient(logits, targets, **options):
    loss = F.cross_entropy(logits.requires_grad_(), targets, **options)
    weights = torch.arange(1, loss.numel() + 1).view(loss.shape).to(loss)
    return loss, *torch.autograd.grad(loss, logits, weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "sum"}, {"reduction": "none", "ignore_index": 2}, {"label_smoothing": 0.1}],
    ids=str,
)
def test_value_and_gradient(dtype, options):
    logits, targets = (3 * torch.randn(9, 300) + 80).to(dtype), torch.randint(300, (9,))
    targets[::4] = options.get("ignore_index", -100)
    actual = loss_and_gradient(xla(logits), xla(targets), **options)
    expected = loss_and_gradient(logits.double(), targets, **options)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    for result, wanted in zip(actual, expected, strict=True):
        assert result.dtype == dtype
        assert_close(result, wanted, rtol=tolerance, atol=tolerance / 10)


def test_classes_of_minus_infinity_have_no_share():
    logits, targets = torch.randn(4, 6), torch.tensor([0, 1, 2, 3])
    logits[:, 4:] = -torch.inf
    actual = loss_and_gradient(xla(logits), xla(targets))
    for result, wanted in zip(actual, loss_and_gradient(logits, targets), strict=True):
        assert_close(result, wanted)


def test_second_derivative():
    logits, targets, results = torch.randn(4, 6), torch.tensor([0, 5, -100, 3]), []
    logits[1] = -1e9
    for device in ("xla", "cpu"):
        x = logits.to(device).requires_grad_()
        [slope] = torch.autograd.grad(F.cross_entropy(x, targets.to(device)), x, create_graph=True)
        results += torch.autograd.grad(slope.square().sum(), x)
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=str)
def test_rows_that_are_masked_huge_or_not_finite(dtype, options):
    offsets = torch.tensor([0, -1e9, 1e9, -1e4, 1e6, -1e30, -torch.inf, torch.nan, 0, -1e9])
    logits, targets = (torch.randn(10, 7) + offsets[:, None]).to(dtype), torch.randint(7, (10,))
    logits[8, 2], targets[9] = torch.inf, -100
    actual = loss_and_gradient(xla(logits), xla(targets), reduction="none", **options)
    expected = loss_and_gradient(logits.double(), targets, reduction="none", **options)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    for result, wanted in zip(actual, expected, strict=True):
        assert_close(result, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
