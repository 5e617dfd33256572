"""Norms and the work around them become kernels, which give the CPU's values and gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import counter, xla
from torch import nn


def results_and_gradients(function, inputs, upstream):
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    result = function(*inputs)
    wanted = [each for each in inputs if each.requires_grad]
    if isinstance(function, nn.Module):
        wanted += function.parameters()
    return [result, *torch.autograd.grad(result, wanted, upstream.to(result.dtype))]


def distance(found, exact):
    return ((found.cpu().double() - exact).norm() / exact.norm()).item()


def check(function, *inputs, kernels, compiled=False, tolerance=1e-5):
    """`kernels` is how many the one graph of both passes has."""
    is_module = isinstance(function, nn.Module)
    reference = copy.deepcopy(function).double() if is_module else function
    wide = [each.double() if each.is_floating_point() else each for each in inputs]
    upstream = torch.randn(copy.deepcopy(reference)(*wide).shape).bfloat16().double()
    exact = results_and_gradients(reference, wide, upstream)

    function = function.to("xla") if is_module else function
    function = torch.compile(function) if compiled else function
    before = counter("TritonFusedKernels")
    found = results_and_gradients(function, [*map(xla, inputs)], xla(upstream.float()))
    torch.xla.synchronize()
    assert counter("TritonFusedKernels") - before == kernels
    assert max(map(distance, found, exact)) < tolerance


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0.5, 0.5) if parameter.dim() == 1 else None
    return module


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_with_both_passes_is_one_kernel(norm, dtype, tolerance, compiled):
    x = torch.randn(3 + compiled, 37, 40).to(dtype) + 3
    module = randomized(norm(40, 1e-5)).to(dtype)
    check(module, x, kernels=1, compiled=compiled, tolerance=tolerance)


@pytest.mark.parametrize("compiled", [False, True])
def test_blocks_with_a_modulation_for_each_example(compiled):
    def blocks(x, condition, first, second):
        shift, scale, gate = condition[:, None].chunk(3, 2)
        for weight in first, second:
            x = x + gate * F.gelu((F.layer_norm(x, [48]) * (1 + scale) + shift) @ weight)
        return x

    weights = torch.randn(2, 48, 48) / 7
    x, condition = torch.randn(3, 35 + compiled, 48), torch.randn(3, 144)
    check(blocks, x, condition, *weights, kernels=5, compiled=compiled)


def test_norms_of_heads_that_are_slices_of_one_product():
    def heads(x, weight, of_queries, of_keys):
        q, k, v = (x @ weight).unflatten(2, (3, 3, 24)).unbind(2)
        q, k = F.rms_norm(q, [24], of_queries, 1e-6), F.rms_norm(k, [24], of_keys, 1e-6)
        return torch.einsum("bthd,bshd,bshe->bthe", q, k, v)

    check(heads, torch.randn(2, 21, 8), torch.randn(8, 216), *torch.randn(2, 24), kernels=4)


@pytest.mark.parametrize(
    ("norm", "kernels"), [(lambda: nn.BatchNorm2d(24), 3), (lambda: nn.GroupNorm(4, 24), 3)]
)
def test_norms_of_images_with_their_channels_last(norm, kernels, full_precision):
    layers = nn.Conv2d(3, 24, 3, bias=False), norm(), nn.SiLU(), nn.Conv2d(24, 2, 1)
    check(randomized(nn.Sequential(*layers)), torch.randn(3, 3, 9, 11), kernels=kernels)


def test_a_norm_over_the_channels_of_an_image(full_precision):
    def block(image, kernel, weight, scale):
        x = F.conv2d(image, kernel, padding=1)
        y = F.layer_norm(x.permute(0, 2, 3, 1), [24]) @ weight * scale
        return x + y.permute(0, 3, 1, 2)

    inputs = torch.randn(2, 3, 7, 9), torch.randn(24, 3, 3, 3), torch.randn(24, 24), torch.randn(24)
    check(block, *inputs, kernels=3)


def test_a_masked_softmax():
    def attend(scores, shown):
        return scores.masked_fill(~shown, -torch.inf).softmax(-1).square()

    shown = torch.ones(40, 40, dtype=torch.bool).tril()
    check(attend, 5 * torch.randn(2, 3, 40, 40), shown, kernels=1)


def test_dropout_has_one_mask_in_both_passes():
    x, weight = torch.randn(70, 40), torch.randn(40, 40)
    own = xla(x).requires_grad_()
    before, dropped = counter("TritonFusedKernels"), F.dropout(own, 0.3)
    (F.layer_norm(dropped, [40]) @ xla(weight)).square().sum().backward()
    torch.xla.synchronize()
    assert counter("TritonFusedKernels") - before == 2

    kept = dropped.cpu() != 0
    assert 0.65 < kept.float().mean() < 0.75
    x.requires_grad_()
    (F.layer_norm(x * kept / 0.7, [40]) @ weight).square().sum().backward()
    assert distance(own.grad, x.grad) < 1e-5
