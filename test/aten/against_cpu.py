"""Compares a function's values and gradients with the CPU's, and sees that it stays on XLA."""

import torch
import torch_xla
from torch.utils._pytree import tree_leaves
from torch_xla.debug import metrics


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def outcome(function, inputs, device):
    inputs = [x.to(device, copy=True).requires_grad_(x.requires_grad) for x in inputs]
    results = tree_leaves(function(*inputs))
    if ends := [each for each in results if each.requires_grad]:
        weights = [random(*each.shape, dtype=each.dtype).to(device) for each in ends]
        results += torch.autograd.grad(ends, [x for x in inputs if x.requires_grad], weights)
    return [each.detach() for each in results]


def trips():
    names = (name for name in metrics.counter_names() if name.startswith("aten::"))
    return {name: metrics.counter_value(name) for name in names}


def check(function, *inputs, on_xla=None, digits=None):
    """Values and gradients, to within rounding of each result's largest element."""
    before = trips()
    ours = outcome(on_xla or function, inputs, "xla")
    torch_xla.sync()
    assert trips() == before
    digits = digits or (11 if inputs[0].dtype.to_real() is torch.float64 else 4)
    for our, their in zip(ours, outcome(function, inputs, "cpu"), strict=True):
        is_inexact = their.numel() and (their.is_floating_point() or their.is_complex())
        error = their.abs().nan_to_num(0, 0, 0).max().item() * 10**-digits if is_inexact else 0
        torch.testing.assert_close(our.cpu(), their, rtol=0, atol=error, equal_nan=True)
