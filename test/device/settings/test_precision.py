"""The precision of a product or a convolution follows PyTorch's settings at its call."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.backends
from support import assert_close
from torch.backends import cuda, cudnn

from torch_xla_triton import replay
from torch_xla_triton.passes import precision

pytestmark = pytest.mark.filterwarnings("ignore:Please use the new API")


def instructions(compiled, opcode):
    parts = (part for module, _ in compiled for part in module.computations)
    return [each for part in parts for each in part.instructions if each.opcode == opcode]


def exactness(compiled, opcode="dot"):
    """Of the instructions that were compiled since the last time, the exact ones last."""
    found = [precision.EXACT in each.precision.operands for each in instructions(compiled, opcode)]
    compiled.clear()
    return sorted(found)


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def tf32():
    return setting(cuda.matmul, "allow_tf32", True)


PRODUCTS = {
    "mm": lambda a, b: a @ b,
    "linear": lambda a, b: F.linear(a, b, b[0]),
    "addmm": lambda a, b: torch.addmm(a, a, b, beta=0.5, alpha=2),
    "bmm": lambda a, b: a.expand(2, -1, -1) @ b.expand(2, -1, -1),
    "baddbmm": lambda a, b: torch.baddbmm(a, a[None], b[None]),
    "scaled baddbmm": lambda a, b: torch.baddbmm(a, a[None], b[None], beta=0, alpha=3),
    "einsum": lambda a, b: torch.einsum("ij,kj->ik", a, b),
}


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_their_gradients(name, is_exact, compiled, size):
    inputs = torch.randn(2, size, size).unbind()
    results = []
    for device in "xla", "cpu":
        leaves = [tensor.to(device).requires_grad_() for tensor in inputs]
        with contextlib.nullcontext() if is_exact else tf32():
            output = PRODUCTS[name](*leaves)
            results.append([output, *torch.autograd.grad(output, leaves, output.detach() / size)])
    torch_xla.sync()
    assert exactness(compiled) == [is_exact] * 3
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, atol=1e-4 if is_exact else 0.1, rtol=1e-5)


@pytest.mark.parametrize(
    "allow",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(cuda.matmul, "fp32_precision", "tf32"),
        lambda: torch.backends.set_flags("tf32"),
        lambda: torch_xla.backends.set_mat_mul_precision("default"),
    ],
)
def test_each_way_to_allow_tf32_holds_from_then_on(allow, compiled, size):
    cuda.matmul.fp32_precision = "none"
    x = torch.randn(size, size).to("xla")
    before = x @ x
    allow()
    between = before @ x
    torch.set_float32_matmul_precision("highest")
    (between @ x).cpu()
    assert exactness(compiled) == [False, True, True]


def test_torch_xlas_setting_holds_until_pytorchs_changes(compiled, size):
    x = torch.randn(1, 2, size, size).to("xla")
    with tf32():
        assert torch_xla.backends.get_mat_mul_precision() != "highest"
        torch_xla.backends.set_mat_mul_precision("highest")
        assert torch_xla.backends.get_mat_mul_precision() == "highest"
        assert cuda.matmul.allow_tf32
        F.conv2d(x @ x, x).cpu()
    assert (exactness(compiled[:]), exactness(compiled, "convolution")) == ([True], [True])
    with cudnn.flags(enabled=True, allow_tf32=False):
        F.conv2d(x @ x, x)
    with tf32():
        F.conv2d(x @ x, x).cpu()
    assert (exactness(compiled[:]), exactness(compiled, "convolution")) == ([False], [False])


@pytest.mark.parametrize(
    ("flags", "is_exact"),
    [
        (contextlib.nullcontext, False),
        (lambda: cudnn.flags(enabled=True, allow_tf32=False), True),
        (lambda: setting(cudnn.conv, "fp32_precision", "ieee"), True),
        (lambda: cudnn.flags(enabled=False), True),
    ],
)
@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose2d])
def test_convolutions_and_their_gradients(convolve, flags, is_exact, compiled, size):
    extent = [size] * (1 if convolve is F.conv1d else 2)
    inputs = torch.randn(2, 4, *extent), torch.randn(4, 4, *[3] * len(extent)), torch.randn(4)
    results = []
    for device in "xla", "cpu":
        leaves = [tensor.to(device).requires_grad_() for tensor in inputs]
        with flags():
            output = convolve(*leaves)
            results.append([output, *torch.autograd.grad(output, leaves, output.detach() / 4096)])
    torch_xla.sync()
    assert exactness(compiled, "convolution") == [is_exact] * 3
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, atol=1e-4 if is_exact else 0.1, rtol=1e-5)


def test_narrow_floats_are_left_as_they_are(compiled, size):
    x = torch.randn(1, 2, size, size).bfloat16().to("xla")
    with cudnn.flags(enabled=True, allow_tf32=False):
        F.conv2d(x @ x, x).cpu()
        torch.mm(x[0, 0], x[0, 1], out_dtype=torch.float32).cpu()
    both = instructions(compiled, "dot") + instructions(compiled, "convolution")
    assert [any(each.precision.operands) for each in both] == [False] * 3


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_no_reduced_precision_reduction(dtype, name, compiled, size):
    x = torch.randn(size, 64).to(dtype)
    with setting(cuda.matmul, f"allow_{name}_reduced_precision_reduction", False):
        actual = x.to("xla") @ x.to("xla").T
    assert actual.dtype == dtype
    assert_close(actual, x.double() @ x.double().T)
    [dot] = instructions(compiled, "dot")
    assert dot.shape.element_type == precision._FLOAT32


@pytest.mark.parametrize("is_fast", [False, True])
def test_fast_accumulation(is_fast, compiled):
    left, right = torch.randn(2, 48, 80).to(torch.float8_e4m3fn)
    one = torch.ones((), device="xla")
    actual = torch._scaled_mm(
        left.to("xla"), right.to("xla").T, one, one, out_dtype=torch.float32, use_fast_accum=is_fast
    )
    assert_close(actual, left.float() @ right.float().T, atol=0.02, rtol=0)
    assert exactness(compiled) == [not is_fast]


def test_grouped_products():
    left, right = torch.randn(24, 32), torch.randn(2, 32, 16)
    ends = torch.tensor([8, 24], dtype=torch.int32)
    expected = torch.cat([left[:8] @ right[0], left[8:] @ right[1]])

    def error():
        actual = torch._grouped_mm(left.to("xla"), right.to("xla"), ends.to("xla"))
        return (actual.cpu() - expected).abs().max()

    with tf32():
        assert 1e-3 < error() < 0.1
    assert error() < 1e-4


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("wrap", [torch.compile, replay])
def test_what_skips_tracing_follows(wrap, compiled, size):
    x = torch.randn(1, 2, size, size).to("xla")
    step = wrap(lambda x: F.conv2d(x @ x, x))
    exact_convolutions = cudnn.flags(enabled=True, allow_tf32=False)
    for flags, expected in (
        (contextlib.nullcontext(), [{True}, {False}]),
        (exact_convolutions, [{True}, {True}]),
        (tf32(), [{False}, {False}]),
    ):
        with flags:
            results = [step(x) for _ in range(3)]
        results[-1].cpu()
        found = [set(exactness(compiled[:])), set(exactness(compiled, "convolution"))]
        assert found == expected
        del results


@pytest.mark.gpu
def test_errors_on_a_gpu():
    a, b = torch.randn(2, 512, 512)
    image, filters = torch.randn(8, 64, 32, 32), torch.randn(64, 64, 3, 3)

    def errors():
        product = a.to("xla") @ b.to("xla"), a.double() @ b.double()
        convolved = F.conv2d(image.to("xla"), filters.to("xla"))
        pairs = product, (convolved, F.conv2d(image.double(), filters.double()))
        return [(actual.cpu() - expected).abs().max().item() for actual, expected in pairs]

    assert errors()[0] < 3e-4
    with tf32(), cudnn.flags(enabled=True, allow_tf32=False):
        product, convolution = errors()
    assert product > 3e-3
    assert convolution < 1e-3
