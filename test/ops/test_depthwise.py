"""The gradients of depthwise convolutions, against the CPU's in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, pending_hlo

from torch_xla_triton.ops import depthwise

pytestmark = pytest.mark.usefixtures("fresh_compiler", "full_precision")
KERNEL = "depthwise_weight_gradient"


@pytest.fixture(autouse=True)
def for_any_size(monkeypatch):
    monkeypatch.setattr(depthwise, "_is_worthwhile", lambda: True)
    monkeypatch.setattr(depthwise, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(depthwise.library, "multiprocessors", lambda: 8)


def gradients(convolve, *tensors):
    tensors = [each.detach().requires_grad_() for each in tensors]
    result = convolve(*tensors)
    torch.manual_seed(1)
    upstream = torch.randn(result.shape).bfloat16().to(result)
    return torch.autograd.grad(result, tensors, upstream)


def check(convolve, image, weight, wrap=lambda function: function):
    expected = gradients(convolve, image.double(), weight.double())
    found = gradients(wrap(convolve), image.to("xla"), weight.to("xla"))
    text = pending_hlo(found[1])
    share = 1e-5 if image.dtype is torch.float32 else 1e-2
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.dtype == image.dtype
        assert_close(actual.double(), wanted, rtol=0, atol=share * wanted.abs().max().item())
    return text


@pytest.mark.parametrize(
    ("shape", "window", "stride", "padding", "dtype"),
    [
        ((3, 32, 9, 11), (7, 7), 1, 3, torch.bfloat16),
        ((2, 40, 12, 9), (3, 2), (2, 1), (0, 1), torch.float32),
        ((5, 33, 7, 8), (1, 5), (3, 2), (2, 2), torch.float16),
    ],
)
def test_windows_strides_and_padding(shape, window, stride, padding, dtype):
    image, weight = torch.randn(shape).to(dtype), torch.randn(shape[1], 1, *window).to(dtype)
    text = check(lambda x, w: F.conv2d(x, w, None, stride, padding, groups=len(w)), image, weight)
    assert KERNEL in text


def test_a_line_and_a_batch_that_changes_under_compile():
    def convolve(x, w):
        return F.conv1d(x, w, padding=3, groups=32)

    compiled, weight = torch.compile(convolve), torch.randn(32, 1, 4)
    for batch, length in (3, 20), (5, 23), (6, 29):
        check(convolve, torch.randn(batch, 32, length), weight, lambda _: compiled)


@pytest.mark.parametrize(
    ("outputs", "options"), [(64, {"groups": 32}), (32, {"groups": 32, "dilation": 2})]
)
def test_other_grouped_convolutions_stay_with_xla(outputs, options):
    image, weight = torch.randn(2, 32, 8, 8), torch.randn(outputs, 1, 3, 3)
    assert KERNEL not in check(lambda x, w: F.conv2d(x, w, **options), image, weight)
