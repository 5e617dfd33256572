"""Compares a library's operation on XLA tensors with a float64 reference, forward and backward."""

import pytest
import torch
import torch_xla
from support import assert_close, counter

both_dtypes = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.float32, id="float32"),
        pytest.param(torch.bfloat16, id="bfloat16", marks=pytest.mark.gpu),
    ],
)

# Errors allowed, as a fraction of a tensor's largest element.
FLOAT32, TF32, BFLOAT16 = 1e-4, 1e-2, 4e-2


def check(operation, reference, inputs, constants=(), *, tolerance=FLOAT32):
    """Both functions take `*inputs, *constants`, CPU tensors here. `inputs` get gradients."""
    if any(tensor.dtype == torch.bfloat16 for tensor in inputs):
        tolerance = BFLOAT16
    launches = counter("TritonLaunches")

    leaves = [tensor.to("xla").requires_grad_() for tensor in inputs]
    outputs = _as_tuple(operation(*leaves, *(tensor.to("xla") for tensor in constants)))
    upstream = [torch.randn(output.shape).to(output.dtype) for output in outputs]
    gradients = torch.autograd.grad(outputs, leaves, [tensor.to("xla") for tensor in upstream])
    torch_xla.sync()
    assert counter("TritonLaunches") > launches

    leaves = [_widen(tensor).requires_grad_() for tensor in inputs]
    true_outputs = _as_tuple(reference(*leaves, *map(_widen, constants)))
    true_gradients = torch.autograd.grad(true_outputs, leaves, list(map(_widen, upstream)))
    assert_all_near("output", outputs, true_outputs, tolerance)
    assert_all_near("gradient", gradients, true_gradients, tolerance)


def assert_all_near(kind, actual, expected, tolerance):
    for index, (ours, true) in enumerate(zip(actual, expected, strict=True)):
        largest = true.abs().max().item()
        assert largest > 0
        assert_close(
            ours.cpu().double(),
            true,
            rtol=0,
            atol=tolerance * largest,
            msg=lambda details, index=index: f"{kind} {index}: {details}",
        )


def _as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def _widen(tensor):
    return tensor.to(torch.float64, copy=True) if tensor.is_floating_point() else tensor
