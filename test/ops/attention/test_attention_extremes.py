"""Rows that are wholly masked, or whose scores are huge, against float32 attention on the CPU."""

import pytest
import torch
from attention_reference import relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

LOWEST = torch.finfo(torch.bfloat16).min
FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


def compare(backends, queries, keys, mask, size=1.0, tolerance=0.02):
    shapes = [(2, 1, length, 64) for length in (queries, keys, keys, queries)]
    query, key, value, upstream = (torch.randn(shape).bfloat16() for shape in shapes)
    results = []
    for device, dtype, chosen in (
        ("xla", torch.bfloat16, backends),
        ("cpu", torch.float32, SDPBackend.MATH),
    ):
        inputs = [t.to(device, dtype).requires_grad_() for t in (query * size, key, value)]
        given = None if mask is None else mask.detach().to(device)
        if mask is not None and mask.is_floating_point():
            given = given.to(dtype).requires_grad_(mask.requires_grad)
            inputs += [given] * mask.requires_grad
        with sdpa_kernel(chosen):
            output = attention(*inputs[:3], given)
        results.append([output, *torch.autograd.grad(output, inputs, upstream.to(output))])
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < tolerance


@pytest.mark.parametrize(
    ("backends", "queries", "keys"),
    [(FUSED, 40, 70), (FUSED, 8, 600), (SDPBackend.MATH, 40, 70)],
    ids=["tiled", "few queries", "unfused"],
)
def test_rows_that_a_bias_masks(backends, queries, keys):
    bias = torch.randn(2, 1, queries, keys)
    bias[:, :, :5] = torch.tensor([LOWEST, -1e12, -torch.inf, LOWEST, 0])[:, None]
    bias[:, :, 3, ::3], bias[:, :, 4, ::7] = LOWEST / 2, -LOWEST
    compare(backends, queries, keys, bias.bfloat16().requires_grad_())


@pytest.mark.sweep
def test_an_example_that_is_all_padding():
    bias = torch.full((2, 1, 1, 70), LOWEST, dtype=torch.bfloat16)
    bias[0, ..., :30] = 0
    compare(FUSED, 40, 70, bias)


@pytest.mark.parametrize("backends", [FUSED, SDPBackend.MATH], ids=["fused", "unfused"])
@pytest.mark.parametrize("size", [pytest.param(2.0**-60, marks=pytest.mark.sweep), 32.0])
def test_scores_that_are_tiny_or_far_apart(backends, size):
    compare(backends, 128, 128, None, size, tolerance=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2.0**20, 2.0**45])
def test_huge_scores_choose_one_key(size):
    """Only a GPU fuses a product into a subtraction."""
    query, key, value = torch.randn(3, 1, 1, 128, 64).bfloat16()
    chosen = (query.double() @ key.double().mT).argmax(-1).flatten()
    moved = value.to("xla").requires_grad_()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = attention((query * size).to("xla"), key.to("xla"), moved)
    output.sum().backward()
    assert relative_error(output, value[:, :, chosen].double()) < 0.01
    assert relative_error(moved.grad[0, 0, :, 0], chosen.bincount(minlength=128).double()) < 0.01
