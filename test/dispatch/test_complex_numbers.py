"""Complex numbers, against the CPU's results."""

import io

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.usefixtures("clean_graph", "full_precision")

DTYPES = [torch.complex64, torch.complex128]
FUNCTIONS = {
    "product": lambda a, b: a * b.conj() - a,
    "quotient": torch.div,
    "abs": lambda a, b: a.abs() * b.angle(),
    "square root": lambda a, b: a.sqrt() + b.tanh(),
    "matmul": lambda a, b: a @ b.mH,
    "einsum": lambda a, b: torch.einsum("ij,kj->ki", a, b),
    "reductions": lambda a, b: a.mean(0) + b.cumsum(1).sum(0),
    "parts": lambda a, b: torch.complex(a.imag, b.real),
    "with a number": lambda a, b: (a + 2j) / (1 - 3j) + b,
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradient(name, dtype):
    inputs = torch.randn(2, 3, 4, dtype=dtype)

    def run(device):
        a, b = (tensor.to(device, copy=True).requires_grad_() for tensor in inputs)
        result = FUNCTIONS[name](a, b)
        result.backward(result.detach().flip(0))
        return [tensor.detach().cpu() for tensor in (result, a.grad, b.grad)]

    torch.testing.assert_close(run("xla"), run("cpu"), atol=1e-4, rtol=1e-4)


def test_rotary_embeddings_stay_on_the_device():
    x, angles = torch.randn(2, 5, 4, 2), torch.randn(5, 4)

    def run(device):
        pairs, turns = x.to(device, copy=True).requires_grad_(), angles.to(device)
        turned = torch.view_as_complex(pairs) * torch.polar(torch.ones_like(turns), turns)
        result = torch.view_as_real(turned).flatten(2)
        result.sin().sum().backward()
        return result, pairs.grad

    metrics.clear_all()
    on_xla = run("xla")
    assert metrics.metric_data("TransferFromDeviceTime") is None
    torch.testing.assert_close(on_xla, run("cpu"), check_device=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_read_keeps_the_imaginary_part(dtype):
    x = torch.randn(3, dtype=dtype)
    on_xla, file = x.to("xla"), io.BytesIO()
    xm.save([on_xla], file)
    file.seek(0)
    reads = [on_xla.cpu(), torch.empty_like(x).copy_(on_xla), torch.load(file)]
    assert all(torch.equal(read, x) for read in tree_leaves(reads))
    assert (on_xla[1].item(), on_xla.tolist()) == (x[1].item(), x.tolist())


def test_an_imaginary_number_is_true():
    x = torch.tensor([0, 2j, 3]).to("xla")
    flags = torch.empty(3, dtype=torch.bool, device="xla").copy_(x)
    assert x.bool().tolist() == flags.tolist() == [False, True, True]


def test_the_gradient_of_a_spectrum():
    """Its backward pass holds a deferred tensor's sizes while the value is replaced."""
    x = torch.randn(4, 16)

    def run(device):
        signal = x.to(device, copy=True).requires_grad_()
        torch.view_as_real(torch.fft.rfft(signal)).pow(2).sum().backward()
        torch_xla.sync()
        return signal.grad.cpu()

    torch.testing.assert_close(run("xla"), run("cpu"), atol=1e-4, rtol=1e-4)
