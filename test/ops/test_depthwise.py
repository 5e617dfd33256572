"""Depthwise convolutions and their gradients, against the CPU's in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, pending_hlo
from torch_xla.stablehlo import exported_program_to_stablehlo

from torch_xla_triton.ops import depthwise, library

pytestmark = pytest.mark.usefixtures("fresh_compiler", "full_precision")


@pytest.fixture(autouse=True)
def for_any_size(monkeypatch):
    monkeypatch.setattr(depthwise, "_is_worthwhile", lambda: True)
    monkeypatch.setattr(depthwise, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(library, "multiprocessors", lambda: 8)


def result_and_gradients(convolve, *tensors):
    tensors = [each.detach().requires_grad_() for each in tensors]
    result = convolve(*tensors)
    torch.manual_seed(1)
    upstream = torch.randn(result.shape).bfloat16().to(result)
    return result, *torch.autograd.grad(result, tensors, upstream)


def check(convolve, *tensors, wrap=lambda function: function):
    """Gives the HLO of the result, and then of each gradient."""
    expected = result_and_gradients(convolve, *(each.double() for each in tensors))
    found = result_and_gradients(wrap(convolve), *(each.to("xla") for each in tensors))
    texts = [pending_hlo(each) for each in found]
    share = 1e-5 if tensors[0].dtype is torch.float32 else 1e-2
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.dtype == tensors[0].dtype
        assert_close(actual.double(), wanted, rtol=0, atol=share * wanted.abs().max().item())
    return texts


@pytest.mark.parametrize(
    ("shape", "window", "stride", "padding", "dtype"),
    [
        ((3, 32, 9, 11), (7, 7), 1, 3, torch.bfloat16),
        ((2, 40, 12, 9), (3, 2), (2, 1), (0, 1), torch.float32),
        ((5, 33, 7, 8), (1, 5), (3, 2), (2, 2), torch.float16),
        ((1, 70, 4, 31), (2, 3), 1, (3, 0), torch.float32),
    ],
)
def test_windows_strides_and_padding(shape, window, stride, padding, dtype):
    shapes = shape, (shape[1], 1, *window), shape[1]
    result, of_image, of_weight, _ = check(
        lambda x, w, bias: F.conv2d(x, w, bias, stride, padding, groups=len(w)),
        *(torch.randn(each).to(dtype) for each in shapes),
    )
    assert "depthwise_convolution" in result and "depthwise_weight_gradient" in of_weight
    assert ("depthwise_convolution" in of_image) == (stride == 1)
    # With an operand for its result, a launch would have that filled with zeros first.
    assert "output_to_operand_aliasing" not in result + of_image + of_weight


def test_a_line_and_a_batch_that_changes_under_compile():
    def convolve(x, w):
        return F.conv1d(x, w, padding=3, groups=32)

    compiled, weight = torch.compile(convolve), torch.randn(32, 1, 4)
    for batch, length in (3, 20), (5, 23), (6, 29):
        check(convolve, torch.randn(batch, 32, length), weight, wrap=lambda _: compiled)


def convolve(x, w):
    return F.conv2d(x, w, padding=1, groups=len(w))


def gradient_of_image(x, w):
    return torch.func.grad(lambda x: convolve(x, w).sin().sum())(x)


@pytest.mark.parametrize(
    "function",
    [
        gradient_of_image,
        lambda x, w: torch.vmap(convolve, (0, None))(x, w),
        lambda x, w: convolve(x.contiguous(memory_format=torch.channels_last), w),
        lambda x, w: convolve(x[:, :, 1:, ::2], w.transpose(2, 3)),
    ],
    ids=["second order", "vmap", "channels last", "views"],
)
def test_transforms_and_layouts(function):
    result, *_ = check(function, torch.randn(2, 32, 5, 6), torch.randn(32, 1, 3, 3) / 3)
    assert "depthwise_convolution" in result


def test_an_infinite_pixel_spoils_only_its_windows():
    image, weight = torch.randn(2, 32, 6, 17), torch.randn(32, 1, 3, 3)
    image[0, 3, -1, -1] = image[1, 4, 0, 0] = torch.inf
    assert_close(convolve(image.to("xla"), weight.to("xla")), convolve(image, weight))


def test_stablehlo_keeps_the_convolution():
    layer, image = torch.nn.Conv2d(32, 32, 3, groups=32), torch.randn(2, 32, 6, 6)
    program, expected = torch.export.export(layer, (image,)), layer(image)
    operands = [each.detach().to("xla") for each in (image, layer.weight, layer.bias)]
    for _ in range(3):  # A repeated call has its trace.
        assert "depthwise_convolution" in pending_hlo(F.conv2d(*operands, groups=32))
    exported = exported_program_to_stablehlo(program)
    assert "triton_kernel_call" not in exported.get_stablehlo_text()
    assert_close(exported(image), expected)
    assert "depthwise_convolution" in pending_hlo(F.conv2d(*operands, groups=32))


def test_a_weight_of_another_dtype_is_refused():
    image, weight = torch.randn(2, 32, 6, 6).half(), torch.randn(32, 1, 3, 3)
    with pytest.raises(RuntimeError, match="type"):
        convolve(image.to("xla"), weight.to("xla"))


@pytest.mark.parametrize(
    ("outputs", "options"), [(64, {"groups": 32}), (32, {"groups": 32, "dilation": 2})]
)
def test_other_grouped_convolutions_stay_with_xla(outputs, options):
    image, weight = torch.randn(2, 32, 8, 8), torch.randn(outputs, 1, 3, 3)
    texts = check(lambda x, w: F.conv2d(x, w, **options), image, weight)
    assert "depthwise" not in "".join(texts)
